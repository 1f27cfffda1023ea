"""--min-cell, tested by trying to solve for what it withholds."""

import dataclasses
import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

from popest_jax import register

LIMIT = 10
FLOWS = {"entries": 1, "recorded_returns": 1, "recorded_exits": -1, "recorded_deaths": -1, "struck_off": -1}
COUNTS = ["registered", "signs_of_life", *FLOWS]
ESTIMATES = ["present", "unrecorded_exits", "unrecorded_returns"]
EVENTS = {"death": "recorded_deaths", "emigration": "recorded_exits", "reimmigration": "recorded_returns"}


def cells_of(tables):
    """Each count by its name, level and year."""
    cells = {}
    for name in ("population", "flows", "population_breakdown", "flows_breakdown"):
        for row in tables[name].to_dict("records") if name in tables else ():
            group = row.get("covariate"), row.get("level")
            cells |= {(key, group, row["time"]): row[key] for key in COUNTS + ESTIMATES if key in row}
    for row in tables["goodness_of_fit"].itertuples():
        cells[row.kind, row.name, row.time] = row.observed
    return cells


def sums_of(cells, counties):
    """What a reader knows, as the weights of cells whose total is constant."""
    everyone = (None, None)
    groups = {group for key, group, _ in cells if key == "registered"}
    years = sorted({year for *_, year in cells})
    parts = [(everyone, [g for g in groups if g[0] == name]) for name in {g[0] for g in groups} - {None}]
    parts += [(("county", name), [("town", town) for town in towns]) for name, towns in counties.items()]
    for year in years:
        for key in COUNTS + ESTIMATES:
            yield from ({(key, whole, year): -1} | {(key, g, year): 1 for g in some} for whole, some in parts)
        for g in groups:
            change = {("registered", g, year): -1, ("registered", g, year - 1): 1}
            yield change | {(key, g, year): sign for key, sign in FLOWS.items()}
            hidden = {"present": 1, "unrecorded_exits": 1, "unrecorded_returns": -1, "struck_off": -1}
            yield change | {("present", g, year - 1): -1} | {(key, g, year): s for key, s in hidden.items()}
        patterns = [cell for cell in cells if cell[0] == "pattern" and cell[2] == year]
        if patterns:
            scored = {("registered", everyone, year): -1, ("entries", everyone, year): 1}
            yield dict.fromkeys(patterns, 1) | scored
            silent = {("registered", everyone, year): -1, ("signs_of_life", everyone, year): 1}
            yield {("pattern", "(no register)", year): 1} | silent
        for cell in cells:
            if cell[0] == "register" and cell[2] == year:
                yield {cell: -1} | {one: 1 for one in patterns if cell[1] in one[1].split(" + ")}
            if cell[0] == "event" and cell[2] == year:
                yield {cell: -1, (EVENTS[cell[1]], everyone, year): 1}


def solved(published, exact, counties=()):
    """The withheld counts that a reader can find, or can show to be small."""
    shown, truth = cells_of(published), cells_of(exact)
    unknown = [cell for cell, value in shown.items() if pd.isna(value)]
    value = np.array([truth.get(cell, 0) for cell in unknown], float)
    matrix = np.array([[one.get(cell, 0) for cell in unknown] for one in sums_of(shown, dict(counties))])
    matrix = matrix[matrix.any(axis=1)]
    # The reader may even know which of the withheld counts are not zero.
    bounds = [
        (0 if cell[0] in ESTIMATES else min(one, 1), 10**5) for cell, one in zip(unknown, value, strict=True)
    ]
    highest, found = value.copy(), []
    for place, cell in enumerate(unknown):
        if cell[0] not in ESTIMATES and value[place] > 0 and highest[place] < max(LIMIT, value[place] + 1):
            aim = np.eye(len(unknown))[place]
            high, low = (
                optimize.linprog(s * aim, A_eq=matrix, b_eq=matrix @ value, bounds=bounds).x for s in (-1, 1)
            )
            highest = np.maximum(highest, high)
            if high[place] < LIMIT - 1e-6 or high[place] - low[place] < 0.99:
                found.append(cell)
    return found


COUNTIES = {"East": ["A", "B", "C"], "West": ["D", "E"]}


@pytest.fixture(scope="module")
def towns(small):
    """Two large towns, a middling one, and two of three and four people, in two counties."""
    person = small.data["id"]
    town = np.select([person <= 3, person <= 7, person <= 200, person <= 1500], ["A", "D", "B", "C"], "E")
    return small.data.assign(town=town, county=np.where(np.isin(town, COUNTIES["East"]), "East", "West"))


