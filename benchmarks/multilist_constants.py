"""The default's constants, chosen out of sample: `python -m benchmarks.multilist_constants`.

For each real table, the others choose anew every constant that the 41 known totals have informed:

1. Keep the priors under which each simulated design is within its limit of bias.
2. Of those, take the one with the least error of log N, over both models.
3. For each model, take the widest allowance that keeps its median log width within 1.
"""

from functools import partial
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from benchmarks import multilist_known as known
from benchmarks import multilist_study as study
from popest_jax import Result, multilist
from popest_jax.multilist.models import priors
from popest_jax.multilist.models.priors import Scenario
from popest_jax.results.text import render_table

MODELS = ("ctmc", "loglinear")
SPREADS = (0.1, 0.25, 0.5, 1.0, 2.0)
# Each of these takes fits of its own.
LISTS = ((-1.0, 2.5), (-2.0, 2.5), (-1.0, 4.0))
TRIPLE_SHARES = (0.5, 1.0)
EXTRAPOLATIONS = ((10.0, 0.4), (5.0, 0.8))
HETEROGENEITIES = tuple(product((0.4, 0.5, 0.6), (0.2, 0.3)))
# These only weigh the scenarios, or widen the interval. The allowances are in order of preference.
ALIKE_WEIGHTS = (0.1, 0.2, 0.3, 0.4)
SPREAD_WEIGHTS = ((20, 20, 20, 20, 20), (31, 31, 31, 6, 1), (42, 42, 14, 1.8, 0.2))
ALLOWANCES = [(lower, upper) for upper in (0.6, 0.55, 0.5, 0.45, 0.4) for lower in (0.3, 0.2)]
MOST_BIAS, MOST_ABSORBING_BIAS = 0.095, 0.025

EVERY = [priors.SCENARIOS[0]._replace(weight=1)]
EVERY += [Scenario(1, *each, spread) for each in HETEROGENEITIES for spread in SPREADS]
SCORES = np.random.default_rng(0).permuted(np.tile(ndtri(np.arange(0.5, 4000) / 4000), (3, 1)), axis=1)


class Prior(NamedTuple):
    lists: tuple[float, float]
    triple_share: float
    extrapolation: tuple[float, float]
    heterogeneity: tuple[float, float] = HETEROGENEITIES[0]
    alike_weight: float = ALIKE_WEIGHTS[0]
    spread_weights: tuple[float, ...] = SPREAD_WEIGHTS[0]

    def scenarios(self) -> list[Scenario]:
        weights = (1 - self.alike_weight) * np.array(self.spread_weights) / 100
        pairs = zip(weights, SPREADS, strict=True)
        unequal = [Scenario(weight, *self.heterogeneity, spread) for weight, spread in pairs]
        return [EVERY[0]._replace(weight=self.alike_weight), *unequal]

    def in_force(self, **more: Any) -> Any:
        names = "LIST_MEAN", "LIST_SCALE", "TRIPLE_SHARE", "FAR", "FAR_SCALE"
        values = dict(zip(names, (*self.lists, self.triple_share, *self.extrapolation), strict=True))
        return mock.patch.multiple(priors, **values | {"SCENARIOS": self.scenarios()} | more)


class Fitted(NamedTuple):
    """Some tables under `EVERY` scenario: the log of the unseen, its standard error, and the evidence."""

    seen: np.ndarray
    logs: np.ndarray
    errors: np.ndarray
    evidence: np.ndarray

    @classmethod
    def of(cls, table: pd.DataFrame, options: dict[str, str]) -> "Fitted":
        groups = multilist.fit(table, by="stratum", interval="none", diagnostics=False, **options).groups
        fits = [fit for fit in groups.values() if isinstance(fit, Result)]
        seen = np.array([fit.details["observed"] for fit in fits])
        sizes, uppers, evidence = np.array([fit.tables["models"][["N", "upper", "weight"]] for fit in fits]).T
        logs = np.log(sizes - seen)
        return cls(seen, logs.T, (np.log(uppers - seen) - logs).T / ndtri(0.975), evidence.T)

    def weights(self, prior: Prior) -> np.ndarray:
        by_scenario = {each[1:]: each.weight for each in prior.scenarios()}
        weights = (self.evidence + 1e-300) * [by_scenario.get(each[1:], 0) for each in EVERY]
        return weights / weights.sum(axis=1, keepdims=True)

    def size(self, prior: Prior) -> float:
        return np.median(self.seen + np.exp(np.vecdot(self.weights(prior), self.logs)))

    def width(self, prior: Prior, allowance: tuple[float, float]) -> float:
        """Nearly that of the product's interval, which would take too long to draw for every candidate."""
        weights, (logs,), (errors,) = self.weights(prior)[0], self.logs, self.errors
        chosen = np.searchsorted(np.cumsum(weights), ndtr(SCORES[0]))
        draws = logs[chosen] + np.sqrt(errors**2 + np.exp(-weights @ logs))[chosen] * SCORES[1]
        draws += weights @ logs - np.median(draws) + SCORES[2] * np.where(SCORES[2] < 0, *allowance)
        return np.ptp(np.log(self.seen + np.exp(np.quantile(draws, [0.025, 0.975]))))


