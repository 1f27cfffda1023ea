"""Fits of one deterministic curve by the DSA likelihood: maximum likelihood, and the published method."""
