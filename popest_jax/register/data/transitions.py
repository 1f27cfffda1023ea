"""The register model's states, and the transitions that each kind of recorded year allows."""

import numpy as np
from jaxtyping import Float

from popest_jax.register.solvers.stretches import CERTAIN, IMPOSSIBLE

STATES = ("present", "abroad", "dead")
PRESENT, ABROAD, DEAD = range(3)

# Kinds of step. After the first four the person is listed.
ARRIVED, STOCK, LISTED, RETURNED, EMIGRATED, DIED, STRUCK_OFF, UNLISTED, LOST, GONE, DEAD_ON_ARRIVAL = range(
    11
)

# The letter of each probability, and its value when the spec leaves it out. A capital is the complement.
PROBABILITIES = {
    "survival": ("s", 1),
    "emigration": ("e", 0),
    "reimmigration": ("r", 0),
    "deregistration": ("d", 0),
    "struck_off": ("k", 0),
    "struck_off_at_once": ("j", 0),
    "initially_absent": ("a", 0),
}
# A person's first step starts from PRESENT by convention.
_PRODUCTS = {
    ARRIVED: {(PRESENT, PRESENT): ""},
    STOCK: {(PRESENT, PRESENT): "A", (PRESENT, ABROAD): "a"},
    LISTED: {
        (PRESENT, PRESENT): "sE",
        (PRESENT, ABROAD): "seDJ",
        (ABROAD, PRESENT): "sr",
        (ABROAD, ABROAD): "sRK",
        (ABROAD, DEAD): "SK",
        (DEAD, DEAD): "K",
    },
    RETURNED: {(ABROAD, PRESENT): "sr"},
    EMIGRATED: {(PRESENT, ABROAD): "sed"},
    DIED: {(PRESENT, DEAD): "S"},
    STRUCK_OFF: {(PRESENT, ABROAD): "seDj", (ABROAD, ABROAD): "sRk", (ABROAD, DEAD): "Sk", (DEAD, DEAD): "k"},
    UNLISTED: {(ABROAD, ABROAD): "sR", (ABROAD, DEAD): "S", (DEAD, DEAD): ""},
    # Unlisted in data that record no returns, where staying unlisted is no evidence of staying away.
    LOST: {(ABROAD, ABROAD): "s", (ABROAD, DEAD): "S", (DEAD, DEAD): ""},
    GONE: {(PRESENT, ABROAD): ""},
    DEAD_ON_ARRIVAL: {(PRESENT, DEAD): ""},
}
_DISTINCT = sorted({product for matrix in _PRODUCTS.values() for product in matrix.values()} - {""})
MOVES_PER_PROFILE = len(_DISTINCT)


def product_terms(
    names: tuple[str, ...],
) -> tuple[Float[np.ndarray, "factor product"], Float[np.ndarray, " product"]]:
    """The products that hold each of these probabilities, then each complement; and those that are zero."""
    letters = [PROBABILITIES[name][0] for name in names]
    zeros = {
        letter.upper() if value else letter
        for name, (letter, value) in PROBABILITIES.items()
        if name not in names
    }
    factors = [
        [letter in product for product in _DISTINCT] for letter in [*letters, *map(str.upper, letters)]
    ]
    return np.array(factors, float), np.array([bool(zeros & set(product)) for product in _DISTINCT], float)


def _offset(product: str | None) -> int:
    if product is None:
        return -1 - IMPOSSIBLE
    return _DISTINCT.index(product) if product else -1 - CERTAIN


MOVES = np.array(
    [
        [[_offset(_PRODUCTS[kind].get((old, new))) for new in range(3)] for old in range(3)]
        for kind in range(len(_PRODUCTS))
    ]
)
