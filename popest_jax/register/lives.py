"""Draw people's lives under a scenario. This shares no code with the likelihood: each checks the other."""

import itertools
from statistics import NormalDist

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from popest_jax.register import scenario as true
from popest_jax.register.scenario import Scenario

PRESENT, ABROAD, DEAD = range(3)
# A person's level of activity is one of this many quantiles of the normal distribution.
_LEVELS = 99

Mask = Bool[np.ndarray, " person"]


def pattern_distributions(scenario: Scenario) -> Float[np.ndarray, "class level sex age stay pattern"]:
    """Cumulative pattern probabilities. Each group's are raised by its number, so one search serves all."""
    names, truth = scenario.registers, scenario.coefficients
    holds = (np.arange(2 ** len(names))[:, None] >> np.arange(len(names)) & 1).astype(bool)
    pairs = sum(
        truth[f"registers/{names[a]}:{names[b]}"] * (holds[:, a] & holds[:, b])
        for a, b in itertools.combinations(range(len(names)), 2)
    )
    unequal = scenario.departures.unequal
    levels = (
        [unequal * NormalDist().inv_cdf((k + 0.5) / _LEVELS) for k in range(_LEVELS)] if unequal else [0.0]
    )
    groups = itertools.product(
        range(scenario.classes), levels, ("", "female"), ("", *true.AGE_COLUMNS), ("", true.STAY_COLUMNS[1])
    )
    found = []
    for number, (c, level, *columns) in enumerate(groups):
        suffixes = [f"[class {c + 1}]" * (scenario.classes > 1), *(f":{column}" for column in columns)]
        logits = [sum(truth.get(f"registers/{name}{suffix}", 0.0) for suffix in suffixes) for name in names]
        weights = np.cumsum(np.exp(holds @ (level + np.array(logits)) + pairs))
        found.append(number + weights / weights[-1])
    return np.reshape(found, (scenario.classes, len(levels), 2, 3, 2, -1))