@pytest.mark.parametrize("breakdown", [(), ("town",), ("town", "county", "female")])
def test_no_withheld_count_can_be_solved_for(towns, small_fit, breakdown):
    exact, published = (
        register.apply(towns, small_fit, breakdown=breakdown, min_cell=limit) for limit in (None, LIMIT)
    )
    counties = COUNTIES if "county" in breakdown else {}
    assert solved(published.tables, exact.tables, counties) == []
    shown, truth = cells_of(published.tables), cells_of(exact.tables)
    assert not [cell for cell, value in shown.items() if 1e-9 < value < LIMIT]
    assert all(pd.isna(shown[cell]) or shown[cell] == value for cell, value in truth.items())
    # The yearly figures, which are what the result is for, all stay.
    assert published.tables["population"]["overcoverage"].equals(exact.tables["population"]["overcoverage"])
    assert published.headline == exact.headline

    # The same reader does solve for cells if only the small ones are withheld.
    naive = {
        name: table.mask(table.isin(range(1, LIMIT)))
        for name, table in exact.tables.items()
        if name != "probabilities"
    }
    assert solved(naive, exact.tables, counties)


def test_totals_do_not_stand_in_for_withheld_flows(small, small_fit):
    result = register.apply(small.data, small_fit, min_cell=LIMIT)
    text = json.dumps(result.to_dict()) + str(result)
    totals = small_fit.tables["data_quality"].set_index("finding")["count"]
    for count in totals[["rows read", "person-years followed"]]:
        assert not re.search(rf"(?<![\d.])({count}|{count:,})\b", text)


@pytest.mark.parametrize("name", ["Alone", "Zed"], ids=["the baseline", "a contrast"])
def test_nothing_tells_the_record_of_a_level_of_one(small, popest, tmp_path, name):
    """Whatever that person's record is, what is published about their level stays the same."""
    data = small.data.assign(region=np.where(small.data["female"] == 1, "North", "South"))
    person = data["id"] == data["id"].value_counts().sort_index().idxmax()
    data.loc[person, "region"] = name
    spec = dataclasses.replace(small.spec, formulas={"registers": "~ region"})
    (tmp_path / "spec.toml").write_text(spec.to_toml())
    models = []
    for job in (0, 1):
        data.loc[person, "job"] = job
        data.to_csv(tmp_path / "data.csv", index=False)
        done = popest(
            *(
                "register",
                "fit",
                tmp_path / "data.csv",
                "--spec",
                tmp_path / "spec.toml",
                "--interval",
                "wald",
            ),
            *("--min-cell", LIMIT, "--breakdown", "region", "--profile", f"region={name}", "--json"),
            *("--select", "none", "--save-model", tmp_path / "model.json"),
        )
        assert done.status == 0, done.err
        tables = {key: pd.DataFrame(rows) for key, rows in done.json["tables"].items()}
        for key in ("probabilities", "profiles"):
            rows = tables[key][tables[key]["probability"].str.startswith("registers")]
            theirs = rows["profile"] == f"region={name}"
            assert rows[theirs][["estimate", "lower", "upper"]].isna().all(axis=None) and theirs.any()
            assert rows[~theirs]["estimate"].notna().all()
        for key in ("population_breakdown", "flows_breakdown"):
            rows = tables[key][tables[key]["level"] == name]
            assert rows.iloc[:, 3:].isna().all(axis=None) and len(rows) == len(tables["population"])
        assert not any(name in note for note in done.json["notes"])
        saved = register.load(tmp_path / "model.json").coefficients
        shown = {key: row["estimate"] for key, row in done.json["estimates"].items() if row["estimate"]}
        assert not any(name in key for key in shown)
        models.append((saved, shown))
    for first, second in zip(*models, strict=True):
        assert first == pytest.approx(second, abs=0.05)


def test_a_coefficient_for_each_year_does_not_give_its_few_events(small):
    spec = dataclasses.replace(small.spec, formulas={"survival": "~ C(year)"})
    result = register.fit(small.data, spec, select="none", interval="wald", starts=1, min_cell=LIMIT)
    deaths = small.data.groupby("year")["died"].sum().iloc[1:]
    survival = result.tables["probabilities"].query("probability == 'survival'")["estimate"]
    assert list(survival.isna()) == list(deaths.between(1, LIMIT - 1)) and survival.isna().any()


def test_shrunk_effects_do_not_add_up_to_that_of_a_rare_level(small, towns, tmp_path):
    spec = dataclasses.replace(small.spec, formulas={"emigration": "~ (1 | town)"})
    options = {"select": "none", "interval": "wald", "starts": 1}
    exact = register.fit(towns, spec, **options)
    result = register.fit(towns, spec, **options, min_cell=LIMIT, save_model=tmp_path / "model.json")
    effects, whole = (one.tables["shrunk_effects"].set_index("level")["estimate"] for one in (result, exact))
    assert list(effects.index[effects.isna()]) == ["A", "D"]
    assert effects.sum() == pytest.approx(0, abs=1e-12)
    (saved,) = register.load(tmp_path / "model.json").structure.effects.values()
    np.testing.assert_allclose(saved, effects.fillna(0))
    logits = [
        one.estimates["emigration/Intercept"].estimate + by["E"]
        for one, by in ((result, effects), (exact, whole))
    ]
    assert logits[0] == pytest.approx(logits[1])
