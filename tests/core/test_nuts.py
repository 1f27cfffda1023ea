import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal, stats
from scipy.special import logsumexp

from popest_jax import ConvergenceError, Result
from popest_jax.epidemic.fitting import evidence
from popest_jax.inference import chain, diagnostics, nuts
from popest_jax.inference.kernels import tiny
from popest_jax.inference.laplace import laplace
from popest_jax.inference.mixture import resembling

pytestmark = pytest.mark.usefixtures("float64")


@tiny
def two_peaks(position, data):
    """A log-gamma coordinate beside a mixture of two normals with unequal weights and widths."""
    shape, gap = data
    x, y = position
    mixture = jnp.logaddexp(jnp.log(0.3) - x**2 / 2, jnp.log(0.7 / 0.2) - ((x - gap) / 0.2) ** 2 / 2)
    return mixture + shape * y - jnp.exp(y)


def correlated(position, precision):
    return -position @ precision @ position / 2


def coordinates(positions):
    return {f"x{index}": positions[..., index] for index in range(positions.shape[-1])}


COVARIANCE = np.array([[1e4, 0.99], [0.99, 1e-4]])


def sample_correlated(**options):
    return nuts.sample(correlated, np.linalg.inv(COVARIANCE), np.array([30.0, 0.0]), coordinates, **options)


def test_recovers_a_badly_scaled_normal():
    posterior = sample_correlated()
    assert posterior.converged and posterior.divergences == 0
    assert np.cov(posterior.positions.reshape(-1, 2).T) == pytest.approx(COVARIANCE, rel=0.1)
    found = posterior.estimates(0.95)["x0"]
    assert (found.lower, found.upper) == pytest.approx((-196, 196), rel=0.08)


def test_chains_under_vmap_give_the_same_draws_and_lower_for_cuda():
    data = (np.float64(2), np.float64(30))
    peaks = [laplace(two_peaks, data, np.array([start, 0.0])) for start in (29.9, 1.0)]
    tuning, starts = chain.Tuning(np.zeros(2), np.eye(2), 0.2, 0.8, resembling(peaks)), np.eye(3, 2)

    def run(chains):
        generators = np.random.default_rng(0).spawn(3)[chains]
        return chain.run_chains(two_peaks, data, tuning, starts[chains], generators, draws=10, adapt=True)

    together, apart = run(slice(3)), [run(slice(k, k + 1)) for k in range(3)]
    assert together.jump_rate.min() > 0
    for found, *expected in zip(together, *apart, strict=True):
        np.testing.assert_allclose(found, np.concatenate(expected), rtol=1e-7)
    program = chain.traced(two_peaks, data, tuning, chains=3).lower(lowering_platforms=("cuda",)).as_text()
    assert "while" in program and "callback" not in program


def test_the_seed_decides_the_draws_and_nothing_compiles_again(compilations):
    first = sample_correlated(seed=1)
    with compilations() as compiled:
        serial, other = (
            sample_correlated(seed=1, parallel=False),
            sample_correlated(seed=2, draws=3000, chains=2),
        )
    assert compiled == []
    assert (first.positions == serial.positions).all()
    assert other.positions.shape == (2, 3000, 2) and other.positions[0, 0, 0] != first.positions[0, 0, 0]


def test_too_few_draws_are_never_passed_as_converged():
    posterior = sample_correlated(draws=20)
    result = Result(family="test", headline="", model={}, estimates=posterior.estimates(0.95), level=0.95)
    with pytest.raises(ConvergenceError, match="effective sample size") as caught:
        posterior.checked(result)
    assert caught.value.result.converged is False


def test_jumps_give_separate_peaks_their_weights_and_the_bridge_their_total():
    data = (np.float64(2), np.float64(30))
    peaks = [laplace(two_peaks, data, np.array([start, 0.0])) for start in (29.9, 1.0)]
    posterior = nuts.sample(
        two_peaks,
        data,
        peaks[0].mode,
        coordinates,
        covariance=peaks[0].covariance,
        peaks=peaks,
        draws=4000,
    )
    assert posterior.converged
    assert np.mean(posterior.values["x0"] > 15) == pytest.approx(0.7, abs=0.02)
    assert stats.kstest(np.exp(posterior.values["x1"].ravel()[::10]), stats.gamma(2).cdf).pvalue > 0.001
    shaping, held = posterior.positions.reshape(2, -1, 2)
    found = evidence.bridge_evidence(
        lambda points: np.asarray(two_peaks(points.T, data)),
        held,
        resembling(peaks, shaping),
        np.random.default_rng(0),
    )
    assert found.log_value == pytest.approx(np.log(2 * np.pi) / 2, abs=0.02)


def test_diagnostics_see_autocorrelation_and_chains_that_differ():
    noise = np.random.default_rng(0).normal(size=(4, 20_000))
    sticky = signal.lfilter([1], [1, -0.8], noise)
    assert diagnostics.mixing(sticky).ess == pytest.approx(noise.size * 0.2 / 1.8, rel=0.1)
    assert diagnostics.mixing(np.exp(20 * noise)).r_hat < 1.001
    assert diagnostics.mixing(noise + np.array([[0], [0], [0], [0.6]])).r_hat > 1.02
    assert diagnostics.mixing(noise * np.array([[1], [1], [1], [2]])).r_hat > 1.02
    assert diagnostics.mixing(np.ones((4, 100))) is None
    assert diagnostics.shortfall({"x": diagnostics.mixing(np.where(noise > 4, np.nan, noise))}, 0.0)


def test_leave_one_out_matches_the_exact_normal_answer():
    generator = np.random.default_rng(0)
    data = generator.normal(size=15)
    log_terms = stats.norm.logpdf(data, generator.normal(data.mean(), 15**-0.5, (20_000, 1)))
    exact = stats.norm.logpdf(data, (data.sum() - data) / 14, np.sqrt(1 + 1 / 14))
    found = evidence.leave_one_out(np.column_stack([log_terms, np.zeros(20_000)]))
    assert found.terms == pytest.approx([*exact, 0], abs=0.02)
    assert found.shapes.max() < evidence.UNRELIABLE_SHAPE
    assert found.terms.sum() < (logsumexp(log_terms, 0) - np.log(20_000)).sum() - 0.3
