"""Give a working likelihood the curvature of its sandwich variance, and leave the prior as it is.

The parameters are drawn in towards a centre before the likelihood is taken, as in Chandler and Bate (2007)
and Ribatet, Cooley and Davison (2012). Here the centre is the posterior mode, which exists when the maximum
of the likelihood does not, and a linear term keeps that maximum in its place.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

Vector = Float[np.ndarray, " parameter"]
Matrix = Float[np.ndarray, "parameter parameter"]

_HAND_OVER = 20.0


class Adjustment(NamedTuple):
    """The adjusted log-likelihood at `x` is the plain one at `moved` plus `tilt`: `moved, tilt = self(x)`."""

    centre: Vector
    contraction: Matrix
    slope: Vector

    def __call__(self, point: Any) -> tuple[Any, Any]:
        offset = point - self.centre
        return self.centre + (self.contraction * offset).sum(1), (self.slope * offset).sum()

    def carried(self, centre: Vector, jacobian: Matrix) -> "Adjustment":
        """The same adjustment in other coordinates, given their value and their Jacobian at the centre."""
        inverse = np.linalg.inv(jacobian)
        return Adjustment(centre, jacobian @ self.contraction @ inverse, inverse.T @ self.slope)


class Blend(NamedTuple):
    """An adjustment for each of two peaks. One alone would push the other peak away, and misjudge its height.

    The second takes over as the logit `gate @ (x - middle)` rises, and brings `lift` to the log-likelihood.
    """

    first: Adjustment
    second: Adjustment
    gate: Vector
    lift: Any

    def __call__(self, point: Any) -> tuple[Any, Any]:
        logit = (self.gate * (point - (self.first.centre + self.second.centre) / 2)).sum()
        share = (1 + point.__array_namespace__().tanh(logit / 2)) / 2
        (moved, tilt), (other_moved, other_tilt) = self.first(point), self.second(point)
        return moved + share * (other_moved - moved), tilt + share * (other_tilt + self.lift - tilt)


def alone(only: Adjustment) -> Blend:
    return Blend(only, only, np.zeros(len(only.centre)), np.float64(0))


def blended(first: Adjustment, second: Adjustment, covariance: Matrix, lift: float) -> Blend:
    """The hand-over runs along the direction that best tells two peaks of this covariance apart."""
    gap = second.centre - first.centre
    direction = np.linalg.solve(covariance, gap)
    return Blend(first, second, _HAND_OVER * direction / (direction @ gap), np.float64(lift))


def unadjusted(size: int) -> Blend:
    return alone(Adjustment(np.zeros(size), np.eye(size), np.zeros(size)))


def adjustment(
    centre: Vector, score: Vector, information: Matrix, score_variance: Matrix, prior_precision: Matrix
) -> Adjustment:
    """Widen the likelihood along each direction where its score varies more than its curvature claims.

    No direction is narrowed. `prior_precision` keeps those that the data do not inform as they are.
    """
    claimed, actual = information + prior_precision, score_variance + prior_precision
    scale = np.sqrt(np.diagonal(claimed))
    values, vectors = np.linalg.eigh((claimed + claimed.T) / 2 / np.outer(scale, scale))
    whitening = vectors / np.sqrt(np.maximum(values, 1e-14)) / scale[:, None]
    inflation, rotation = np.linalg.eigh(whitening.T @ actual @ whitening)
    directions = whitening @ rotation
    contraction = directions * np.maximum(inflation, 1.0) ** -0.5 @ np.linalg.inv(directions)
    return Adjustment(centre, contraction, (contraction @ contraction - contraction).T @ score)
