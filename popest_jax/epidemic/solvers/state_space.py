"""The DSA equations with their two sources of noise: drifting transmission, and the epidemic's own chance.

With time in units of `timescale`, a typical generation, transmission is `beta exp(z)`, and z follows a random
walk with a trend w, which is drawn towards R = 1, and the harder the higher R is:

    dz = w dt + ROUGHNESS drift dV,    INERTIA dw = -(w + pull log R (1 + max(log R, 0))) dt + drift dW

`updating` adds rare abrupt steps to z. Each flow of people is a Poisson process, which by the linear noise
approximation adds its rate over the population to the variance.

Arrays have one column for each draw of the parameters, on the last axis, where a CPU can vectorise it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from popest_jax.epidemic.models.base import Dynamics, Named, change_names
from popest_jax.epidemic.models.stages import Staged, first_growth, generation_moments

# The same records are filled on the host and traced on the device.
Either = Array | np.ndarray
Draws = Float[Either, " draw"]
Mean = Float[Either, "row draw"]
Matrix = Float[Either, "row column draw"]
Streams = Float[Either, "*interval stream"]
Intervals = Float[Either, "*interval"]

INERTIA = 3.5
ROUGHNESS = 0.2
_MOST_PULL = 1.5
_LEAST_SUSCEPTIBLE = 0.3  # Behaviour makes up for no greater shortage of susceptibles than this.
_INTRODUCTIONS = 0.01  # Unseen, in a generation. Without any, no case could follow a long silence.
_SHARE_DRIFT = 0.1  # In a generation, of the log ratio of a further stream to the cases.
_LONGEST_STEP = 0.9  # In units of the fastest rate.
_UNSTABLE_STEP = 2.6
_MOST_STEPS = 400


@dataclasses.dataclass(frozen=True)
class System:
    """The shape of the state, which is all that decides the compiled program.

    Attributes:
        delays: for each stream of counts, the number of stages between infection and its date. The first
            stream is the cases. With no stages, they are the model's own counted flow.
        prevalence: whether the cases are those who are ill, rather than new ones.
        censored: whether some counts are known only by a range.
        exhaustive: whether every case in a known population is reported. Noise then moves cases in time, and
            invents none.
    """

    dynamics: Dynamics
    drifting: bool = False
    delays: tuple[int, ...] = (0,)
    prevalence: bool = False
    censored: bool = False
    exhaustive: bool = False

    @cached_property
    def rows(self) -> tuple[str, ...]:
        waits = (name for stream in range(len(self.delays)) for name in self.chain(stream))
        shares = (f"share {stream}" for stream in range(1, len(self.delays)))
        return (*self.dynamics.compartments, *waits, *(("z", "w") if self.drifting else ()), *shares)

    def chain(self, stream: int) -> tuple[str, ...]:
        """The stages of a stream's delay, and last its count in the present interval."""
        return (*(f"delay {stream}.{stage}" for stage in range(self.delays[stream])), f"count {stream}")

    def mask(self, *names: str) -> Float[np.ndarray, "row 1"]:
        return np.isin(self.rows, names)[:, None] * 1.0

    @cached_property
    def people(self) -> Float[np.ndarray, "row 1"]:
        """The rows that count people, and so stay positive."""
        waits = (name for stream in range(len(self.delays)) for name in self.chain(stream))
        return self.mask(*(end for move in self.dynamics.moves.values() for end in move), *waits)

    @cached_property
    def infected(self) -> Float[np.ndarray, "row 1"]:
        """The rows that grow in proportion to the outbreak's level."""
        waits = (name for stream in range(len(self.delays)) for name in self.chain(stream))
        return self.mask(*self.dynamics.infected, *waits)

    @cached_property
    def logs(self) -> Float[np.ndarray, "row 1"]:
        """The rows that are logarithms."""
        return self.mask("z", "w", *(f"share {stream}" for stream in range(len(self.delays))))

    def watched(self, stream: int) -> tuple[str, ...]:
        """The rows whose sum a stream reports."""
        if self.prevalence and not stream:
            return ("i", *(self.dynamics.added if isinstance(self.dynamics, Staged) else ()))
        return (f"count {stream}",)


class Track(NamedTuple):
    """The intervals to follow an outbreak over, padded to a fixed length.

    Attributes:
        counts: with `highs`, the least and the most that each count can be.
        observed: 1 where a count is known, or is to be drawn.
        factors: the expected reports for each reportable case, such as a weekday's factor.
        noise: multiplies the square of `cv`.
        extra_noise: is added to it.
        log_odds: of a case having been reported yet. `lateness` moves it by `log_odds_error`.
        imports: the cases infected elsewhere, per unit of time.
    """

    starts: Intervals
    lengths: Intervals
    counts: Streams
    highs: Streams
    observed: Streams
    factors: Streams
    noise: Streams
    extra_noise: Streams
    log_odds: Intervals
    log_odds_error: Intervals
    imports: Intervals


