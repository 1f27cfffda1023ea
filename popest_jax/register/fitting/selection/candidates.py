"""The models among which `--select auto` chooses, each as a restriction of one widest model.

The widest has every term, and a free class for each level of activity. A candidate holds some of its
coefficients at zero and ties the classes together, so one compiled program fits and scores them all.
"""

import dataclasses
import itertools
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from popest_jax.formulas.parsing import parse_formula
from popest_jax.register.data.spec import Spec
from popest_jax.register.fitting.selection.terms import (
    ARRIVALS,
    CROSS_LAGS,
    LAGS,
    NEEDS,
    PAIRS,
    SPELLS,
    SPREAD,
    UNLINKED,
    Term,
    with_terms,
)
from popest_jax.register.models.parameters import Structure, Vector
from popest_jax.register.models.register import LEVELS, shape_terms

# A weak prior keeps a rare probability away from 0, where a search would stick.
PRIOR_SD = 5.0
_NEVER = -30.0

Directions = Float[np.ndarray, "parameter direction"]


class Candidate(NamedTuple):
    """`mixture` is a number of classes, "normal" or "flexible"."""

    terms: frozenset[str]
    mixture: int | str

    def toggled(self, *terms: str) -> "Candidate":
        return self._replace(terms=self.terms ^ set(terms))


