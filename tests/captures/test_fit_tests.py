"""The tests of fit, against R2ucare 1.0.2 and SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from popest_jax.register.fitting.captures import contingency, fit_tests

R2UCARE = {
    "dipper": {"3.SR": (1.773, 5, -0.054), "3.SM": (2.873, 3), "2.CT": (9.463, 4, -1.538), "2.CL": (0, 0)},
    "corys_shearwater": {
        "3.SR": (20.149, 6, 3.488),
        "3.SM": (10.230, 6),
        "2.CT": (70.123, 5, -8.135),
        "2.CL": (6.022, 6),
    },
    "white_stork": {
        "3.SR": (13.636, 15, 1.784),
        "3.SM": (15.661, 13),
        "2.CT": (8.918, 12, -1.589),
        "2.CL": (0, 2),
    },
    "wolf": {
        "3.SR": (65.414, 29, 5.037),
        "3.SM": (22.977, 25),
        "2.CT": (64.451, 31, -5.641),
        "2.CL": (27.888, 30),
    },
    "geese": {
        "3G.SR": (117.753, 12),
        "3G.SM": (302.769, 119),
        "WBWA": (472.855, 20),
        "M.ITEC": (68.225, 27),
        "M.LTEC": (20.989, 19),
    },
}


@pytest.mark.parametrize("name", R2UCARE)
def test_the_statistics_equal_those_of_r2ucare(shared_data, name):
    data = pd.read_csv(shared_data / "register" / f"{name}.csv", dtype={"ch": str})
    seen = np.array([list(map(int, history)) for history in data["ch"]]) - 1
    counts = data["freq"].to_numpy(float) if "freq" in data else np.ones(len(data))
    table = fit_tests.totals(fit_tests.components(seen, counts, seen.max() + 1)).set_index("test")
    assert list(table.index) == list(R2UCARE[name])
    for test, expected in R2UCARE[name].items():
        # R2ucare rounds each component, and stops its search for a mixture early, from random starts.
        found = table.loc[test, ["statistic", "df", "z"]][: len(expected)]
        assert list(found) == pytest.approx(expected, abs=0.1 if test.startswith("M.") else 0.003)


def test_sparse_tables_get_fishers_p_value():
    for table in np.random.default_rng(0).integers(1, 3, (20, 2, 2)) * [[1, 9], [1, 2]]:
        found = contingency.independence(table.astype(float))
        assert stats.chi2.sf(found.statistic, 1) == pytest.approx(stats.fisher_exact(table).pvalue)


def test_an_animal_lost_on_capture_is_not_one_that_never_returned():
    seen = np.array([[0, 0, 0], [0, 0, -1], [-1, 0, 0], [-1, 0, -1], [-1, 0, -1]])
    without, lost, kept = (
        fit_tests.components(seen, np.array([20.0, 20, 20, 20, last]), 1)["statistic"][0]
        for last in (0, -50, 50)
    )
    assert without == lost == 0 < kept