class Belief(NamedTuple):
    """Where an outbreak stands.

    Attributes:
        noisiness: with `volatility`, the logarithms of factors on the squares of `cv` and `drift`.
        outlying: the chance that the last count was an outlier, negative if it was low.
    """

    mean: Mean
    covariance: Matrix
    noisiness: Float[Either, "stream draw"]
    volatility: Draws
    outlying: Draws


class _Flow(NamedTuple):
    """`effect` is what one unit does to each row, and `variance` is per unit of time."""

    effect: Mapping[str, Draws | float]
    rate: Draws | float
    variance: Draws | float


def transmitting(system: System, y: Named, p: Named, time: Either, changes: Either, span: Either) -> Named:
    """The parameters at a time. A step in transmission within the `span` around it counts in proportion."""
    beta = p["beta"] * jnp.exp(y["z"]) if system.drifting else p["beta"]
    for index, name in enumerate(change_names(len(changes))):
        beta = beta * (1 + (p[name] - 1) * jnp.clip((time - changes[index]) / span + 0.5, 0, 1))
    return {**p, "beta": beta, "time": time}


def _drift(system: System, p: Named) -> Draws:
    """Less for a short generation, or a steady growth rate would pass for evidence against one."""
    return p["drift"] * jnp.minimum(generation_moments(system.dynamics, p)[0] / p["timescale"], 1)


def _flows(system: System, y: Named, p: Named, imports: Either, volatility: Draws) -> list[_Flow]:
    model, chance = system.dynamics, p["randomness"] / p["size"]
    generation = p["timescale"]
    effects = {
        key: {name: float(unit) for name, unit in zip(model.compartments, effect, strict=False) if unit}
        for key, effect in model.effects.items()
    }
    arrival = {name: unit for name, unit in effects[model.infection].items() if name != "s"}
    strays = _INTRODUCTIONS * p["introductions"] / (generation * p["size"])
    flows = [_Flow(arrival, strays + imports / (p["size"] * p["reporting"]), strays * chance)]
    for stream, length in enumerate(system.delays):
        chain, entering = system.chain(stream), p.get(f"entering {stream}", 1.0)
        if length > 1:
            effects[model.infection] |= {chain[0]: entering, chain[-2]: 1 - entering}
        else:
            effects[model.infection if length else model.counted][chain[0]] = 1.0
        for stage in range(length):
            rate = y[chain[stage]] * p[f"{'last rate' if stage == length - 1 else 'rate'} {stream}"]
            flows.append(_Flow({chain[stage]: -1.0, chain[stage + 1]: 1.0}, rate, jnp.abs(rate) * chance))
        if stream:
            flows.append(_Flow({f"share {stream}": 1.0}, 0.0, _SHARE_DRIFT**2 / generation))
    noise = model.noise(p)
    for key, rate in model.flows(y, p).items():
        flows.append(_Flow(effects[key], rate, (key in model.moves) * noise.get(key, 1) * abs(rate) * chance))
    if system.drifting:
        pull, variance = jnp.minimum(p["pull"], _MOST_PULL), volatility * _drift(system, p) ** 2 / generation
        reproduction = model.reproduction({**y, "s": jnp.maximum(y["s"], _LEAST_SUSCEPTIBLE)}, p)
        log_r = jnp.log(jnp.maximum(reproduction, 1e-3))
        turning = -(y["w"] + pull * log_r * (1 + jnp.maximum(log_r, 0))) / (INERTIA * generation)
        flows.append(_Flow({"z": 1.0}, y["w"] / generation, variance * ROUGHNESS**2))
        flows.append(_Flow({"w": 1.0}, turning, variance / INERTIA**2))
    return flows


def _net(system: System, flows: list[_Flow], like: Draws) -> list[Draws]:
    zero = jnp.zeros_like(like)
    return [zero + sum(f.effect[row] * f.rate for f in flows if row in f.effect) for row in system.rows]


def _noise(system: System, flows: list[_Flow], like: Mean) -> list[Mean]:
    def spread(flow: _Flow) -> Mean | float:
        return flow.variance * sum(system.mask(row) * unit for row, unit in flow.effect.items())

    random = [flow for flow in flows if not isinstance(flow.variance, float)]
    zero = jnp.zeros_like(like)
    return [zero + sum(f.effect[row] * spread(f) for f in random if row in f.effect) for row in system.rows]


