import decimal
import math

import equinox as eqx
import jax
import numpy as np
import pytest

from popest_jax import InputError, multilist
from popest_jax.multilist import Chain, Counts, LogLinear
from popest_jax.multilist.data.patterns import lattice
from popest_jax.multilist.solvers.chain import resolvent
from popest_jax.multilist.solvers.kernels import Grid
from popest_jax.multilist.solvers.model_space import model_space
from tests.multilist import dense

pytestmark = pytest.mark.usefixtures("float64")

LISTS = list("ABCD")
MODELS = {
    "terms of every kind": lambda: Chain(LISTS, term=["A:B", "A:C:D", "C->A", "B->D"], absorbing="D"),
    "uniform entry, windows and orders": lambda: Chain(
        LISTS,
        term=["A:C", "C->B"],
        ordered="A,B",
        exposure="uniform",
        window=["C=0,0.4", "C=0.7,1", "D=0.4,1"],
    ),
    "exponential stays in classes": lambda: Chain(
        LISTS, term="A:B", absorbing=["C", "D"], exposure="exponential", classes=3
    ),
    "chao": lambda: LogLinear(LISTS, term=["A:C", "B:C:D"], ordered="A,B", heterogeneity="chao"),
    "log-linear classes": lambda: LogLinear(LISTS, absorbing="D", classes=2),
}

expected_counts = eqx.filter_jit(lambda model, params: model.expected_counts(params))
value_and_grad = eqx.filter_jit(lambda model, *given: jax.value_and_grad(model.log_likelihood)(*given))


@eqx.filter_jit
def evaluate(kernel, params, columns, data):
    return kernel.evaluate(params, columns, data, False)


@pytest.mark.parametrize("name", MODELS)
def test_value_gradient_and_information_match_the_dense_model(name):
    model, generator = MODELS[name](), np.random.default_rng(1)
    for scale in (0.5, 1.0, 1.5):
        params = np.append(5.0, generator.normal(-0.3, scale, len(model.parameter_names) - 1))
        means = dense.expected_counts(model, params)[model.patterns]
        low = generator.poisson(np.clip(means, 0, 1000)).astype(float)
        data = Counts(low, np.where((low < 4) & (means > 1e-9), 3.0, 0.0), 4)

        value, gradient = value_and_grad(model, params, data)
        slow = dense.gradient(lambda point, data=data: dense.log_likelihood(model, point, data), params)
        assert value == pytest.approx(dense.log_likelihood(model, params, data), rel=1e-10)
        np.testing.assert_allclose(gradient, slow, rtol=1e-6, atol=1e-6)

        found = evaluate(model.kernel, params, model.columns, data)
        np.testing.assert_allclose(found.gradient, gradient, rtol=1e-9, atol=1e-9)
        seen = np.flatnonzero(means[1:] > 1e-12) + 1
        jacobian = dense.gradient(lambda point: dense.expected_counts(model, point)[model.patterns], params)
        jacobian = jacobian[:, seen] / means[seen]
        information = jacobian * np.asarray(found.extra.curvature)[seen] @ jacobian.T
        expected = found.information if found.extra.expected is None else found.extra.expected
        np.testing.assert_allclose(expected, information, rtol=1e-5, atol=1e-6)


def precise_probabilities(matrix):
    """The first row of exp(Q) for a triangular Q with distinct exits, by partial fractions in 200 digits."""
    with decimal.localcontext(prec=200):
        rates = [[decimal.Decimal(rate) for rate in row] for row in matrix.tolist()]
        exits = [sum(row[state + 1 :], decimal.Decimal(state) / 10**40) for state, row in enumerate(rates)]
        weights = [[decimal.Decimal(1)]]
        for state in range(1, len(rates)):
            row = [
                sum(weights[via][pole] * rates[via][state] for via in range(pole, state))
                / (exits[state] - exits[pole])
                for pole in range(state)
            ]
            weights.append([*row, -sum(row)])
        return np.array(
            [float(sum(w * (-q).exp() for w, q in zip(row, exits, strict=False))) for row in weights]
        )


@pytest.mark.parametrize(
    "effects",
    [
        [-1, -0.5, 0.2, -2, 14, 0, 0, 0],
        [-1, -0.5, 0.2, -2, 9, -12, 13, 11],
        [3.1, 2.9, 2.2, 1.3, 0.3, 0.1, -1, 0.5],
        [-12, -11, -13, -9, 1, 2, -1, 0.5],
    ],
    ids=["a rate of a million", "stiff everywhere", "almost nobody unseen", "tiny rates"],
)
def test_every_cell_keeps_its_relative_accuracy(effects):
    model, params = MODELS["terms of every kind"](), np.append(0.0, effects)
    matrix = dense.generator(model.specification, dict(zip(model.parameter_names, params, strict=True)))
    precise = precise_probabilities(matrix)[model.patterns]
    data = Counts(np.ones(16), np.zeros(16), 4)
    found = evaluate(model.kernel, params, model.columns, data)
    np.testing.assert_allclose(expected_counts(model, params), precise, rtol=1e-9)
    np.testing.assert_allclose(found.extra.means, precise, rtol=1e-9)
    np.testing.assert_allclose(found.gradient, value_and_grad(model, params, data)[1], rtol=1e-7, atol=1e-7)


