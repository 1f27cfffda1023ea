"""Data as people bring them."""

import dataclasses
import tomllib

import numpy as np
import pandas as pd
import pytest

from popest_jax import EstimationError, InputError, register
from popest_jax.formulas.parsing import parse_factor
from popest_jax.register.data.steps import Steps
from tests.register.conftest import structure_of

EVENTS = ["died", "emigrated", "returned"]


def fit(frame, spec, **options):
    return register.fit(frame, spec, select="none", interval="wald", **options)


def same_fit(result, expected):
    pd.testing.assert_frame_equal(result.summary(), expected.summary(), rtol=1e-6)
    assert result.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-7)


def with_rows(small, *rows):
    """The shared data with more rows, in which whatever is not given is 0."""
    blank = dict.fromkeys(small.data.columns, 0)
    return pd.concat([small.data, pd.DataFrame([blank | row for row in rows])], ignore_index=True)


def test_rows_in_any_order_and_silent_years_left_out(small, small_fit):
    data = small.data
    recorded = data[[*small.spec.registers, *EVENTS]].any(axis=1) | ~data["id"].duplicated()
    assert not recorded.all()
    result = fit(data[recorded].sample(frac=1, random_state=0), small.spec)
    same_fit(result, small_fit)
    pd.testing.assert_frame_equal(result.tables["population"], small_fit.tables["population"])


def test_words_for_yes_other_headers_and_text_ids(small, small_fit, tmp_path):
    data = small.data.assign(
        job=np.where(small.data["job"], "x", ""), died=np.where(small.data["died"], "yes", "no")
    )
    data["id"] = data["id"].astype(str).replace({"13": "012"})
    with pytest.raises(InputError, match=r"only in their zeros.*'12'.*match_ids"):
        fit(data, small.spec)
    data.rename(columns={"family_income": "Family Income"}).to_csv(
        tmp_path / "data.csv", sep=";", index=False
    )
    same_fit(fit(tmp_path / "data.csv", dataclasses.replace(small.spec, match_ids="exactly")), small_fit)


def test_the_answer_to_each_question_gives_the_clean_result(small, small_fit):
    data = with_rows(small, {"id": 1, "year": 2009}).assign(moved_house=1, age=40)
    data["id"] = data["id"].astype(str).where(data["year"] < 2006, data["id"].astype(str).str.zfill(6))
    data["year"] = "01/07/" + data["year"].astype(str)
    result = fit(
        data, dataclasses.replace(small.spec, years=[2003, 2008], match_ids="loosely"), unused="moved_house"
    )
    same_fit(result, small_fit)
    assert result.read.startswith("3,000 people on 3 registers, by year from 2003 to 2008")
    assert [result.columns[name] for name in ("age", "female", "died")] == ["unused", "covariate", "death"]


def test_with_nobody_on_any_register_there_is_no_estimate(small):
    with pytest.raises(EstimationError, match=r"Nobody .* is on any register"):
        fit(small.data.assign(**dict.fromkeys(small.spec.registers, 0)), small.spec)


def test_people_count_from_their_entry_time(small, small_fit):
    data = small.data.assign(came=small.data.groupby("id")["year"].transform("min"))
    recorded = data[[*small.spec.registers, *EVENTS]].any(axis=1) & (data["year"] > data["came"])
    # Only those who would have no row at all keep their first.
    kept = recorded | (~recorded.groupby(data["id"]).transform("any") & (data["year"] == data["came"]))
    result = fit(data[kept], dataclasses.replace(small.spec, entry_time="came"))
    same_fit(result, small_fit)
    pd.testing.assert_frame_equal(result.tables["population"], small_fit.tables["population"])


def test_a_code_is_never_a_straight_line(small):
    spec = dataclasses.replace(small.spec, formulas={"emigration": "~ town"})
    codes = np.array(["0180", "1280", "1480"])[small.data["id"] % 3]
    assert "emigration/town[T.1280]" in structure_of(small.data.assign(town=codes), spec).names
    with pytest.raises(InputError, match=r"looks like codes.*C\(town\).*I\(town\)"):
        structure_of(small.data.assign(town=codes.astype(int)), spec)