@dataclasses.dataclass(frozen=True)
class Candidates:
    """`stated` is the user's spec, and `widest` the structure of `widest_spec`."""

    stated: Spec
    terms: dict[str, Term]
    widest: Structure

    @property
    def is_mixture_open(self) -> bool:
        return self.stated.classes is None and self.stated.heterogeneity is None

    @cached_property
    def places(self) -> dict[str, np.ndarray]:
        """The coefficients of each term that can be left out. Terms without any are not among them."""
        positions, offered = self.widest.positions, self.terms.items()
        found = {name: self._places(name) for name, term in offered if term.formula in self.widest.bases}
        if self.stated.pairs is None and "pairs" in positions:
            found[PAIRS] = positions["pairs"]
        if self.stated.never_linked is None:
            found[UNLINKED] = positions["never_linked"]
        return {name: own for name, places in found.items() if len(own := np.setdiff1d(places, [-1]))}

    def _places(self, name: str) -> np.ndarray:
        formula, text = self.terms[name]
        positions, columns = self.widest.positions[formula], self.widest.bases[formula].columns
        if name == SPREAD:
            return positions
        if name in (LAGS, CROSS_LAGS):
            lags = [((f"lag({register})", None),) for register in self.stated.registers]
            own = np.array([[column == lag for lag in lags] for column in columns])
            return positions[:, 0][own if name == LAGS else own.any(axis=1, keepdims=True) & ~own]
        labels = {factor.label for factor in parse_formula(text).factors}
        return positions[[{factor for factor, _ in column} == labels for column in columns]]

    def may_choose(self, candidate: Candidate) -> bool:
        """Only a survey, or an event after silent years, tells a quiet spell from absence. Without either, a
        model with such spells is a mere rival: it could put any share of the absent down to them."""
        is_anchored = self.stated.known_presence or {"death", "emigration"} & self.stated.events.keys()
        return bool(is_anchored) or SPELLS not in candidate.terms

    def neighbours(self, candidate: Candidate) -> list[Candidate]:
        """The candidates with one term more or less, together with what that term needs or is needed by."""
        found, is_mixed = [], not self.is_mixture_open or candidate.mixture != 1
        for name in self.places:
            if name in candidate.terms:
                changed = {
                    name,
                    *(term for term, needed in NEEDS.items() if needed == name),
                } & candidate.terms
            else:
                changed = {name, NEEDS.get(name, name)} & self.places.keys() - candidate.terms
            is_fixed = name == ARRIVALS and self.widest.spec.score_arrivals
            if not is_fixed and (name != SPREAD or is_mixed):
                found.append(candidate.toggled(*changed))
        if isinstance(candidate.mixture, str):
            found.append(
                candidate._replace(mixture="flexible" if candidate.mixture == "normal" else "normal")
            )
        return found

    def label(self, candidate: Candidate, chosen: Candidate) -> str:
        """The chosen candidate in full, and any other by how it differs from that."""
        mixture = candidate.mixture
        mixture = (
            f"{mixture} heterogeneity"
            if isinstance(mixture, str)
            else f"{mixture} class{'es' * (mixture > 1)}"
        )
        added, dropped = (
            [name for name in self.places if name in some and name != ARRIVALS]
            for some in (candidate.terms, chosen.terms)
        )
        whole = ", ".join([mixture] * self.is_mixture_open + added)
        if not added and candidate.mixture == 1:
            return "as written"
        parts = [f"with {name}" for name in added if name not in dropped] + [
            f"no {name}" for name in dropped if name not in added
        ]
        change = ", ".join([mixture] * (candidate.mixture != chosen.mixture) + parts)
        return whole if not change else change if len(parts) < 3 else f"only {whole}"

    def split(self, params: Vector, mixture: int | str, count: int) -> Vector:
        """A start for `count` classes: cut from a continuous level, or by parting the largest class."""
        places, start = self.widest.class_intercepts(), params.copy()
        if isinstance(mixture, str):
            low, high = params[places[[0, -1]]]
            intercepts = (low + high) / 2 + np.linspace(-0.2, 0.2, count)[:, None] * (high - low)
            log_shares = np.zeros(count)
        else:
            log_shares = self.classes_in(params, mixture)[:, 0]
            largest, apart = log_shares.argmax(), np.random.default_rng(count).normal(0, 0.4, places.shape[1])
            log_shares[largest] -= np.log(2)
            log_shares = np.append(log_shares, log_shares[largest])
            intercepts = params[places[[*range(mixture), largest]]]
            intercepts[[largest, -1]] += [apart, -apart]
        members = np.arange(len(places)) % count
        log_shares = (log_shares - np.log(np.bincount(members)))[members]
        start[places] = intercepts[members]
        start[self.widest.positions["classes"][1:]] = log_shares[1:] - log_shares[0]
        return start

    def restriction(self, candidate: Candidate) -> tuple[Vector, Directions]:
        """The candidate's parameters z stand for `offset + directions @ z` in the widest model."""
        size, places = len(self.widest.names), self.places
        offset, free = np.zeros(size), np.ones(size, bool)
        for name in places.keys() - candidate.terms:
            free[places[name]] = False
            offset[places[name]] = _NEVER * (name == UNLINKED)
        columns = []
        if self.is_mixture_open:
            intercepts, shares = self.widest.class_intercepts(), self.widest.positions["classes"][1:]
            free[intercepts] = free[shares] = False
            by_level, by_share, log_shares = _mixture(candidate.mixture)
            offset[shares] = log_shares[1:] - log_shares[0]
            for values, where in (
                *itertools.product(by_level, intercepts.T),
                *((one[1:] - one[0], shares) for one in by_share),
            ):
                columns.append(np.bincount(where, values, size))
        directions = np.linalg.solve(self.widest.to_user, np.vstack([np.eye(size)[free], *columns]).T)
        return np.linalg.solve(self.widest.to_user, offset), np.linalg.qr(directions)[0]

    def spec_of(self, candidate: Candidate, params: Vector) -> Spec:
        """The candidate as a spec of its own. `params` are the widest model's at the candidate's optimum."""
        chosen, widest = set(candidate.terms), self.widest.spec
        keys: dict[str, object] = {"pairs": widest.pairs if PAIRS in chosen else self.stated.pairs or "none"}
        if self.is_mixture_open:
            is_count = isinstance(candidate.mixture, int)
            keys |= (
                {"classes": candidate.mixture}
                if is_count
                else {"classes": 1, "heterogeneity": candidate.mixture}
            )
        if UNLINKED in chosen:
            keys["never_linked"] = True
        # The years of arrival are scored only for the sake of what was chosen.
        if chosen & {LAGS, UNLINKED} or (self.is_mixture_open and candidate.mixture != 1):
            keys["score_arrivals"] = widest.score_arrivals
            if self.is_mixture_open and isinstance(candidate.mixture, int) and candidate.mixture > 1:
                keys["class_starts"] = self.classes_in(params, candidate.mixture).round(2).tolist()
        elif widest.score_arrivals != self.stated.score_arrivals:
            chosen.discard(ARRIVALS)
        # The coefficients of a small class, or of a few returners, can run off for ever without a prior.
        if (LAGS in chosen or "class_starts" in keys) and self.stated.prior_sd is None:
            keys["prior_sd"] = PRIOR_SD
        chosen -= {LAGS} if CROSS_LAGS in chosen else set()
        spec = dataclasses.replace(self.stated, **keys)
        return with_terms(spec, [term for name, term in self.terms.items() if name in chosen]).as_written()

    def classes_in(self, params: Vector, count: int) -> Float[np.ndarray, "class 1+register"]:
        """Each class's log share, and its intercepts less their mean."""
        shares = np.exp(np.append(params, 0)[self.widest.positions["classes"]])
        shares = np.bincount(np.arange(len(shares)) % count, shares) / shares.sum()
        intercepts = params[self.widest.class_intercepts()[:count]]
        return np.column_stack([np.log(shares), intercepts - shares @ intercepts])


def _mixture(mixture: int | str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """How the widest model's class intercepts and log shares may vary, and the offset of the latter."""
    if isinstance(mixture, str):
        shape = shape_terms(LEVELS)[: 2 * (mixture == "flexible")]
        return np.stack([np.ones_like(LEVELS), LEVELS]), shape, -(LEVELS**2) / 2
    members = np.arange(len(LEVELS)) % mixture == np.arange(mixture)[:, None]
    return 1.0 * members, 1.0 * members[1:], -np.log(members.sum(axis=1) @ members)
