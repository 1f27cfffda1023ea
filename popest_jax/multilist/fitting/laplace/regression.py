"""A model with covariates and priors, and the strata's people laid out in the fixed shapes that it takes."""

import dataclasses
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from popest_jax.inference.workers import Workers
from popest_jax.multilist.data.overlaps import Observed
from popest_jax.multilist.data.patterns import REST, Patterns, lattice, members, positions
from popest_jax.multilist.models import priors
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.models.structure import check_possible
from popest_jax.multilist.models.terms import Term
from popest_jax.multilist.solvers import kernels
from popest_jax.multilist.solvers.chain.kernel import ChainKernel
from popest_jax.multilist.solvers.covariates import INTERPOLATION_POINTS, Job
from popest_jax.multilist.solvers.optimiser import run_padded
from popest_jax.multilist.solvers.plain import IndependentKernel, PlainKernel
from popest_jax.multilist.solvers.posterior_mode import Conditional, Mode, find_modes
from popest_jax.runtime import batch_size, padded_size, platform

PerRecord = Float[np.ndarray, "stratum record"]
Coefficients = Float[np.ndarray, "*prior coefficient"]

# Without priors, this scale only keeps a term that nobody has from running to minus infinity.
_FLAT = 1e4
_ALWAYS_WHOLE = 7
# Up to so many profiles in a stratum are each evaluated, and a covariate may then act on each list apart.
_MOST_PROFILES = 64
_MOST_DEPARTURES = 60
# Under the default's priors, the data of a larger stratum weigh as this many people. Its sampling error is
# nothing beside the rest, and the ridge along which the priors decide would be too narrow to follow.
_MOST_WEIGHT = 1e7


class Layout(NamedTuple):
    """Where each profile and each link lies in its stratum's arrays, and the lists that do not cover it."""

    place: Int[np.ndarray, " profile"]
    record: Int[np.ndarray, " link"]
    design: Float[np.ndarray, "stratum profile column"]
    profile: Int[np.ndarray, "stratum record"]
    cell: Int[np.ndarray, "stratum record"]
    absent: Bool[np.ndarray, "stratum list"]

    @property
    def absent_patterns(self) -> Int[np.ndarray, " stratum"]:
        return self.absent @ (1 << np.arange(self.absent.shape[1]))


class Filled(NamedTuple):
    """The counts with the unknown shared out, their variances, and that of each stratum's number seen."""

    counts: PerRecord
    variance: PerRecord
    seen_variance: Float[np.ndarray, " stratum"]