def test_someone_first_seen_in_the_last_year_only_adds_to_the_count(small, small_fit):
    result = fit(with_rows(small, {"id": 9001, "year": 2008, "job": 1}), small.spec)
    same_fit(result, small_fit)
    change = result.tables["population"] - small_fit.tables["population"]
    np.testing.assert_allclose(change[["registered", "present"]].T, [[0, 0, 0, 0, 0, 1]] * 2, atol=1e-5)


def test_covariates_may_be_missing_before_entry_and_after_death(small, small_fit):
    dead = small.data.query("died == 1 and year < 2008").iloc[0]
    late = small.data.drop_duplicates("id").query("year > 2003").iloc[0]
    blank = dict.fromkeys(["female", *small.spec.registers, *EVENTS], np.nan)
    rows = (
        blank | {"id": dead["id"], "year": dead["year"] + 1},
        blank | {"id": late["id"], "year": late["year"] - 1},
    )
    result = fit(with_rows(small, *rows), small.spec)
    same_fit(result, small_fit)
    assert any("before a person's entry: 1" in note for note in result.notes)


def test_ordinary_oddities_are_counted_and_not_scored(small, small_fit):
    data = small.data.copy()
    data.loc[(data["died"] | data["emigrated"]) == 1, "job"] = 1
    gone = data.drop_duplicates("id", keep="last").query("emigrated == 1 and year < 2007")
    rows = [
        {"id": row.id, "year": row.year + 1, "female": row.female, "studies": 1} for row in gone.itertuples()
    ]
    rows[0]["died"] = 1
    extra = with_rows(small, *rows).iloc[len(data) :]
    result = fit(pd.concat([data, extra, data.head(2)]), small.spec)
    same_fit(result, small_fit)
    notes = " ".join(result.notes)
    for expected in (
        f"while unlisted: {len(rows)} ",
        "Deaths recorded while unlisted: 1 ",
        "repeat another exactly: 2 ",
    ):
        assert expected in notes


def test_impossible_records_are_refused_or_left_out(small, small_fit, tmp_path):
    data = with_rows(
        small,
        *({"id": person, "year": 2003} for person in (9001, 9002, 9003)),
        {"id": 9001, "year": 2005, "returned": 1},
        {"id": 9002, "year": 2004, "died": 1},
        {"id": 9002, "year": 2006, "emigrated": 1},
        {"id": 9003, "year": 2003, "job": 1},
        {"id": 9004, "year": 2003, "female": np.nan},
    )
    rules = [
        "a return without an emigration",
        "an event after death",
        "two rows for one year that disagree",
        "'female' missing at entry",
    ]
    with pytest.raises(InputError, match="--leave-out") as error:
        fit(data, small.spec)
    for person, rule in enumerate(rules, start=9001):
        assert f"{rule}: 1 (id {person})" in str(error.value)
    result = fit(data, small.spec, leave_out=tmp_path / "out.csv")
    same_fit(result, small_fit)
    assert list(pd.read_csv(tmp_path / "out.csv").sort_values("id")["rule"]) == rules
    assert "9001" not in str(result.notes)


def test_raw_calendar_year_converges_in_the_users_units(small):
    def emigration(formula):
        formulas = {**small.spec.formulas, "emigration": formula}
        return fit(small.data, dataclasses.replace(small.spec, formulas=formulas)).estimates

    raw, centred = emigration("~ year"), emigration("~ I((year - 2005) / 10)")
    slope = centred["emigration/I((year-2005)/10)"]
    assert raw["emigration/year"].estimate == pytest.approx(slope.estimate / 10, rel=1e-5)
    assert raw["emigration/year"].standard_error == pytest.approx(slope.standard_error / 10, rel=1e-4)
    intercept = centred["emigration/Intercept"].estimate - 200.5 * slope.estimate
    assert raw["emigration/Intercept"].estimate == pytest.approx(intercept, rel=1e-5)


