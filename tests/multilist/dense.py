"""The models as their definitions read, with dense matrices: slow, and plainly right."""

from itertools import pairwise

import numpy as np
from scipy.linalg import expm
from scipy.special import softmax
from scipy.stats import poisson


def _effects(model, params):
    return dict(zip(model.parameter_names, params, strict=True))


def _classes(model, effects):
    numbers = range(2, model.specification.classes + 1)
    factors = [0, *(effects[f"class_{number}_log_factor"] for number in numbers)]
    shares = softmax([0, *(effects[f"class_{number}_log_odds"] for number in numbers)])
    return zip(factors, shares, strict=True)


def _held(lists, state):
    return {name for bit, name in enumerate(lists) if state >> bit & 1}


def generator(spec, effects, time=0.5, factor=0.0):
    matrix = np.zeros((1 << len(spec.lists),) * 2)
    for state in range(len(matrix)):
        held = _held(spec.lists, state)
        for bit, name in enumerate(spec.lists):
            windows = [window for window in spec.windows if window.name == name]
            if name in held or held & set(spec.absorbing):
                continue
            if any(later == name and earlier not in held for earlier, later in spec.ordered):
                continue
            if windows and not any(window.start < time < window.end for window in windows):
                continue
            log_rate = effects[name] + factor
            for term in spec.terms:
                acts = name == term.lists[1] if term.directed else name in term.lists
                if acts and set(term.lists) <= held | {name}:
                    log_rate += effects.get(str(term), 0.0)
            matrix[state, state | 1 << bit] = np.exp(log_rate)
    return matrix - np.diag(matrix.sum(axis=1))


def _probabilities(spec, effects, factor):
    size = 1 << len(spec.lists)
    if spec.exposure == "exponential":
        return np.linalg.inv(np.eye(size) - generator(spec, effects, factor=factor))[0]
    # Under uniform exposure, one more state feeds the empty set at rate one.
    row = np.eye(size + 1)[size if spec.exposure == "uniform" else 0]
    for start, end in pairwise(sorted({0, 1, *(time for window in spec.windows for time in window[1:])})):
        matrix = np.zeros((size + 1, size + 1))
        matrix[:size, :size] = generator(spec, effects, (start + end) / 2, factor)
        matrix[size, 0] = 1
        row = row @ expm(matrix * (end - start))
    return row[:size]


def expected_counts(model, params):
    """By pattern, from 0 to 2^k - 1."""
    spec, effects = model.specification, _effects(model, params)
    if spec.in_time:
        parts = (share * _probabilities(spec, effects, factor) for factor, share in _classes(model, effects))
        return np.exp(effects["log_N"]) * sum(parts)
    means = []
    for state in range(1 << len(spec.lists)):
        held = _held(spec.lists, state)
        value = effects["log_unseen"] + effects.get("darroch", 0) * len(held) ** 2 / 2
        value += sum(effect for name, effect in effects.items() if set(name.split(":")) <= held)
        value += sum(effects.get(f"chao_{m}", 0) * (len(held) - m) for m in range(len(held)))
        mixture = sum(share * np.exp(factor * len(held)) for factor, share in _classes(model, effects))
        is_possible = all(earlier in held or later not in held for earlier, later in spec.ordered)
        means.append(is_possible * np.exp(value) * mixture)
    return np.array(means)


def log_likelihood(model, params, data):
    means = expected_counts(model, params)[model.patterns]
    cells = zip(data.low[1:], data.span[1:], means[1:], strict=True)
    return sum(
        np.logaddexp.reduce(poisson.logpmf(np.arange(low, low + span + 1), max(mean, 0)))
        for low, span, mean in cells
    )


def gradient(function, params, step=1e-3):
    """A central difference of order four."""
    weights = {-2: 1, -1: -8, 1: 8, 2: -1}
    return np.array(
        [
            sum(weight * function(params + reach * step * axis) for reach, weight in weights.items())
            for axis in np.eye(len(params))
        ]
    ) / (12 * step)