def first_belief(system: System, p: Named) -> Belief:
    """The state at time zero. Delays hold what the growth so far would have put in them."""
    y, growth = system.dynamics.start(p), first_growth(system.dynamics, p)
    infections = system.dynamics.flows(y, {**p, "time": 0.0})[system.dynamics.infection]
    variances = {"w": _drift(system, p) ** 2 / (2 * INERTIA)} if system.drifting else {}
    for stream, length in enumerate(system.delays):
        entering = p.get(f"entering {stream}", 1.0)
        inflow = infections * entering
        for stage, name in enumerate(system.chain(stream)[:-1]):
            last = stage == length - 1
            rate = p[f"{'last rate' if last else 'rate'} {stream}"]
            y[name] = (inflow + last * (1 - entering) * infections) / (rate + growth)
            inflow = rate * y[name]
        variances |= {f"share {stream}": 1.0} if stream else {}
    zero = jnp.zeros_like(p["rho"])
    diagonal = jnp.stack([variances.get(row, 0.0) + zero for row in system.rows])
    mean = jnp.stack([y.get(row, 0.0) + zero for row in system.rows])
    return Belief(mean, np.eye(len(mean))[:, :, None] * diagonal, 0 * mean[: len(system.delays)], zero, zero)


def pace(system: System, p: Named) -> tuple[Float[Array, ""], Draws]:
    """Steps per unit of time that suit nearly all the draws, and the least that each draw can do with."""
    model, now = system.dynamics, {**p, "time": 0.0}
    small = dict.fromkeys(model.compartments, 1e-6)
    rates = [
        0.6 * p["beta"],
        *(value for name, value in p.items() if name.startswith(("rate ", "last rate "))),
    ]
    flows = model.flows(small, now)
    for name in model.compartments:
        rates.append(
            sum(flows[key] / 1e-6 for key, move in model.moves.items() if move[0] == name) + 0 * rates[0]
        )
    if system.drifting:
        # The trend fades, and the pull makes R swing about 1.
        swing = jnp.sqrt(INERTIA * jnp.minimum(p["pull"], _MOST_PULL))
        rates.append((0.6 + 2 * swing) / (INERTIA * p["timescale"]))
    fastest = jnp.max(jnp.stack(jnp.broadcast_arrays(*rates)), 0)
    logs = jnp.log(fastest)
    return jnp.exp(jnp.mean(logs) + jnp.std(logs)) / _LONGEST_STEP, fastest / _UNSTABLE_STEP


def step_count(length: Either, steps_per_time: Either) -> Array:
    """The Runge-Kutta steps for an interval."""
    return jnp.minimum(jnp.ceil(length * steps_per_time), _MOST_STEPS).astype(int)


def advance(
    system: System,
    mean: Mean,
    p: Named,
    time: Either,
    step: Either,
    changes: Either,
    imports: Either,
    volatility: Draws,
) -> tuple[Mean, Callable[[list[Mean]], list[Mean]], list[Mean]]:
    """One Runge-Kutta step of the mean.

    Also gives what the step does to a matrix of deviations, and half the covariance that it adds. Matrices
    are lists of rows here: joining them after every product would take twice the time.
    """

    def flows_at(state: list[Draws]) -> list[_Flow]:
        y = dict(zip(system.rows, state, strict=True))
        return _flows(
            system, y, transmitting(system, y, p, time + step / 2, changes, step), imports, volatility
        )

    def field(state: list[Draws]) -> tuple[list[Draws], list[Mean]]:
        flows = flows_at(state)
        return _net(system, flows, state[0]), _noise(system, flows, mean)

    @jax.jit  # Traced once for its three uses.
    def slope(state: Mean) -> Mean:
        return jnp.stack(_net(system, flows_at(list(state)), state[0]))

    first = slope(mean)
    second = slope(mean + step / 2 * first)
    rates, linear, noise = jax.linearize(field, list(mean + step / 2 * second), has_aux=True)
    third = jnp.stack(rates)
    fourth = slope(mean + step * third)

    linear = jax.jit(jax.vmap(linear))

    def transition(rows: list[Mean]) -> list[Mean]:
        moved = rows
        for share in (step / 2, step):
            moved = [row + share * change for row, change in zip(rows, linear(moved), strict=True)]
        return moved

    reached = mean + step / 6 * (first + 2 * second + 2 * third + fourth)
    return jnp.where(system.people, jnp.abs(reached), reached), transition, [step / 2 * row for row in noise]
