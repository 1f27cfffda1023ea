import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.stats import poisson

from popest_jax import EstimationError, InputError, multilist

QUICK = {"select": "none", "interval": "none", "diagnostics": False}


def size(data, **options):
    return multilist.fit(data, **QUICK | options).estimates["N"].estimate


def test_every_layout_is_the_same_table(three, tmp_path):
    people = three.loc[three.index.repeat(three["count"]), ["A", "B", "C"]].reset_index(drop=True)
    halves = pd.concat([three.assign(count=three["count"] - 3), three.assign(count=3)])
    histories = three[["A", "B", "C"]].astype(str).agg("".join, axis=1)
    layouts = [
        people,
        people.assign(id=[f"0{number}" for number in people.index], age=30 + people.index % 7),
        people.assign(serial=people.index + 100),
        people.replace({0: "", 1: "x"}),
        people.replace({0: "no", 1: "yes"}),
        three.rename(columns={"count": "Freq"}),
        three.rename(columns={"count": "n"}),
        halves,
        halves.assign(region=["north"] * 7 + ["NA"] * 7),
        pd.DataFrame({"ch": histories, "freq": three["count"]}),
    ]
    expected = size(three)
    for layout in layouts:
        layout.to_csv(tmp_path / "data.csv", index=False, sep=";")
        assert size(tmp_path / "data.csv") == pytest.approx(expected), layout.head()


def test_options_name_the_columns(three):
    unusual = three.rename(columns={"count": "Anzahl"}).assign(female=[0, 1] * 3 + [0])
    with pytest.raises(InputError, match=r"'Anzahl'.*--count-column"):
        size(unusual, unused="female")
    assert size(unusual, count_column="anzahl", lists=list("ABC")) == pytest.approx(size(three))


def test_zero_cells_may_be_left_out(table):
    counts = {"A": 40, "B": 30, "AB": 6, "C": 20}
    assert size(table(**counts)) == pytest.approx(539.1, abs=0.05)
    assert size(table(**counts, AC=0, ABC=0)) == pytest.approx(539.1, abs=0.05)


@pytest.mark.parametrize("model", ["ctmc", "loglinear"])
def test_tables_without_an_estimate(table, model):
    with pytest.raises(EstimationError, match="more than one list"):
        multilist.fit(table(A=40, B=30, C=20), model=model)
    with pytest.raises(EstimationError, match="A:B"):
        multilist.fit(table(A=40, B=30, AB=6, C=20), model=model, term="A:B")


@pytest.mark.parametrize("written", ["<5", "<= 4", "0-4"])
def test_a_suppressed_cell_has_the_probability_of_its_range(table, written):
    data = table(A=40, B=30, C=20, AB=9, AC=6, BC=written, ABC=1)
    design = np.column_stack([np.ones(7), data[["A", "B", "C"]]])

    def loss(params):
        means = np.exp(design @ params)
        return -poisson.logpmf([40, 30, 20, 9, 6, 1], np.delete(means, 5)).sum() - poisson.logcdf(4, means[5])

    best = minimize(loss, [5, -1, -1, -1], method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-12})
    found = multilist.fit(data, select="none")
    assert found.log_likelihood == pytest.approx(-best.fun, abs=1e-7)
    assert found.estimates["N"].estimate - found.details["observed"] == pytest.approx(np.exp(best.x[0]), 1e-4)
    assert 106 < found.details["observed"] < 110
    assert found.estimates["N"].lower < found.estimates["N"].estimate < found.estimates["N"].upper


@pytest.mark.parametrize("count", ["", "NA", "0"])
def test_the_unseen_row_is_ignored(three, count):
    data = pd.concat([three.astype(str), pd.DataFrame([["0", "0", "0", count]], columns=three.columns)])
    assert size(data) == pytest.approx(size(three))


def test_an_empty_list_is_left_out_with_a_note(three):
    found = multilist.fit(three.assign(E=0), term="A:E", **QUICK)
    assert found.estimates["N"].estimate == pytest.approx(size(three))
    assert found.n_parameters == 4
    assert any("'E'" in note for note in found.notes)


def test_two_lists(table):
    found = multilist.fit(table(A=400, B=200, AB=600), select="none")
    assert found.estimates["N"].estimate == pytest.approx(1333.33, abs=0.01)
    assert any("independence cannot be tested" in note for note in found.notes)
    sensitivity = found.tables["sensitivity"].set_index("odds_ratio")
    assert sensitivity.loc[2.0, "N"] == pytest.approx(1200 + 2 * 400 * 200 / 600)


@pytest.mark.parametrize("interval", ["profile", "bootstrap"])
@pytest.mark.parametrize("counts", [{"A": 3, "B": 2, "AB": 1}, {"A": 1, "B": 1, "AB": 40}, {"A": 9, "AB": 5}])
def test_the_lower_limit_is_never_below_the_number_seen(table, counts, interval):
    found = multilist.fit(table(**counts), interval=interval).estimates["N"]
    assert sum(counts.values()) <= found.lower <= found.estimate + 1e-6
    assert found.upper > sum(counts.values()) + 0.5


def test_counts_in_the_billions(three):
    found = multilist.fit(three.assign(count=three["count"] * 10**7), term="A:B").estimates["N"]
    assert found.estimate == pytest.approx(10**7 * size(three, term="A:B"), rel=1e-6)
    assert found.upper - found.estimate == pytest.approx(found.estimate - found.lower, rel=0.01)


