"""The likelihoods, and the ways to solve the equations behind them."""
