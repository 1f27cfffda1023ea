"""Tell a probability that is estimated at 0 or 1 from one that has only slid there along a ridge.

The last survival and the last detection of a model by time enter only as their product. A search may end
where that detection is 1, and there the ridge cannot be seen: the survival would get an interval. So a
penalty on every logit draws the estimate back inside, and is then let go. What the data hold at 0 or 1
returns there, and what lies on a ridge stays inside.
"""

import numpy as np
from jaxtyping import Float

from popest_jax.inference.matrices import positive
from popest_jax.inference.partitioned import Partitioned
from popest_jax.inference.rounds import Optimum, climb
from popest_jax.inference.wald import uncertainty
from popest_jax.register.models.parameters import Vector
from popest_jax.register.solvers.encoding import encode
from popest_jax.register.solvers.partitions import Prepared

_EDGE_LOGIT = 7.0
_PENALTIES = 10.0 ** -np.arange(2, 9)
_SAME_VALUE = 1e-4

Rows = Float[np.ndarray, "logit parameter"]


def _logit_rows(prepared: Prepared) -> Rows:
    """The matrix that gives each distinct logit of the model from the parameters."""
    structure, size = prepared.structure, len(prepared.structure.names)
    scored, blocks = encode(prepared.people.take(prepared.members[0]), structure.model).scored, []
    for name, basis in structure.bases.items():
        design = np.unique(basis.matrix(scored[name]), axis=0)
        design = design[:: 1 + len(design) // 1000]
        for places in structure.positions[name].reshape(len(basis.columns), -1).T:
            blocks.append(design @ np.eye(size + 1, size)[places])
    rows = np.vstack(blocks)
    return np.vstack([rows[rows.any(axis=1)], np.eye(size)[~rows.any(axis=0)]])


def _ridges(rows: Rows, optimum: Optimum) -> int:
    """The flat directions that move some probability other than those at 0 or 1."""
    inside = rows[np.abs(rows @ optimum.params) < _EDGE_LOGIT]
    moved = inside @ uncertainty(optimum.information).flat
    return int((np.linalg.svd(moved, compute_uv=False) > 0.05).sum()) if moved.size else 0


def off_the_edge(prepared: Prepared, whole: Partitioned, optimum: Optimum) -> Optimum:
    """An optimum that is as good and shows more ridges, if there is one."""
    if not uncertainty(optimum.information).flat.size:
        return optimum
    rows = _logit_rows(prepared)
    if np.abs(rows @ optimum.params).max() < _EDGE_LOGIT:
        return optimum
    gram, information = rows.T @ rows, positive(optimum.information, 1e-12)
    params = np.linalg.solve(information + _PENALTIES[0] * gram, information @ optimum.params)
    for penalty in _PENALTIES:

        def penalised(point: Vector, penalty: float = penalty) -> tuple[float, Vector]:
            value, gradient = whole.value_and_gradient(point)
            return value - penalty * float(point @ gram @ point) / 2, gradient - penalty * gram @ point

        curvature = positive(whole.information(params), 1e-12) + penalty * gram
        params = climb(penalised, params, curvature, 1e-5 * penalty, 200)[0]
    inner = Optimum(params, whole.value_and_gradient(params)[0], whole.information(params), True)
    is_better = inner.value > optimum.value - _SAME_VALUE and _ridges(rows, inner) > _ridges(rows, optimum)
    return inner if is_better or inner.value > optimum.value + _SAME_VALUE else optimum


def estimable(prepared: Prepared, optimum: Optimum) -> int:
    """How many parameters count. A probability at 0 or 1 does, and a direction along a ridge does not."""
    has_flat = uncertainty(optimum.information).flat.size
    return len(optimum.params) - (_ridges(_logit_rows(prepared), optimum) if has_flat else 0)