def batch(
    scenario: Scenario, cumulative: np.ndarray, seed: int, people: range
) -> tuple[pd.DataFrame, Int[np.ndarray, "town year 2"]]:
    """These people's rows, and each town's yearly numbers listed and present."""
    departures, (town_shares, town_effects) = scenario.departures, true.towns(scenario.departures.towns, seed)
    ids, counts = np.array(people) + 1, np.zeros((len(town_shares), scenario.years, 2), int)
    rng = np.random.default_rng([seed, people.start])
    size, truth, start = len(ids), scenario.coefficients, (scenario.stock_year or 1) - 1
    entry, female = rng.integers(scenario.years, size=size), rng.integers(2, size=size)
    region = rng.choice(len(true.REGIONS), size, p=true.REGION_SHARES)
    birth = entry - np.minimum(18 + rng.gamma(1.6, 10, size), 90).astype(int)
    shares = np.exp([truth.get(f"classes/class {c + 1}", 0.0) for c in range(scenario.classes)])
    klass = rng.choice(scenario.classes, size, p=shares / shares.sum())
    # The departures have a stream of their own, so that the same people are drawn with and without them.
    other, count = np.random.default_rng([seed, people.start, 1]), len(scenario.registers)
    level = other.integers(cumulative.shape[1], size=size)
    town = other.choice(len(town_shares), size, p=town_shares)
    linked, (abroad_for, pattern) = other.random(size) >= departures.never_linked, np.zeros((2, size), int)

    def happens(name: str, time: int, shift: np.ndarray | float = 0.0) -> Mask:
        def effect(columns: tuple[str, ...], level: np.ndarray, prefix: str = "") -> np.ndarray:
            return np.array([0.0, *(truth.get(f"{name}/{prefix}{column}", 0.0) for column in columns)])[level]

        logit = (
            truth.get(f"{name}/Intercept", -50.0)
            + effect(("female",), female)
            + effect(true.REGION_COLUMNS, region)
        )
        logit += effect(true.REGION_COLUMNS, region * female, "female:")
        logit += effect(true.AGE_COLUMNS, np.digitize(time - birth, [36, 61]))
        return rng.logistic(size=size) < logit + shift + effect(
            true.STAY_COLUMNS, np.digitize(time - entry, [1, 6])
        )

    state, listed, rows = np.full(size, -1), np.zeros(size, bool), []
    for time in range(scenario.years):
        here, away, lives = state == PRESENT, state == ABROAD, happens("survival", time - 1)
        shock = np.log(departures.shock) * (time - scenario.years // 2 in (0, 1))
        leaves = here & lives & happens("emigration", time - 1, shock + town_effects[town])
        abroad_for = (abroad_for + 1) * away
        returns = (
            away & lives & happens("reimmigration", time - 1, departures.falling_returns * (2 - abroad_for))
        )
        events = {
            "died": here & ~lives,
            "emigrated": leaves & happens("deregistration", time - 1),
            "returned": returns & ~listed,
        }
        if scenario.struck_off:
            events["removed"] = listed & ~here & ~returns & happens("struck_off", time - 1)
        arrives = entry == time
        state = np.select([arrives | returns, (here | away) & ~lives, leaves], [PRESENT, DEAD, ABROAD], state)
        ends = events["died"] | events["emigrated"] | events.get("removed", False)
        listed = (listed | arrives | returns) & ~ends
        group = np.ravel_multi_index(
            (klass, level, female, np.digitize(time - birth, [36, 61]), time - entry >= 6),
            cumulative.shape[:-1],
        )
        drawn = (
            np.searchsorted(cumulative.ravel(), group + rng.random(size), side="right") % cumulative.shape[-1]
        )
        repeated = (
            here * ((other.random((size, count)) < departures.lasting) @ 2 ** np.arange(count))
            if departures.lasting
            else 0
        )
        pattern = pattern & repeated | drawn & ~repeated
        false_positive = listed & (state == ABROAD) & happens("false_positives", time)
        pattern = linked * np.where(
            state == PRESENT, pattern, false_positive << scenario.registers.index("family_income")
        )
        if time >= start:
            counts[:, time] = np.transpose(
                [np.bincount(town[who], minlength=len(counts)) for who in (listed, state == PRESENT)]
            )
            kept = np.flatnonzero(listed | (ends & (time > start)))
            flags = {name: pattern[kept] >> k & 1 for k, name in enumerate(scenario.registers)}
            flags |= {name: event[kept] & (time > start) for name, event in events.items()}
            if departures.survey:
                asked = listed & (other.random(size) < departures.survey * (time == scenario.years - 1))
                flags[true.SURVEYED] = np.where(asked, state == PRESENT, -1)[kept]
            rows.append({"person": kept, "year": np.full(len(kept), time), **flags})
    order = np.argsort(np.concatenate([row["person"] for row in rows]), kind="stable")
    columns = {name: np.concatenate([row[name] for row in rows])[order] for name in rows[0]}
    person, year = columns.pop("person"), columns.pop("year")
    frame = {
        "id": ids[person],
        "year": (true.FIRST_YEAR + year).astype(np.int16),
        "female": female[person].astype(np.int8),
    }
    if scenario.covariates:
        frame["region"] = pd.Categorical.from_codes(region[person], pd.Index(true.REGIONS))
        frame["birth_year"] = (true.FIRST_YEAR + birth[person]).astype(np.int16)
    if scenario.stock_year:
        frame["arrival_year"] = (true.FIRST_YEAR + entry[person]).astype(np.int16)
    if departures.towns:
        frame["town"] = pd.Categorical.from_codes(town[person], true.town_codes(departures.towns))
    frame |= {name: values.astype(np.int8) for name, values in columns.items()}
    if departures.survey:
        frame[true.SURVEYED] = pd.arrays.IntegerArray(frame[true.SURVEYED], frame[true.SURVEYED] < 0)
    return pd.DataFrame(frame), counts
