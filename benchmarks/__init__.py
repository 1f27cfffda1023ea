"""Benchmarks and simulation studies. Run them as modules from the repository's root."""
