"""Epidemics drawn at random. Each gives the onset and removal times of the cases after the initial ones."""

import bisect
import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from popest_jax.epidemic.models.base import Dynamics


class Cases(NamedTuple):
    """The times of each case's onset and removal."""

    onsets: Float[np.ndarray, " case"]
    removals: Float[np.ndarray, " case"]


def sellke(
    dynamics: Dynamics,
    population: int,
    params: Mapping[str, float],
    changes: Sequence[tuple[float, float]],
    end: float,
    generator: np.random.Generator,
) -> Cases:
    """The exact process: a person is infected once the pressure so far passes their own threshold.

    `nu` gives the thresholds gamma frailty, `sigma` adds a latent stage, and `changes` are (time, factor).
    """
    initial, thresholds = round(params["rho"] * population), generator.exponential(size=population)
    if nu := params.get("nu"):
        with np.errstate(divide="ignore", over="ignore"):
            thresholds /= generator.gamma(nu**-2, nu**2, population)
    thresholds = [*np.sort(thresholds).tolist(), math.inf]
    periods = generator.exponential(1 / params["gamma"], population + initial)
    delays = (
        generator.exponential(1 / params["sigma"], population) if "sigma" in params else np.zeros(population)
    )
    # Events are (time, change in the number infectious, factor on transmission).
    events = [(time, -1, 1.0) for time in periods[population:].tolist()]
    events += [(time, 0, factor) for time, factor in changes] + [(end, 0, 0.0)]
    heapq.heapify(events)
    lasting, latent, onsets = periods.tolist(), delays.tolist(), []
    now, pressure, infectious, rate = 0.0, 0.0, initial, params["beta"] / population
    while rate:
        person, force = len(onsets), rate * infectious
        infection = now + (thresholds[person] - pressure) / force if force else math.inf
        if infection < events[0][0]:
            now, pressure = infection, thresholds[person]
            onsets.append(now + latent[person])
            heapq.heappush(events, (onsets[-1] + lasting[person], -1, 1.0))
            if latent[person]:
                heapq.heappush(events, (onsets[-1], 1, 1.0))
            else:
                infectious += 1
        else:
            time, more, factor = heapq.heappop(events)
            pressure += force * (time - now)
            now, infectious, rate = time, infectious + more, rate * factor
    return _by(end, np.array(onsets), np.array(onsets) + periods[: len(onsets)])


def on_poisson_graph(
    dynamics: Dynamics,
    population: int,
    params: Mapping[str, float],
    changes: Sequence[tuple[float, float]],
    end: float,
    generator: np.random.Generator,
) -> Cases:
    """The exact process on a random graph, whose edges are drawn as the epidemic reaches them.

    A step in transmission multiplies the number of edges that can carry it, and leaves their rate as it is.
    """
    initial, contact_rate = round(params["rho"] * population), params["beta"] / params["degree"]
    periods = generator.exponential(1 / (params["gamma"] - contact_rate), population + initial)
    times, factors = [time for time, _ in changes], np.cumprod([1.0, *(factor for _, factor in changes)])
    onsets = np.full(population + initial, np.inf)
    waiting = [(0.0, person) for person in range(population, population + initial)]
    while waiting:
        now, person = heapq.heappop(waiting)
        if onsets[person] < np.inf:
            continue
        onsets[person] = now
        contacts = generator.integers(population, size=generator.poisson(params["degree"] * factors.max()))
        reached = now + generator.exponential(1 / contact_rate, len(contacts))
        infects = reached < min(now + periods[person], end)
        if changes:
            infects &= (
                factors.max() * generator.random(len(contacts)) < factors[np.searchsorted(times, reached)]
            )
        for event in zip(reached[infects].tolist(), contacts[infects].tolist(), strict=True):
            heapq.heappush(waiting, event)
    return _by(end, onsets[:population], (onsets + periods)[:population])


def gillespie(
    dynamics: Dynamics,
    population: int,
    params: Mapping[str, float],
    changes: Sequence[tuple[float, float]],
    end: float,
    generator: np.random.Generator,
) -> Cases:
    """The exact process of any flows, one move at a time. A case is removed when it first leaves `i`.

    Flows that depend on time, and variables that count no people, are brought up to date at each move, and at
    least a thousand times in all.
    """
    moves, y = list(dynamics.moves), dynamics.start(params)
    others = [key for key in dynamics.effects if key not in dynamics.moves]
    # The people in each compartment, as their places among the cases, or -1 if they have not been counted.
    held = {name: [-1] * round(y[name] * population) for name in dynamics.compartments}
    onsets, removals, now = [], [], 0.0
    while now < end:
        beta = params["beta"] * math.prod(factor for time, factor in changes if time <= now)
        flows = dynamics.flows(y, {**params, "beta": beta, "time": now})
        rates = list(itertools.accumulate(max(float(flows[key]), 0.0) * population for key in moves))
        wait = generator.exponential() / rates[-1] if rates[-1] else math.inf
        stop = min(end, now + end / 1000, *(time for time, _ in changes if time > now))
        y |= {key: y[key] + float(flows[key]) * min(wait, stop - now) for key in others if key in y}
        if (now := min(now + wait, stop)) == stop:
            continue
        key = moves[bisect.bisect(rates, generator.random() * rates[-1])]
        (source, target), person = dynamics.moves[key], -1
        if people := held.get(source):
            place = int(generator.random() * len(people))
            person, people[place] = people[place], people[-1]
            people.pop()
        if key == dynamics.counted:
            person = len(onsets)
            onsets.append(now)
            removals.append(math.inf)
        elif source == "i" and person >= 0:
            removals[person] = min(removals[person], now)
        held.get(target, []).append(person)
        y |= {name: len(held[name]) / population for name in (source, target) if name in held}
    return Cases(np.array(onsets), np.array(removals))


PROCESSES = {"sellke": sellke, "graph": on_poisson_graph, "gillespie": gillespie}


def _by(end: float, onsets: np.ndarray, removals: np.ndarray) -> Cases:
    order = np.argsort(onsets)[: np.count_nonzero(onsets <= end)]
    return Cases(onsets[order], removals[order])
