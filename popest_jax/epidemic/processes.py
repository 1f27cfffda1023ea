"""Epidemics drawn at random. Each gives the onset and removal times of the cases after the initial ones."""

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Cases(NamedTuple):
    onsets: Float[np.ndarray, " case"]
    removals: Float[np.ndarray, " case"]


def sellke(
    population: int,
    initial: int,
    params: Mapping[str, float],
    changes: Sequence[tuple[float, float]],
    end: float,
    generator: np.random.Generator,
) -> Cases:
    """The exact process: a person is infected once the pressure so far passes their own threshold.

    `nu` gives the thresholds gamma frailty, `sigma` adds a latent stage, and `changes` are (time, factor).
    """
    thresholds = generator.exponential(size=population)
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
    population: int,
    initial: int,
    params: Mapping[str, float],
    changes: Sequence[tuple[float, float]],
    end: float,
    generator: np.random.Generator,
) -> Cases:
    """The exact process on a random graph, whose edges are drawn as the epidemic reaches them.

    A step in transmission multiplies the number of edges that can carry it, and leaves their rate as it is.
    """
    contact_rate = params["beta"] / params["degree"]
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


def _by(end: float, onsets: np.ndarray, removals: np.ndarray) -> Cases:
    order = np.argsort(onsets)[: np.count_nonzero(onsets <= end)]
    return Cases(onsets[order], removals[order])