@dataclasses.dataclass(frozen=True, eq=False)
class Regression:
    """A model, ready to fit to every stratum.

    Attributes:
        is_auto: whether it has the default's heterogeneity, shrunk terms and priors.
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

    def prior(self, scenario: priors.Scenario) -> tuple[Coefficients, Coefficients]:
        """Each coefficient's prior mean and standard deviation."""
        by_role = {
            "list": (priors.LIST_MEAN, priors.LIST_SCALE),
            "given": (0, priors.GIVEN_TERM_SCALE),
            "pair": (0, scenario.spread),
            "triple": (0, scenario.spread * priors.TRIPLE_SHARE),
            "heterogeneity": (scenario.heterogeneity, scenario.heterogeneity_scale),
            "covariate": (0, priors.COVARIATE_SCALE),
            "departure": (0, priors.DEPARTURE_SCALE),
        }
        own = [prior[1:] for prior in self.model.equations.parameters]
        mean, scale = np.array([*own, *(by_role[role] for role in self.roles[len(own) :])]).T
        return mean, scale if self.is_auto else np.where(self.roles == "heterogeneity", 1.0, _FLAT)

    def all_priors(self) -> tuple[Coefficients, np.ndarray, Float[np.ndarray, " scenario"]]:
        """Under each scenario, the means, the precision matrix, and the log of the weight and constant."""
        means, scales = np.array([self.prior(scenario) for scenario in self.scenarios]).swapaxes(0, 1)
        constants = np.log([scenario.weight for scenario in self.scenarios]) - np.log(scales).sum(axis=1)
        return means, scales[..., None] ** -2.0 * np.eye(scales.shape[1]), constants

    def starts(self, counts: PerRecord) -> Float[np.ndarray, "stratum coefficient"]:
        """Independent lists, with N from their pairs' overlaps."""
        by_cell = np.zeros((len(counts), len(self.patterns)))
        np.add.at(by_cell, (np.arange(len(counts))[:, None], self.layout.cell), counts)
        shares = kernels.rough_fit(by_cell, members(self.patterns.clip(0), len(self.model.lists)))[1]
        starts = np.tile(self.prior(self.scenarios[0])[0] * (self.roles == "own"), (len(counts), 1))
        starts[:, self.roles == "list"] = np.log(shares / (1 - shares)).clip(-9, 3)
        return starts

    def weight_per_person(self, counts: PerRecord) -> Float[np.ndarray, "stratum 1"]:
        """One, except in a stratum of many millions."""
        return _MOST_WEIGHT / np.maximum(counts.sum(axis=1, keepdims=True) * self.is_auto, _MOST_WEIGHT)

    def jobs(self, filled: Filled, starts: np.ndarray, means: Coefficients, precisions: np.ndarray) -> Job:
        """Every stratum under every prior, the priors varying fastest."""
        layout, weight = self.layout, self.weight_per_person(filled.counts)
        shape, each = (len(weight), len(means)), partial(np.repeat, repeats=len(means), axis=0)
        return Job(
            np.broadcast_to(starts, (*shape, means.shape[1])).reshape(-1, means.shape[1]),
            *map(each, (layout.design, layout.profile, layout.cell)),
            *map(each, (filled.counts * weight, filled.variance * weight, layout.absent)),
            mean=np.tile(means, (len(weight), 1)),
            precision=np.tile(precisions, (len(weight), 1, 1)),
            varies=np.full(shape[0] * shape[1], float(self.is_auto)),
            far=np.tile([priors.FAR, priors.FAR_SCALE if self.is_auto else np.inf], (shape[0] * shape[1], 1)),
        )

    def batch_shape(self) -> tuple[int, int]:
        """How many jobs run side by side, and how many one call takes."""
        if platform() == "cpu":
            return 1, int(np.clip(2 ** np.floor(np.log2(0.05 / self.seconds)), 1, 64))
        lanes = batch_size(2e10 * self.seconds, 4096)
        return lanes, lanes

    def modes(self, jobs: Job, workers: Workers) -> Mode:
        """Fit any number of jobs. The first batch goes alone, or every thread would compile the program."""
        lanes, size = self.batch_shape()
        batches = [Job(*(part[at : at + size] for part in jobs)) for at in range(0, len(jobs.start), size)]
        fit = partial(run_padded, find_modes, self.solver, lanes, size)
        found = [*workers.map(fit, batches[:1]), *workers.map(fit, batches[1:])]
        return Mode(*map(np.concatenate, zip(*found, strict=True)))


def build_regression(model: Specification, observed: Observed, is_auto: bool, is_pooled: bool) -> Regression:
    """`is_auto` adds heterogeneity and the shrunk terms to those that the model names."""
    people, n_lists = observed.profiles, len(model.lists)
    orders = {2: "pair", 3: "triple"} if n_lists <= priors.MOST_LISTS_WITH_TRIPLES else {2: "pair"}
    shrunk = {Term(each): role for order, role in orders.items() for each in combinations(model.lists, order)}
    shrunk = (shrunk if is_auto else {}) | dict.fromkeys(model.kept_terms, "given")
    own = [prior.name for prior in model.equations.parameters]
    terms = [Term(())] * (1 + len(own)) + [Term((name,)) for name in model.lists] + list(shrunk)
    most_profiles = _MOST_PROFILES if n_lists <= 5 else INTERPOLATION_POINTS
    is_interpolated = bool(np.bincount(people.stratum).max() > most_profiles)
    kernel, cells, patterns = _kernel(model, observed, terms, is_interpolated)
    possible, is_whole = np.asarray(kernel.possible)[cells] & (patterns > 0), bool((patterns != REST).all())
    check_possible(observed.whole, model, patterns[possible])
    layout = _layout(observed, patterns, is_pooled)

    columns = people.basis.labels[1:] if people.basis else []
    departs = is_auto and not is_interpolated and n_lists * len(columns) <= _MOST_DEPARTURES
    departures = [f"{name}:{column}" for column in columns for name in model.lists if departs]
    names = (*own, *model.lists, *map(str, shrunk), "heterogeneity", *columns, *departures)
    roles = ["own"] * len(own) + ["list"] * n_lists + [*shrunk.values(), "heterogeneity"]
    roles = np.array(roles + ["covariate"] * len(columns) + ["departure"] * len(departures))

    count = 0 if isinstance(kernel, IndependentKernel) else kernels.operations(kernel, len(terms))
    count += len(names) ** 2 * len(cells) / 20
    count *= INTERPOLATION_POINTS if is_interpolated else layout.design.shape[1]
    count *= (5 if model.in_time and is_auto else 1) * (1 if is_whole and not is_interpolated else 2.5)
    count += layout.cell.shape[1] * (300 * (1 + len(columns)) if is_interpolated else len(names))
    in_turn = count > 3e7 or (platform() == "cpu" and (model.in_time or not is_whole))
    lists, traits = (1 + len(own), 1 + len(own) + n_lists), (is_auto, is_interpolated, is_whole, in_turn)
    solver = Conditional(kernel, kernels.columns_of(model, terms), cells, lists, model.in_time, *traits)
    return Regression(model, is_auto, solver, names, roles, patterns, possible, layout, 1e-4 + 3e-9 * count)