def test_the_deepest_cells_of_thirteen_lists_are_accurate():
    model = Chain([f"L{number}" for number in range(13)])
    for rate in (0.05, 0.6, 2.0):
        sizes = np.bitwise_count(model.patterns).astype(int)
        exact = (-np.expm1(-rate)) ** sizes * np.exp(-rate * (13 - sizes))
        found = expected_counts(model, np.append(0.0, np.full(13, np.log(rate))))
        np.testing.assert_allclose(found, exact, rtol=1e-7)


@pytest.mark.parametrize("name", list(MODELS)[:3])
def test_a_sparse_graph_gives_the_same_likelihood_and_its_exact_hessian(name, monkeypatch):
    # The jacobian are solved in blocks, as on a large graph.
    monkeypatch.setattr(resolvent, "_MOST_SOLVED", 0)
    model, held = MODELS[name](), {1: 40, 3: 9, 4: 25, 5: 7, 7: 2, 8: 30, 9: 4}
    space = model_space(model.specification, grid=Grid(lattice(4, np.array(list(held))), steps=2))
    params = np.append(5.0, np.random.default_rng(2).normal(-0.3, 0.6, len(model.parameter_names) - 1))

    def counts(patterns):
        return Counts(np.array([float(held.get(cell, 0)) for cell in patterns]), 3.0 * (patterns == 7), 4)

    found, data = (
        evaluate(space.kernel, params, model.columns, counts(space.patterns)),
        counts(model.patterns),
    )
    value, gradient = value_and_grad(model, params, data)
    assert found.value - sum(math.lgamma(count + 1) for count in held.values()) == pytest.approx(
        float(value), rel=1e-11
    )
    np.testing.assert_allclose(found.gradient, gradient, rtol=1e-9, atol=1e-9)
    curvature = dense.gradient(lambda point: value_and_grad(model, point, data)[1], params)
    np.testing.assert_allclose(-found.information, curvature, rtol=1e-6, atol=1e-6)
    means, is_cell = dense.expected_counts(model, params), space.possible & (space.patterns >= 0)
    np.testing.assert_allclose(found.extra.means[is_cell], means[space.patterns[is_cell]], rtol=1e-10)
    assert found.extra.means[space.possible].sum() == pytest.approx(means.sum(), rel=1e-10)


@pytest.mark.parametrize("kind", [Chain, LogLinear])
def test_the_likelihood_works_under_the_callers_transformations_and_lowers_for_cuda(kind, three):
    model = kind(["C", "A", "B"], term="A:B")
    data = model.prepare(three)
    assert data.low[model.patterns == 1] == 70
    points = model.initial_params(data) + np.array([[0.0], [0.3], [3.0]])
    batched = jax.jit(jax.vmap(jax.value_and_grad(model.log_likelihood), (0, None)))
    values, gradients = batched(points, data)
    np.testing.assert_allclose(values, [dense.log_likelihood(model, point, data) for point in points], 1e-9)
    assert np.isfinite(gradients).all()
    curvature = jax.jit(jax.hessian(model.log_likelihood))(points[0], data)
    np.testing.assert_allclose(
        curvature,
        dense.gradient(lambda point: batched(points * 0 + point, data)[1][0], points[0]),
        1e-6,
        1e-6,
    )
    np.testing.assert_allclose(
        jax.jit(jax.jacfwd(model.log_likelihood))(points[0], data), gradients[0], 1e-9, 1e-9
    )
    total = jax.jit(jax.grad(lambda point: model.expected_counts(point).sum()))
    slow = dense.gradient(lambda point: dense.expected_counts(model, point).sum(), points[0])
    np.testing.assert_allclose(total(points[0]), slow, 1e-7, 1e-7)
    assert jax.export.export(batched, platforms=["cuda"])(points, data).platforms == ("cuda",)


def test_float32_and_a_wrong_number_of_parameters_are_refused(three):
    model = Chain(list("ABC"))
    data = model.prepare(three)
    with pytest.raises(InputError, match="log_N"):
        model.log_likelihood(np.zeros(2), data)
    with jax.enable_x64(False), pytest.raises(InputError, match="float64"):
        model.log_likelihood(np.zeros(4), data)


def test_new_data_and_other_terms_compile_nothing(three, table, compilations):
    multilist.fit(three, replicates=20)
    with compilations() as compiled:
        multilist.fit(
            table(A=12, B=900, C=7, AB=4, AC=2, BC=18), term="A:C", absorbing="C", exposure="uniform"
        )
        multilist.fit(three.assign(count=three["count"] * 1000), replicates=70)
    assert compiled == []
