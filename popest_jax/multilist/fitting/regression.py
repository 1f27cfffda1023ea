"""A model with covariates and priors, and the strata's people laid out in the fixed shapes that it takes."""

import dataclasses
import functools
from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from popest_jax.inference.workers import Workers
from popest_jax.multilist.data.overlaps import Observed
from popest_jax.multilist.data.patterns import REST, Patterns, lattice, members
from popest_jax.multilist.data.profiles import Profiles
from popest_jax.multilist.fitting.plan import steps_in_time
from popest_jax.multilist.models import priors
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.models.terms import Term
from popest_jax.multilist.solvers.chain import ChainKernel
from popest_jax.multilist.solvers.conditional import Conditional, Mode, climb_batch
from popest_jax.multilist.solvers.independent import IndependentKernel
from popest_jax.multilist.solvers.people import INTERPOLATION_POINTS, Job
from popest_jax.multilist.solvers.plain import PlainKernel
from popest_jax.multilist.solvers.poisson import NO_SET, Columns
from popest_jax.multilist.solvers.problem import Extent, Kernel, build_kernel, rough_fit, solver_of
from popest_jax.runtime import batch_size, padded_size, platform

Coefficients = Float[np.ndarray, " coefficient"]

# Without priors, this scale only keeps a term that nobody has from running to minus infinity.
_FLAT = 1e4
_ALWAYS_WHOLE = 7
# Up to so many profiles in a stratum are each evaluated, and a covariate may then act on each list apart.
_MOST_PROFILES = 64
_MOST_DEPARTURES = 60


class Layout(NamedTuple):
    """Where each profile and each link lies in its stratum's arrays. A link's place is its `record`."""

    place: Int[np.ndarray, " profile"]
    record: Int[np.ndarray, " link"]
    design: Float[np.ndarray, "stratum profile column"]
    profile: Int[np.ndarray, "stratum record"]
    cell: Int[np.ndarray, "stratum record"]


@dataclasses.dataclass(frozen=True, eq=False)
class Regression:
    """A model, ready to fit to every stratum.

    Attributes:
        roles: each coefficient's: own, list, given, pair, triple, heterogeneity, covariate or departure.
        patterns: those of the solver's cells, the unseen first. A cell that stands for none is negative.
        seconds: a guess at one core's time for one evaluation.
    """

    model: Specification
    is_auto: bool
    solver: Conditional
    names: tuple[str, ...]
    roles: np.ndarray
    patterns: Patterns
    possible: Bool[np.ndarray, " cell"]
    layout: Layout
    seconds: float

    @property
    def scenarios(self) -> tuple[priors.Scenario, ...]:
        return priors.SCENARIOS if self.is_auto else priors.SCENARIOS[:1]

    def all_priors(
        self,
    ) -> tuple[
        Float[np.ndarray, "scenario coefficient"],
        Float[np.ndarray, "scenario coefficient"],
        Float[np.ndarray, " scenario"],
    ]:
        """Under each scenario, the means, the standard deviations, and the log of the weight and constant."""
        means, scales = np.array([self.prior(scenario) for scenario in self.scenarios]).swapaxes(0, 1)
        return (
            means,
            scales,
            np.log([scenario.weight for scenario in self.scenarios]) - np.log(scales).sum(axis=1),
        )

    def prior(self, scenario: priors.Scenario) -> tuple[Coefficients, Coefficients]:
        """Each coefficient's prior mean and standard deviation."""
        means = {"list": priors.LIST_MEAN, "heterogeneity": scenario.heterogeneity * self.is_auto}
        scales = {
            "list": priors.LIST_SCALE,
            "given": priors.GIVEN_TERM_SCALE,
            "pair": scenario.spread,
            "triple": scenario.spread / 2,
            "heterogeneity": scenario.heterogeneity_scale,
            "covariate": priors.COVARIATE_SCALE,
            "departure": priors.DEPARTURE_SCALE,
        }
        mean, scale = (np.array([part.get(role, 0.0) for role in self.roles]) for part in (means, scales))
        for place, own in enumerate(self.model.equations.parameters):
            mean[place], scale[place] = own.mean, own.scale
        return mean, scale if self.is_auto else np.where(self.roles == "heterogeneity", 1.0, _FLAT)

    def starts(self, counts: Float[np.ndarray, "stratum record"]) -> Float[np.ndarray, "stratum coefficient"]:
        """Independent lists, with N from their pairs' overlaps."""
        by_cell = self.by_cell(counts)
        shares = rough_fit(by_cell, members(self.patterns.clip(0), len(self.model.lists)))[1]
        starts = np.tile(self.prior(self.scenarios[0])[0] * (self.roles == "own"), (len(counts), 1))
        starts[:, self.roles == "list"] = np.log(shares / (1 - shares)).clip(-9, 3)
        return starts

    def by_cell(self, counts: Float[np.ndarray, "stratum record"]) -> Float[np.ndarray, "stratum cell"]:
        """The counts, summed over the profiles."""
        places = self.layout.cell + len(self.patterns) * np.arange(len(counts))[:, None]
        return np.bincount(places.ravel(), counts.ravel(), len(counts) * len(self.patterns)).reshape(
            len(counts), -1
        )

    def batch_shape(self) -> tuple[int, int]:
        """How many jobs run side by side, and how many one call takes."""
        if platform() == "cpu":
            return 1, int(np.clip(2 ** np.floor(np.log2(0.05 / self.seconds)), 1, 64))
        lanes = batch_size(2e10 * self.seconds, 4096)
        return lanes, lanes

    def modes(self, jobs: Job, workers: Workers) -> Mode:
        """Fit any number of jobs. The first batch goes alone, or every thread would compile the program."""
        lanes, capacity = self.batch_shape()
        batches = [
            Job(*(part[at : at + capacity] for part in jobs)) for at in range(0, len(jobs.start), capacity)
        ]
        climb = functools.partial(climb_batch, self.solver, lanes, capacity)
        found = [*workers.map(climb, batches[:1]), *workers.map(climb, batches[1:])]
        return Mode(*map(np.concatenate, zip(*found, strict=True)))