def test_rounding_for_the_starts_keeps_few_numbers_and_their_relations():
    values = np.append(np.random.default_rng(0).lognormal(size=5000), 0.0)
    steps = Steps(*np.zeros((3, len(values)), int), {}, {}, lambda name: values)
    profiles = steps.profiles([parse_factor("x"), parse_factor("log(x)")], rounded=True)
    rounded = profiles.values["x"][profiles.of_step]
    assert profiles.size == 14
    assert rounded.mean() == pytest.approx(values.mean())
    assert np.corrcoef(np.log(rounded[:-1]), np.log(values[:-1]))[0, 1] > 0.95
    np.testing.assert_allclose(profiles.values["log(x)"], np.log(profiles.values["x"]))


def test_a_register_is_scored_only_in_its_years(small):
    spec = dataclasses.replace(small.spec, register_years={"studies": [2006, 2008]})
    early = small.data["year"] < 2006
    result = fit(small.data.assign(studies=small.data["studies"].mask(early)), spec)
    same_fit(result, fit(small.data, spec))
    found = result.estimates["registers/studies"]
    assert found.lower < small.truth["registers/studies"] < found.upper
    with pytest.raises(InputError, match="register_years"):
        fit(small.data.assign(studies=small.data["studies"].mask(early)), small.spec)
    zeros = small.data.assign(studies=small.data["studies"].mask(early, 0))
    same_fit(result, fit(zeros, spec))
    with pytest.raises(InputError, match=r"nobody is on 'studies' in 2004, 2005.*register_years"):
        fit(zeros, small.spec)
    insisted = fit(zeros, dataclasses.replace(small.spec, register_years={"studies": [2003, 2008]}))
    assert "Nobody is on 'studies' in 2004, 2005" in " ".join(insisted.notes)


def test_a_register_may_lack_a_year_in_the_middle(small):
    zeros = small.data.assign(studies=small.data["studies"].mask(small.data["year"] == 2006, 0))
    with pytest.raises(InputError, match=r"as \[\[2003, 2005\], \[2007, 2008\]\];"):
        fit(zeros, small.spec)
    spec = dataclasses.replace(small.spec, register_years={"studies": [[2003, 2005], [2007, 2008]]})
    result = fit(zeros, tomllib.loads(spec.to_toml()))
    same_fit(result, fit(small.data, spec))
    found = result.estimates["registers/studies"]
    assert found.lower < small.truth["registers/studies"] < found.upper
    with pytest.raises(InputError, match="Each part of register_years"):
        dataclasses.replace(spec, register_years={"studies": [[2003, 2005], 2007]})


def test_a_probability_of_one_is_named_and_has_no_interval(small):
    died = small.data.query("died == 1 and female == 1")["id"]
    result = fit(small.data[~small.data["id"].isin(died)], small.spec)
    assert result.estimates["survival/female"].lower is None
    assert result.estimates["survival/Intercept"].lower is not None
    assert "0 or 1, through survival/female" in result.notes[0]
    assert result.n_parameters == len(result.estimates)
    assert result.tables["population"].notna().all().all()


def test_counts_that_the_data_cannot_determine_are_refused(small):
    data = small.data[small.data["year"] <= 2004]
    with pytest.raises(EstimationError, match="cannot tell absence from silence"):
        fit(data, register.Spec(registers=["job"]), unused=EVENTS)


def test_a_large_first_year_needs_an_answer(small):
    data = small.data[small.data["year"] >= 2007]
    data = data[~data["id"].isin(data.query("returned == 1")["id"])]
    with pytest.raises(InputError, match=r'first_year = "stock".*first_year = "arrivals"'):
        fit(data, dataclasses.replace(small.spec, first_year=None))