def _kernel(
    model: Specification, observed: Observed, terms: list[Term], is_interpolated: bool
) -> tuple[kernels.Kernel | IndependentKernel, Int[np.ndarray, " cell"], Patterns]:
    """The kernel, the cells of it that are used, and their patterns. Many lists use only what they need."""
    n_lists, kind, held = len(model.lists), kernels.kernel_type(model), observed.profiles.patterns
    is_large = n_lists > _ALWAYS_WHOLE and kind is not PlainKernel
    has_structure = model.absorbing or model.ordered or model.windows or model.exposure != "fixed"
    if is_large and len(terms) == 1 + n_lists and not has_structure:
        kernel = IndependentKernel(np.ones(1 << n_lists, bool), model.in_time)
    else:
        sets = lattice(n_lists, held) if is_large and kind is ChainKernel else None
        steps = kernels.steps_in_time(observed.whole, n_lists) if is_large or is_interpolated else 1
        kernel = kernels.build_kernel(model, terms, kernels.Grid(sets, steps), has_hessian=is_interpolated)
        if not is_large or kind is ChainKernel:
            return kernel, np.arange(len(kernel.patterns)), kernel.patterns
    cells = np.union1d(0, held)
    padding = 0, padded_size(len(cells) + 1) - len(cells)
    return kernel, np.pad(cells, padding), np.pad(cells, padding, constant_values=REST)


def _ranks(groups: Int[np.ndarray, " item"]) -> Int[np.ndarray, " item"]:
    """Each item's position among those of its group."""
    order = np.argsort(groups, kind="stable")
    return (np.arange(len(order)) - np.searchsorted(groups[order], groups[order]))[np.argsort(order)]


def _layout(observed: Observed, patterns: Patterns, is_pooled: bool) -> Layout:
    people, absent = observed.profiles, observed.absent_lists(is_pooled)
    cells, n_cells = positions(patterns, people.patterns)[people.record], len(patterns)
    place, stratum = _ranks(people.stratum), people.stratum[people.profile]
    width = int(place.max()) + 1
    design = np.zeros((len(absent), width if width <= 4 else padded_size(width, 6), people.design.shape[1]))
    design[people.stratum, place] = people.design
    if design.shape[1] * n_cells <= 1024:  # Every cell has a place, so that all small tables share a shape.
        profile, cell = np.divmod(np.tile(np.arange(design.shape[1] * n_cells), (len(absent), 1)), n_cells)
        return Layout(place, place[people.profile] * n_cells + cells, design, profile, cell, absent)
    _, first, which = np.unique(people.profile * n_cells + cells, return_index=True, return_inverse=True)
    record = _ranks(stratum[first])[which]
    profile, cell = np.zeros((2, len(absent), padded_size(int(record.max()) + 1)), int)
    profile[stratum, record], cell[stratum, record] = place[people.profile], cells
    return Layout(place, record, design, profile, cell, absent)
