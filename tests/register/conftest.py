import pytest

from popest_jax import register


@pytest.fixture(scope="session")
def small():
    """The register that most tests share, so that they share its compiled programs too."""
    return register.simulate(3000, years=6, registers=3, classes=1, covariates=False, seed=1)


@pytest.fixture(scope="session")
def small_fit(small):
    return register.fit(small.data, small.spec, interval="wald")


@pytest.fixture(scope="session")
def small_files(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    small.write(folder)
    return [folder / "data.csv", "--spec", folder / "spec.toml"]
