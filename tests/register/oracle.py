"""Slow and plainly right likelihoods: every class and every hidden path, one at a time."""

import itertools
import math
from typing import NamedTuple

import numpy as np

PRESENT, ABROAD, DEAD = range(3)


class Person(NamedTuple):
    log_likelihood: float
    smoothed: np.ndarray
    best: tuple[int, ...]
    pairs: np.ndarray


def expit(x):
    return 1 / (1 + math.exp(-x))


def summarise(joint, states):
    """`joint` maps (class, path) to its probability."""
    total = sum(joint.values())
    length = len(next(iter(joint))[1])
    smoothed, pairs = np.zeros((length, states)), np.zeros((length, states, states))
    for (_, path), probability in joint.items():
        smoothed[np.arange(length), path] += probability / total
        pairs[np.arange(1, length), path[:-1], path[1:]] += probability / total
    return Person(math.log(total), smoothed, max(joint, key=joint.get)[1], pairs)


def class_shares(coefficients, classes):
    weights = np.exp([coefficients.get(f"classes/class {c + 1}", 0.0) for c in range(classes)])
    return weights / weights.sum()


class RegisterOracle:
    """Knows the covariates `female` and `x`, and one row for every year until the end or a death."""

    def __init__(self, spec, coefficients):
        self.spec, self.coefficients = spec, coefficients

    def slopes(self, prefix, row):
        return sum(self.coefficients.get(prefix + name, 0.0) * row[name] for name in ("female", "x"))

    def chance(self, name, row, default=0.0, shift=0.0):
        if f"{name}/Intercept" not in self.coefficients:
            return default
        return expit(self.coefficients[f"{name}/Intercept"] + self.slopes(f"{name}/", row) + shift)

    def running(self, row):
        years = self.spec.register_years
        return [r for r in self.spec.registers if r not in years or years[r][0] <= row["year"] <= years[r][1]]

    def pattern(self, row, klass):
        known, registers, total, matching = self.coefficients, self.spec.registers, 0.0, 0.0
        for pattern in itertools.product((0, 1), repeat=len(registers)):
            on = [name for name, bit in zip(registers, pattern, strict=True) if bit]
            logit = sum(known.get(f"registers/{a}:{b}", 0.0) for a, b in itertools.combinations(on, 2))
            for name in on:
                logit += known.get(f"registers/{name}", known.get(f"registers/{name}[class {klass + 1}]"))
                logit += self.slopes(f"registers/{name}:", row)
            total += math.exp(logit)
            matching += math.exp(logit) * all(row[name] == (name in on) for name in self.running(row))
        return matching / total

    def absent(self, row, formula):
        probability, known = 1.0, self.coefficients
        for name in self.running(row):
            intercept = known.get(f"{formula}/{name}", known.get(f"{formula}/Intercept"))
            possible = name in self.spec.false_positives and intercept is not None
            p = expit(intercept + self.slopes(f"{formula}/", row)) if possible else 0.0
            probability *= p if row[name] else 1 - p
        return probability

    def shows(self, row, klass):
        absent = (self.absent(row, name) for name in ("false_positives", "false_positives_after_death"))
        return np.array([self.pattern(row, klass), *absent])

    def moves(self, before, row, listed):
        s = self.chance("survival", before, 1.0)
        e, r, d, k = (
            self.chance(n, before) for n in ("emigration", "reimmigration", "deregistration", "struck_off")
        )
        shift = self.coefficients.get("struck_off/in the year of leaving")
        j = 0.0 if shift is None else self.chance("struck_off", before, shift=shift)
        if not listed and row["returned"]:
            return [[0, 0, 0], [s * r, 0, 0], [0, 0, 0]]
        if not listed:
            return [[0, 0, 0], [0, s * (1 - r), 1 - s], [0, 0, 1]]
        if row["died"]:
            return [[0, 0, 1 - s], [0, 0, 0], [0, 0, 0]]
        if row["emigrated"]:
            return [[0, s * e * d, 0], [0, 0, 0], [0, 0, 0]]
        if row["removed"]:
            return [[0, s * e * (1 - d) * j, 0], [0, s * (1 - r) * k, (1 - s) * k], [0, 0, k]]
        return [
            [s * (1 - e), s * e * (1 - d) * (1 - j), 0],
            [s * r, s * (1 - r) * (1 - k), (1 - s) * (1 - k)],
            [0, 0, 1 - k],
        ]

    def person(self, rows, in_stock):
        joint = {}
        for klass, share in enumerate(class_shares(self.coefficients, self.spec.classes)):
            start, listed, matrices = np.array([1.0, 0, 0]), True, []
            if in_stock:
                absent = self.chance("initially_absent", rows[0])
                start = np.array([1 - absent, absent, 0]) * self.shows(rows[0], klass)
            for before, row in itertools.pairwise(rows):
                matrix = np.array(self.moves(before, row, listed))
                listed = row["returned"] or (
                    listed and not (row["died"] or row["emigrated"] or row["removed"])
                )
                matrices.append(matrix * self.shows(row, klass) if listed else matrix)
            for path in itertools.product(range(3), repeat=len(rows)):
                steps = (
                    matrix[a, b] for matrix, (a, b) in zip(matrices, itertools.pairwise(path), strict=True)
                )
                joint[klass, path] = share * start[path[0]] * math.prod(steps)
        return summarise(joint, 3)

    def people(self, frame):
        frame = frame.assign(**{n: 0 for n in ("died", "emigrated", "returned", "removed") if n not in frame})
        first = frame["year"].min() if self.spec.first_year == "stock" else None
        histories = (rows.to_dict("records") for _, rows in frame.groupby("id"))
        return [self.person(rows, rows[0]["year"] == first) for rows in histories]