def test_a_list_written_with_exponents_is_never_summed_over(three):
    data = three.assign(A=three["A"].map("{:.0E}".format))
    assert multilist.fit(data, **QUICK).model["lists"] == ["A", "B", "C"]


def test_awkward_names_work_in_terms_and_stay_text(three, tmp_path):
    data = three.rename(columns={"A": "<b>x", "B": "=1+1", "C": "needle: exchange"})
    found = multilist.fit(data, term="=1+1:needle: exchange", diagnostics=False)
    assert found.estimates["N"].estimate == pytest.approx(size(three, term="B:C"))
    found.write(tmp_path)
    assert "<b>x" not in (tmp_path / "report.html").read_text()
    assert "'=1+1" in (tmp_path / "coefficients.csv").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.assign(twin=data["A"]), "'A' and 'twin'"),
        (lambda data: data.assign(A=[1, 0, 0, 1, 2, 0, 1]), r"'A'.*row 5"),
        (lambda data: data.assign(A=[1, 0, 0, 1, None, 0, 1]), r"'A'.*row 5"),
        (lambda data: data.assign(A=[0, 0, 0, 1, 1, 0, 1]), "on no list"),
        (lambda data: data.assign(count=[1, 2, 3, None, 5, 6, 7]), "empty in row 4"),
        (lambda data: data.assign(count=[1, 2, 3, -4, 5, 6, 7]), "negative"),
        (lambda data: data.assign(count=["1", "2", "3", "<0", "5", "6", "7"]), "'<0'"),
        (lambda data: data.assign(count=["1", "2", "3", "<9999", "5", "6", "7"]), "limit"),
        (lambda data: data.assign(id=list("abcdeff")).drop(columns="count"), "repeats"),
        (lambda data: data[["A", "count"]], "1 list"),
    ],
)
def test_bad_tables_are_refused(three, change, message):
    with pytest.raises(InputError, match=message):
        multilist.fit(change(three))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"absorbing": ["A", "B"]}, r"'A \+ B'.*two absorbing"),
        ({"ordered": "A,B"}, r"'B', 'B \+ C'.*without being on 'A'"),
        ({"ordered": ["A,B", "B,A"]}, "before itself"),
        ({"ordered": "A,B", "absorbing": "A"}, "Nobody could join"),
        ({"absorbing": "A", "window": ["A=0,0.5", "B=0.5,1"]}, r"'A \+ B'.*windows"),
        ({"absorbing": ["auto", "A"]}, "alone"),
        ({"term": "~A*B+C"}, "is a formula"),
        ({"term": "A:Bb"}, "Did you mean 'B'"),
        ({"window": "A=0.5,2"}, "0 to 1"),
        ({"window": "A=0,0.5", "exposure": "exponential"}, "period with an end"),
        ({"model": "loglinear", "exposure": "uniform"}, "--exposure"),
        ({"model": "loglinear", "window": "A=0,0.5"}, "--window"),
        ({"model": "loglinear", "term": "A->B"}, "directed"),
        ({"model": "loglinear", "directed": True}, "--directed"),
        ({"model": "loglinear", "heterogeneity": "chao", "classes": 2}, "one of them"),
        ({"heterogeneity": "chao"}, "--model loglinear"),
        ({"select": "none", "criterion": "bic"}, "--criterion"),
        ({"select": "threshold", "max_order": 3}, "--max-order"),
        ({"select": "best"}, "Unknown --select"),
        ({"interval": "profile", "replicates": 10}, "--replicates"),
        ({"replicates": 10**9}, "--replicates"),
        ({"draws": 100}, "--method nuts"),
        ({"method": "nuts", "select": "forward"}, "one given model"),
        ({"method": "nuts", "absorbing": "auto"}, "one given model"),
        ({"method": "nuts", "interval": "profile"}, "--interval"),
        ({"by": "region"}, "Unknown column"),
        ({"pool": True}, "--pool.*--by"),
        ({"pool": "perhaps"}, "True or False"),
        ({"unknown": "99"}, "no --by column or covariate"),
        ({"covariates": "~ age"}, "Unknown column"),
        ({"select": "auto", "replicates": 100}, "--replicates"),
        ({"select": "auto", "method": "nuts"}, "--method nuts"),
        ({"classes": 50}, "--classes"),
    ],
)
def test_bad_options_are_refused(three, options, message):
    with pytest.raises(InputError, match=message):
        multilist.fit(three, **options)


def test_searches_and_chains_past_their_limits_are_refused():
    def nested(count):
        return pd.DataFrame(np.tril(np.ones((count, count), int)), columns=[f"L{at}" for at in range(count)])

    with pytest.raises(InputError, match="200,000 models"):
        multilist.fit(nested(7), select="all")
    with pytest.raises(InputError, match="--max-order"):
        multilist.fit(nested(12), max_order=6)
    with pytest.raises(InputError, match="--model loglinear"):
        multilist.fit(nested(18), model="ctmc")
    with pytest.raises(InputError, match=r"21 lists.*--classes"):
        multilist.fit(nested(21))
    with pytest.raises(InputError, match="61 lists"):
        multilist.fit(nested(61), classes=2)