def test_a_stock_with_late_removals_recovers_the_truth():
    simulated = register.simulate(
        20_000, registers=4, classes=1, covariates=False, struck_off=True, stock_year=8
    )
    result = fit(simulated.data, simulated.spec)
    truth = pd.DataFrame(simulated.truth["population"])
    population = result.tables["population"]
    assert list(population["registered"]) == list(truth["registered"])
    error = (population["present_upper"] - population["present_lower"]) / 3.92
    assert ((population["present"] - truth["present"]).abs() < 3.5 * error).all()
    found = result.estimates["struck_off/Intercept"]
    assert abs(found.estimate - simulated.truth["struck_off/Intercept"]) < 3.5 * found.standard_error


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.rename(columns={"job": "jobb"}), "Did you mean 'jobb'"),
        (lambda d: d.rename(columns={"female": "femal"}), "Did you mean 'femal'"),
        (lambda d: d.assign(job=d["job"].mask(d.index == 5, 2)), "neither yes nor no in row 6"),
        (lambda d: d.assign(year=d["year"].mask(d.index == 5, 20016)), "far from the other years in row 6"),
        (
            lambda d: d.assign(year=d["year"].mask(d.index == 5, 2009)),
            r"row 6 \('2009'\).*years = \[2003, 2008\]",
        ),
        (
            lambda d: d.assign(year=d["year"].mask(d.index == 5, 1993)),
            r"row 6 \('1993'\).*years = \[2003, 2008\]",
        ),
        (lambda d: d[(d["year"] < 2008) | (d["id"] < 200)], "hardly any other row"),
        (lambda d: d.assign(job=np.nan), "'job' is empty in every row"),
        (lambda d: d.assign(removed=d["died"]), "'removed' could be events.*--unused removed"),
        (lambda d: d.assign(arrival_year=d["year"]), 'entry_time = "arrival_year"'),
        (lambda d: d.assign(freq=2), "'freq' could be a number of people"),
        (
            lambda d: d.assign(year=pd.to_datetime(d["year"].astype(int) * 31, unit="D")),
            "second date in one year",
        ),
        (lambda d: d.assign(id=d["id"].mask(d.index == 5)), "'id' is empty in row 6"),
        (lambda d: d.query("year != 2005 and emigrated + returned == 0"), "no row at all for the year 2005"),
        (lambda d: d.assign(female=np.array(["Man", "man", "Woman"])[d["id"] % 3]), "look like one category"),
        (lambda d: d.assign(female=np.nan), "'female' missing at entry"),
        (lambda d: d.query("year == 2003"), "only the year 2003"),
        (lambda d: d.assign(female=d["id"].astype(str).mask(d.index == 5, "unknown")), r"row 6.*C\(female\)"),
    ],
)
def test_bad_panels_get_a_message(small, change, message):
    with pytest.raises(InputError, match=message):
        fit(change(small.data), small.spec)


def test_levels_names_and_dropped_columns(small):
    data = small.data.assign(**{"home region": np.array(["NA", "<b>x", "=1+1"])[small.data["id"] % 3]})
    formulas = {
        "survival": "~ C(`home region`, 'NA')",
        "emigration": "~ female + I(2 * female)",
        "registers": "~ bands(years_since_entry, [1, 3])",
    }
    names = register.build(data, dataclasses.replace(small.spec, formulas=formulas)).names
    assert names[1:5] == [
        "survival/C(home region, 'NA')[T.<b>x]",
        "survival/C(home region, 'NA')[T.=1+1]",
        "emigration/Intercept",
        "emigration/female",
    ]
    assert [name for name in names if name.startswith("registers/job:b")] == [
        "registers/job:bands(years_since_entry, [1, 3])[T.>=3]"
    ]
    with pytest.raises(InputError, match="not a finite number"):
        register.build(
            data, dataclasses.replace(small.spec, formulas={"survival": "~ log(years_since_entry)"})
        )