class LastingOracle(RegisterOracle):
    """Adds own lags, years abroad, returners, levels, quiet spells, unlinked people and known presence."""

    def pattern(self, row, level):
        known, registers, weights = self.coefficients, self.spec.registers, {}
        for pattern in itertools.product((0, 1), repeat=len(registers)):
            on = [name for name, bit in zip(registers, pattern, strict=True) if bit]
            logit = sum(known.get(f"registers/{a}:{b}", 0.0) for a, b in itertools.combinations(on, 2))
            for name in on:
                lag, spread = row[f"last_{name}"], known[f"spread/{name}:lag({name})"]
                logit += known[f"registers/{name}"] + known[f"registers/{name}:lag({name})"] * lag
                logit += known[f"registers/{name}:newly_listed"] * row["new"]
                logit += known[f"returning/{name}"] * row["back"]
                logit += level * known[f"heterogeneity/{name}"] * math.exp(spread * lag)
            quiet = known["silence/Intercept"] + known["silence/years_silent"] * row["years_silent"]
            weights[pattern] = math.exp(logit if on else quiet)
        return weights[tuple(row[name] for name in registers)] / sum(weights.values())

    def shows(self, row, level):
        chances = (
            [not any(row[name] for name in self.spec.registers)] * 3
            if level is None
            else super().shows(row, level)
        )
        return np.array(chances) * [row["found"] != 0, row["found"] != 1, row["found"] != 1]

    def slopes(self, prefix, row):
        terms = {"years_abroad": row.get("years_abroad", 0), "lag(a)": row["a"] * row["listed"]}
        return sum(self.coefficients.get(prefix + name, 0.0) * value for name, value in terms.items())

    def person(self, rows, in_stock):
        registers, known, listed, silent = self.spec.registers, self.coefficients, True, 0
        for before, row in itertools.pairwise([dict.fromkeys([*registers, "listed"], 0), *rows]):
            listed = bool(
                row["returned"] or (listed and not (row["died"] or row["emigrated"] or row["removed"]))
            )
            row.update({f"last_{name}": before[name] * before["listed"] for name in registers})
            row.update(listed=listed, new=row is rows[0], back=False, years_silent=silent)
            silent = (silent + 1) * (listed and not any(row[name] for name in registers))
        z, unlinked, joint = np.linspace(-2.7, 2.7, 7), expit(known["never_linked"]), {}
        shape = (
            known["heterogeneity/(skew)"] * (z**3 - 3 * z) / 6
            + known["heterogeneity/(tails)"] * (z**4 - 6 * z**2 + 3) / 24
        )
        shares = np.exp(shape - z**2 / 2)
        moves = {
            (year, abroad): self.moves(before | {"years_abroad": abroad}, row, before["listed"])
            for year, (before, row) in enumerate(itertools.pairwise(rows))
            for abroad in range(len(rows))
        }
        for level, share in (*zip(z, (1 - unlinked) * shares / shares.sum(), strict=True), (None, unlinked)):
            shown = [self.shows(row, level) if row["listed"] else np.ones(3) for row in rows]
            back = [self.shows(row | {"back": True}, level) if row["listed"] else np.ones(3) for row in rows]
            for rest in itertools.product(range(3), repeat=len(rows) - 1):
                path, probability, abroad = (PRESENT, *rest), share * shown[0][PRESENT], 0
                for year, (a, b) in enumerate(itertools.pairwise(path)):
                    abroad = (abroad + 1) * (a == ABROAD)
                    probability *= moves[year, abroad][a][b] * (back if a == ABROAD else shown)[year + 1][b]
                joint[level, path] = probability
        return summarise(joint, 3)


def animal(coefficients, states, classes, history, x, lost):
    """Survival depends on the state and `x`; detection on the class and the occasion; movement on `x`."""
    first, live = min(i for i, mark in enumerate(history) if mark in states), len(states)
    last = max(i for i, mark in enumerate(history) if mark in states) if lost else len(history) - 1
    move = np.eye(live + 1)
    for a, origin in enumerate(states):
        logit = coefficients["survival/Intercept"] + coefficients.get(f"survival/state[T.{origin}]", 0.0)
        survival = expit(logit + coefficients["survival/x"] * x)
        names = [f"movement/{origin}->{other}" for other in states]
        odds = np.exp(
            [coefficients.get(name, 0.0) + coefficients.get(f"{name}:x", 0.0) * x for name in names]
        )
        move[a] = [*(survival * odds / odds.sum()), 1 - survival]
    joint = {}
    for klass, share in enumerate(class_shares(coefficients, classes)):
        intercept = coefficients[f"detection/Intercept[class {klass + 1}]"]
        for rest in itertools.product(range(live + 1), repeat=last - first):
            path, probability = (states.index(history[first]), *rest), share
            for occasion, (a, b) in enumerate(itertools.pairwise(path), start=first + 1):
                p = expit(intercept + coefficients["detection/time"] * (occasion + 1)) if b < live else 0.0
                mark = history[occasion]
                seen = 1.0 if mark == "." else 1 - p if mark == "0" else p * (b == states.index(mark))
                probability *= move[a, b] * seen
            joint[klass, path] = probability
    return summarise(joint, live + 1)
