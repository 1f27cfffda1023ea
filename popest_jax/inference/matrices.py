"""The one floor on the eigenvalues of a symmetric matrix, in NumPy."""

import numpy as np
from jaxtyping import ArrayLike, Float

Square = Float[np.ndarray, "size size"]


def floored_eigh(
    matrix: Float[ArrayLike, "size size"], floor: float, relative: float = 0.0
) -> tuple[Float[np.ndarray, " size"], Square]:
    """Eigenvalues and vectors, with negative curvature reversed and no value below the floor.

    Args:
        floor: the least eigenvalue.
        relative: the same, as a share of the largest, below which a value is mere rounding.
    """
    finite = np.nan_to_num(np.asarray(matrix, float), posinf=0.0, neginf=0.0)
    values, vectors = np.linalg.eigh((finite + finite.T) / 2)
    return np.maximum(np.abs(values), max(floor, relative * np.abs(values).max(initial=0.0))), vectors


def positive(matrix: Float[ArrayLike, "size size"], floor: float, relative: float = 0.0) -> Square:
    """The matrix, made positive definite by `floored_eigh`."""
    values, vectors = floored_eigh(matrix, floor, relative)
    return (vectors * values) @ vectors.T


def inverse(matrix: Float[ArrayLike, "size size"], floor: float, relative: float = 0.0) -> Square:
    """The inverse of `positive(matrix)`: a covariance with no variance above `1 / floor`."""
    values, vectors = floored_eigh(matrix, floor, relative)
    return (vectors / values) @ vectors.T
