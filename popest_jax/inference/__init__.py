"""Inference that knows no model. The three public functions take any pure log-likelihood."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from popest_jax.inference.api import bag_of_little_bootstraps, maximum_likelihood, sample_posterior

__all__ = ["bag_of_little_bootstraps", "maximum_likelihood", "sample_posterior"]


def __getattr__(name: str) -> Any:
    # A family's fit imports only the modules that it uses.
    if name in __all__:
        return getattr(importlib.import_module("popest_jax.inference.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