def simulated() -> list[tuple[pd.DataFrame, dict[str, str]]]:
    """Each design's average table or, where the overlaps are few, 199 tables. The absorbing one is last."""
    generator = np.random.default_rng(1)
    designs = [partial(study.unequal, law, n_lists) for law in study.LAWS for n_lists in (3, 5)]
    tables = [study.stacked([study.few_overlaps(generator) for _ in range(199)])]
    for design in (*designs, study.nested, study.absorbing):
        table = study.stacked([np.concatenate([design(generator) for _ in range(40)])])
        tables.append(table.assign(count=(table["count"] / 40).round()))
    return [(table, {"absorbing": "L3"} if table is tables[-1] else {}) for table in tables]


def fit_all(problems: list[known.Problem]) -> dict[tuple[Any, ...], list[Fitted]]:
    """Under each prior that needs its own fits: the problems under each model, and then the designs."""
    jobs = [(each.table.assign(stratum=1), {"model": model}) for model in MODELS for each in problems]
    jobs, found = jobs + simulated(), {}
    for constants in product(LISTS, TRIPLE_SHARES, EXTRAPOLATIONS):
        with Prior(*constants).in_force(SCENARIOS=EVERY):
            found[constants] = [Fitted.of(*job) for job in jobs]
    return found


def main() -> None:
    problems = known.known_problems()
    truths, fits, errors = np.array([each.truth for each in problems]), fit_all(problems), {}
    for first, *rest in product(fits, HETEROGENEITIES, ALIKE_WEIGHTS, SPREAD_WEIGHTS):
        prior = Prior(*first, *rest)
        real, designs = np.split(np.array([each.size(prior) for each in fits[first]]), [2 * len(truths)])
        biases = np.abs(designs / study.SIZE - 1)
        if biases.max() <= MOST_BIAS and biases[-1] <= MOST_ABSORBING_BIAS:
            errors[prior] = np.mean(np.log(real.reshape(2, -1) / truths) ** 2, axis=0)

    sources, held_out = np.array([each.source for each in problems]), np.zeros((2, len(truths), 3))
    for source in [*dict.fromkeys(sources), "every table"]:
        rest = sources != source
        prior = min(errors, key=lambda each, rest=rest: errors[each][rest].mean())
        widths = [
            [each.width(prior, one) for each in fits[prior[:3]][: 2 * len(truths)]] for one in ALLOWANCES
        ]
        is_narrow = np.median(np.reshape(widths, (-1, 2, len(truths)))[..., rest], axis=-1) <= 1
        chain, other = (ALLOWANCES[each.argmax() if each.any() else -1] for each in is_narrow.T)
        print(f"{'With' if rest.all() else 'Without'} {source}: {tuple(prior)}, allowances {chain} {other}")
        with prior.in_force(ALLOWANCE_IN_TIME=chain, ALLOWANCE_OTHERWISE=other):
            own = [each for each in problems if each.source == source]
            held_out[:, ~rest] = np.reshape([known.estimates(own, model=each) for each in MODELS], (2, -1, 3))
    rows = {model: known.scores(each, truths) for model, each in zip(MODELS, held_out, strict=True)}
    print(render_table(pd.DataFrame(rows).T.rename_axis("model")))


if __name__ == "__main__":
    main()