def _terms(model: Specification, is_auto: bool) -> dict[Term, str]:
    pairs = [Term(pair) for pair in combinations(model.lists, 2)]
    forced = [pair for pair in pairs if not model.in_time and not set(pair.lists).isdisjoint(model.absorbing)]
    has_triples = len(model.lists) <= priors.MOST_LISTS_WITH_TRIPLES
    triples = [Term(triple) for triple in combinations(model.lists, 3) if has_triples]
    shrunk = dict.fromkeys(pairs, "pair") | dict.fromkeys(triples, "triple") if is_auto else {}
    return shrunk | dict.fromkeys([*model.terms, *forced], "given")


def _ranks(groups: Int[np.ndarray, " item"]) -> Int[np.ndarray, " item"]:
    """Each item's position among those of its group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _layout(people: Profiles, patterns: Patterns) -> Layout:
    order, n_strata, n_cells = np.argsort(patterns), len(people.strata), len(patterns)
    cells = order[np.searchsorted(patterns, people.patterns, sorter=order).clip(max=n_cells - 1)][
        people.record
    ]
    place, stratum = _ranks(people.stratum), people.stratum[people.profile]
    width = int(place.max()) + 1
    design = np.zeros((n_strata, width if width <= 4 else padded_size(width, 6), people.design.shape[1]))
    design[people.stratum, place] = people.design
    if design.shape[1] * n_cells <= 1024:  # Every cell has a place, so that all small tables share a shape.
        profile, cell = np.divmod(np.tile(np.arange(design.shape[1] * n_cells), (n_strata, 1)), n_cells)
        return Layout(place, place[people.profile] * n_cells + cells, design, profile, cell)
    _, first, which = np.unique(people.profile * n_cells + cells, return_index=True, return_inverse=True)
    record = _ranks(stratum[first])[which]
    profile, cell = np.zeros((2, n_strata, padded_size(int(record.max()) + 1)), int)
    profile[stratum, record], cell[stratum, record] = place[people.profile], cells
    return Layout(place, record, design, profile, cell)


def _kernel(
    model: Specification, observed: Observed, terms: list[Term], is_interpolated: bool
) -> tuple[Kernel | IndependentKernel, Int[np.ndarray, " cell"], Patterns]:
    """The kernel, the cells of it that are used, and their patterns. Many lists use only what they need."""
    n_lists, solver, held = len(model.lists), solver_of(model), observed.profiles.patterns
    is_large = n_lists > _ALWAYS_WHOLE and solver is not PlainKernel
    has_structure = model.absorbing or model.ordered or model.windows or model.exposure != "fixed"
    if is_large and len(terms) == 1 + n_lists and not has_structure:
        kernel = IndependentKernel(np.ones(1 << n_lists, bool), model.in_time)
    else:
        grid = lattice(n_lists, held) if is_large and solver is ChainKernel else None
        steps = steps_in_time(observed.whole, n_lists) if is_large or is_interpolated else 1
        kernel = build_kernel(model, Extent(grid, steps, has_hessian=is_interpolated), terms)
        if not is_large or solver is ChainKernel:
            return kernel, np.arange(len(kernel.patterns)), kernel.patterns
    cells = np.union1d(0, held)
    padding = 0, padded_size(len(cells) + 1) - len(cells)
    return kernel, np.pad(cells, padding), np.pad(cells, padding, constant_values=REST)


def _numbers(kernel: Kernel | IndependentKernel, width: int) -> float:
    """About how many numbers a kernel works through at one point, with `width` parameters."""
    cells = np.size(kernel.possible)
    if isinstance(kernel, PlainKernel):
        return width * cells ** (3 if kernel.model.in_time else 1)
    return (
        28 * width * cells
        if isinstance(kernel, ChainKernel)
        else 12 * cells * (not isinstance(kernel, IndependentKernel))
    )


def build_regression(model: Specification, observed: Observed, is_auto: bool) -> Regression:
    """`is_auto` adds heterogeneity and the shrunk terms to those that the model names."""
    people, n_lists = observed.profiles, len(model.lists)
    shrunk, own = _terms(model, is_auto), [prior.name for prior in model.equations.parameters]
    terms = [Term(())] * (1 + len(own)) + [Term((name,)) for name in model.lists] + list(shrunk)
    sets = np.array([model.bits(term.lists) for term in terms], np.int32)
    targets = np.array([model.bits(term.lists[term.directed :]) for term in terms], np.int32)
    sets[1 : 1 + len(own)] = NO_SET
    most_profiles = _MOST_PROFILES if n_lists <= 5 else INTERPOLATION_POINTS
    is_interpolated = bool(np.bincount(people.stratum).max() > most_profiles)
    kernel, cells, patterns = _kernel(model, observed, terms, is_interpolated)
    layout, is_whole = _layout(people, patterns), bool((patterns != REST).all())

    columns = people.basis.labels[1:] if people.basis else []
    departs = is_auto and not is_interpolated and n_lists * len(columns) <= _MOST_DEPARTURES
    departures = [f"{name}:{column}" for column in columns for name in model.lists if departs]
    names = (*own, *model.lists, *map(str, shrunk), "heterogeneity", *columns, *departures)
    roles = ["own"] * len(own) + ["list"] * n_lists + [*shrunk.values(), "heterogeneity"]
    roles += ["covariate"] * len(columns) + ["departure"] * len(departures)

    points = INTERPOLATION_POINTS if is_interpolated else layout.design.shape[1]
    numbers = (
        points
        * (5 if model.in_time and is_auto else 1)
        * (_numbers(kernel, len(terms)) + len(names) ** 2 * len(cells) / 20)
    )
    numbers *= 1 if is_whole and not is_interpolated else 2.5
    numbers += layout.cell.shape[1] * (300 * (1 + len(columns)) if is_interpolated else len(names))
    in_turn = numbers > 3e7 or (platform() == "cpu" and (model.in_time or not is_whole))
    lists = 1 + len(own), 1 + len(own) + n_lists
    traits = model.in_time, is_auto, is_interpolated, is_whole, in_turn
    solver = Conditional(kernel, Columns(sets, targets), cells, lists, *traits)
    possible = np.asarray(kernel.possible)[cells] & (patterns > 0)
    return Regression(
        model, is_auto, solver, names, np.array(roles), patterns, possible, layout, 1e-4 + 3e-9 * numbers
    )
