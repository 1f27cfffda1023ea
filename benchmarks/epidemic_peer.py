"""The model that EpiNow2 fits by default, in plain NumPyro: `python -m benchmarks.epidemic_peer CASES.csv`

Log R changes from day to day by an approximate Gaussian process, infections follow the renewal equation, and
reports are delayed, have weekday factors and are negative binomial. NUTS takes EpiNow2's defaults: 4 chains
of 250 warm-up and 500 kept draws, an acceptance of 0.9 and a tree depth of 12. It prints R on the last day.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS, init_to_median
from scipy import stats

HORIZON, SEEDING = 7, 14


def _daily(mean: float, spread: float, longest: int) -> np.ndarray:
    masses = np.diff(
        stats.gamma((mean / spread) ** 2, scale=spread**2 / mean).cdf(np.arange(longest + 2) - 0.5)
    )
    return masses / masses.sum()


def model(counts: np.ndarray) -> None:
    days, generation, delay = len(counts) + HORIZON, _daily(3.6, 3.1, SEEDING)[1:], _daily(7.5, 3.2, 20)
    frequencies = np.arange(1, int(np.ceil(0.2 * days)) + 1) * np.pi / 3
    basis = np.sin(frequencies * (np.linspace(-1, 1, days - 1)[:, None] + 1.5)) / np.sqrt(1.5)
    length = 2 * numpyro.sample("length", dist.LogNormal(2.99, 0.32)) / days
    density = 4 * (3**0.5 / length) ** 3 / (3 / length**2 + frequencies**2) ** 2  # Matern 3/2.
    weights = numpyro.sample("alpha", dist.HalfNormal(0.01)) * numpyro.sample(
        "eta", dist.Normal().expand([len(frequencies)])
    )
    first = numpyro.sample("R0", dist.LogNormal(-0.35, 0.83))
    rates = numpyro.deterministic(
        "R", first * jnp.exp(jnp.append(0.0, jnp.cumsum(basis @ (jnp.sqrt(density) * weights))))
    )
    growth = (first ** (3.1 / 3.6) ** 2 - 1) * 3.6 / 3.1**2
    seeds = jnp.exp(
        numpyro.sample("seed", dist.Normal(np.log(counts[:7].mean()), 2)) + growth * np.arange(1 - SEEDING, 1)
    )

    def day(recent: jax.Array, rate: jax.Array) -> tuple[jax.Array, jax.Array]:
        new = rate * recent @ generation[::-1] / generation.sum()
        return jnp.append(recent[1:], new), new

    infections = jnp.append(seeds, jax.lax.scan(day, seeds, rates)[1])
    week = 7 * numpyro.sample("week", dist.Dirichlet(jnp.ones(7)))
    means = (
        jnp.convolve(infections, delay)[SEEDING : SEEDING + len(counts)] * week[np.arange(len(counts)) % 7]
    )
    numpyro.sample(
        "cases", dist.NegativeBinomial2(means, numpyro.sample("cv", dist.HalfNormal(0.25)) ** -2), obs=counts
    )


if __name__ == "__main__":
    numpyro.set_host_device_count(4)
    numpyro.enable_x64()
    cases = pd.read_csv(sys.argv[1])["confirm"].to_numpy()
    kernel = NUTS(model, target_accept_prob=0.9, max_tree_depth=12, init_strategy=init_to_median)
    sampler = MCMC(kernel, num_warmup=250, num_samples=500, num_chains=4, progress_bar=False)
    sampler.run(jax.random.key(0), cases)
    print(*np.quantile(sampler.get_samples()["R"][:, len(cases) - 1], [0.5, 0.025, 0.975]))
