"""Capture histories: their layouts, marks and covariates, and the keys of a spec that describe them."""
