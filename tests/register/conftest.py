import pytest

from popest_jax import register
from popest_jax.register.api import _pipeline
from popest_jax.register.models import model_and_spec
from popest_jax.register.solvers.encoding import covariates_of
from popest_jax.register.solvers.partitions import prepare
from popest_jax.tables import read_table


def structure_of(data, spec):
    model, spec = model_and_spec(spec)
    reading = _pipeline(spec).reader(model)(read_table(data), spec, covariates_of(model, spec), False)
    return prepare(reading.people, model, []).structure


@pytest.fixture(scope="session")
def small():
    """The register that most tests share, so that they share its compiled programs too."""
    return register.simulate(3000, years=6, registers=3, classes=1, covariates=False, seed=1)


@pytest.fixture(scope="session")
def small_fit(small):
    return register.fit(small.data, small.spec, select="none", interval="wald")


@pytest.fixture(scope="session")
def small_posterior(small):
    return register.fit(small.data, small.spec, select="none", method="nuts", draws=300)


@pytest.fixture(scope="session")
def small_files(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    small.write(folder)
    return [folder / "data.csv", "--spec", folder / "spec.toml"]
