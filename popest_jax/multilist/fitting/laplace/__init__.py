"""The default, and any fit with covariates, pooling or unknown values: posterior modes, weighed."""
