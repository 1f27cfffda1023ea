"""One file a model: its equations, and plain JAX below them."""
