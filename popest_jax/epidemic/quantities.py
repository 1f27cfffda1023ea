"""What a fit reports, from positions in the coordinates, and which of it the prior decides."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from popest_jax.epidemic.dynamics import MODELS, change_names
from popest_jax.epidemic.target import Target, log_scales

WEEKDAYS = tuple(f"weekday_{day}" for day in range(1, 8))

# A quantity is flagged when priors account for this share of its posterior variance.
_PRIOR_SHARE = 0.2
# How far another person's prior log odds of complete reporting might lie from the default's.
_LOG_ODDS_SHIFT = 1.5


def quantities(target: Target, positions: Float[np.ndarray, "*point coordinate"]) -> dict[str, np.ndarray]:
    coordinates, dynamics = target.coordinates, target.model.dynamics
    flat = positions.reshape(-1, coordinates.size)
    logs, _ = coordinates.unfold(flat.T)
    if target.data.population is None or "total" in coordinates.names:
        logs[target.scale_name] = log_scales(target, flat)
    found = {name: np.broadcast_to(np.exp(value), len(flat)) for name, value in logs.items()}
    found |= {name: np.full(len(flat), value) for name, value in coordinates.fixed_values.items()}
    if not dynamics.built_in:
        start = {name: np.full(len(flat), float(name == "s")) for name in dynamics.compartments}
        found["R0"] = np.broadcast_to(dynamics.reproduction(start | {"i": found["rho"]}, found), len(flat))
    if "N" in found:
        found["N"] = np.maximum(found["N"], np.round(np.sum(target.data.counts)))
    order = ["R0", *dynamics.names, *change_names(coordinates.changes), "N", "reporting", "cv"]
    values = {name: found[name] for name in order if name in found}
    if target.degree is not None:
        values["contact_rate"] = found["beta"] / target.degree
        values["removal_rate"] = found["gamma"] - values["contact_rate"]
    if dynamics is not MODELS["network"] and dynamics.built_in and "gamma" in coordinates.names:
        values["infectious_period"] = 1 / found["gamma"]
    if dynamics is MODELS["seir"] and "sigma" in coordinates.names:
        values["latent_period"] = 1 / found["sigma"]
    if coordinates.weekday:
        values |= dict(zip(WEEKDAYS, coordinates.weekday_factors(flat).T, strict=True))
    return {name: value.reshape(positions.shape[:-1]) for name, value in values.items()}


def decided_by_prior(target: Target, values: Mapping[str, np.ndarray]) -> list[str]:
    """The quantities that would move by much of their own uncertainty if the priors moved by theirs.

    Shifting a normal prior by one of its standard deviations moves a posterior mean by the covariance with
    that parameter over the prior's standard deviation. The squares add up to their share of its variance.
    """
    coordinates = target.coordinates
    # Frailty is judged as it is: its logarithm has a long tail even when the data hold it near zero.
    linear = set(coordinates.floors)
    scaled = {
        name: draws.ravel() if name in linear else np.log(np.maximum(draws.ravel(), 1e-300))
        for name, draws in values.items()
        if np.ptp(draws) > 0 and name not in ("cv", *WEEKDAYS)
    }
    sources = {
        target.scale_name if name == "total" else name: prior for name, prior in coordinates.priors.items()
    }
    if not target.model.dynamics.built_in and "R0" in sources:
        scaled["beta / gamma"] = np.log(values["beta"] / values["gamma"]).ravel()
        sources["beta / gamma"] = sources.pop("R0")
    if target.complete and np.ptp(complete := target.is_complete(values["reporting"]).ravel() * 1.0):
        scaled["complete"] = complete
    names, covariance = list(scaled), np.atleast_2d(np.cov(list(scaled.values())))
    widths = {name: prior.deviation if name in linear else prior.spread for name, prior in sources.items()}
    widths["complete"] = 1 / _LOG_ODDS_SHIFT
    shares = sum(
        (covariance[names.index(name)] / width) ** 2 for name, width in widths.items() if name in scaled
    ) / np.diagonal(covariance)
    return [
        name for name, share in zip(names, shares, strict=True) if share > _PRIOR_SHARE and name in values
    ]
