import numpy as np
import pytest
from scipy.optimize import linprog

from popest_jax import EstimationError, multilist
from popest_jax.multilist.data.patterns import contains
from popest_jax.multilist.fitting.search.selection import hierarchical_models
from popest_jax.multilist.models.specification import specify
from popest_jax.multilist.solvers.existence import Support
from popest_jax.multilist.solvers.model_space import model_space


def can_raise_the_unseen(design, counts):
    """The definition, as a linear programme: a direction that harms no cell, yet raises the first."""
    seen, empty = design[1:][counts[1:] > 0], design[1:][counts[1:] == 0]
    best = linprog(-design[0], empty, np.zeros(len(empty)), seen, np.zeros(len(seen)), bounds=(-1, 1))
    return -best.fun > 1e-7


def test_the_quick_tests_agree_with_the_linear_programme():
    space = model_space(specify("loglinear", list("ABCD")), 3)
    every, generator = hierarchical_models(space), np.random.default_rng(0)
    assert len(every) == 113
    design, outcomes = contains(space.patterns, space.sets).astype(float), []
    for _ in range(40):
        counts = np.append(0.0, generator.random(15) < generator.uniform(0.4, 0.9))
        masks = every[generator.choice(len(every), 10)]
        found = Support.of(space, np.tile(counts, (10, 1))).have_estimates(masks, np.zeros(10, bool))
        assert found.tolist() == [not can_raise_the_unseen(design[:, mask], counts) for mask in masks]
        outcomes += found.tolist()
    assert 0.2 < np.mean(outcomes) < 0.9


@pytest.mark.parametrize("model", ["ctmc", "loglinear"])
def test_a_pair_without_overlap_is_a_valid_fit(table, model):
    found = multilist.fit(table(A=40, B=30, AB=6, C=20), model=model, term=["A:C", "B:C"])
    if model == "loglinear":
        assert found.estimates["N"].estimate == pytest.approx(96 + 40 * 30 / 6)
    assert found.tables["coefficients"].set_index("parameter").loc["A:C", "estimate"] == -np.inf
    assert found.tables["residuals"].set_index("pattern").loc["A + C", "expected"] < 1e-30
    assert found.n_parameters == 6


@pytest.mark.parametrize(
    "options",
    [
        {"term": ["A:B", "A:C", "B:C", "A:B:C"]},
        {"term": ["A->B", "B->A", "A->C", "C->A", "B->C"]},
        {"model": "loglinear", "term": ["A:B", "A:C", "B:C"], "heterogeneity": "darroch"},
    ],
)
def test_more_parameters_than_the_cells_can_fix(three, options):
    if "heterogeneity" in options:
        # Darroch's column is the sum of all pairs, so N is that of the pairs alone.
        plain = multilist.fit(three, model="loglinear", term=options["term"], interval="none")
        found = multilist.fit(three, interval="none", **options)
        assert found.estimates["N"].estimate == pytest.approx(plain.estimates["N"].estimate)
        assert found.n_parameters == plain.n_parameters
    else:
        with pytest.raises(EstimationError, match="no finite, unique"):
            multilist.fit(three, **options)


def test_a_chain_that_runs_away_is_refused(table):
    with pytest.raises(EstimationError):
        multilist.fit(table(A=40, B=30, AB=6, C=20), term="A->B")


@pytest.mark.parametrize("model", ["ctmc", "loglinear"])
@pytest.mark.parametrize("select", ["forward", "backward", "both", "accelerated", "threshold", "all"])
def test_no_search_ends_on_a_model_without_an_estimate(table, model, select):
    data = table(A=5, B=5, AB=54, C=41, AC=6, ABC=12)
    found = multilist.fit(data, model=model, select=select, replicates=40, diagnostics=False)
    assert len(found.model["terms"]) < 3
    assert found.tables["models"]["N"].max() < 2000
    assert np.all((found.fitted < 1e5) | np.isinf(found.fitted))


def test_the_threshold_search_passes_over_an_infinite_term_as_sparsemse_does(table):
    # Everyone on C is on A too, so A:C is infinite, though N is not.
    data, options = table(A=60, B=200, AB=6, AC=9, ABC=1), {"model": "loglinear", "interval": "none"}
    assert multilist.fit(data, term="A:C", **options).estimates["N"].estimate < 5000
    assert "A:C" in multilist.fit(data, select="accelerated", **options).model["terms"]
    assert "A:C" not in multilist.fit(data, select="threshold", **options).model["terms"]


def test_replicates_without_an_estimate_count_as_infinity(table):
    found = multilist.fit(table(A=40, B=30, C=20, AB=1), replicates=200)
    assert found.details["bootstrap"]["infinite"] == pytest.approx(200 / np.e, abs=25)
    assert found.to_dict()["estimates"]["N"]["upper"] is None
    assert any("count as infinity" in note for note in found.notes)
