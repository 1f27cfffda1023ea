"""Ways to a model's numbers.

A kernel evaluates one model at one point: `plain` any model, and `chain` and `loglinear` the
built-in ones, faster. `kernels` picks among them. Two objectives are built on any kernel:
`maximum_likelihood`, the Poisson likelihood that searches use, and `posterior_mode`, that of the people
seen, with priors and covariates. `optimiser` maximises either for many tables at once.
"""
