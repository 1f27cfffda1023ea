"""Capture histories beside marked and R2ucare."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Comparison, Timing, data_file, run_r, time_call
from popest_jax import register
from popest_jax.register.fitting.captures import fit_tests

_READ = """
data <- read.csv(commandArgs(TRUE)[1], colClasses = c(ch = "character"), stringsAsFactors = TRUE)
setwd(tempdir())
report <- function(job) {
  seconds <- system.time(value <- job())[3]
  cat("\\n", seconds, sprintf("%.6f", value))
}
"""
_TESTS = """
marks <- do.call(rbind, lapply(strsplit(data$ch, ""), as.numeric))
report(function() overall_JMV(marks, data$freq)$chi2)
"""
_CANDIDATES = """
report(function() {
  processed <- process.data(data[c("ch", "sex")]); design <- make.design.data(processed)
  sum(outer(1:3, 1:3, Vectorize(function(a, b) {
    formulas <- list(~1, ~sex, ~time)
    parameters <- list(Phi = list(formula = formulas[[a]]), p = list(formula = formulas[[b]]))
    crm(processed, design, model.parameters = parameters, hessian = TRUE)$results$neg2lnl
  })))
})
"""
_SHELDUCK = """
job <- function() {
  processed <- process.data(data, model = "MSLD", groups = "sex", strata.labels = c("A", "B", "C"))
  design <- make.design.data(processed)
  design$p$fix <- ifelse(design$p$time %in% 6:7, 0, NA)
  parameters <- list(S = list(formula = ~ sex + stratum), p = list(formula = ~ -1 + stratum:time),
                     r = list(formula = ~ time), Psi = list(formula = ~ -1 + stratum:tostratum))
  crm(processed, design, model.parameters = parameters, method = "nlminb", hessian = TRUE,
      clean = FALSE)$results$neg2lnl
}
job()  # This compiles its C++ template.
report(job)
"""


def _beside(job: str, peer: str, script: str, data: Path, ours: Timing, value: float) -> Comparison:
    seconds, theirs = map(float, run_r(_READ + script, [peer], data).output.split()[-2:])
    assert abs(value - theirs) < 0.2, (value, theirs)
    return Comparison(job, peer, ours, Timing(seconds), 2, f"to {abs(value - theirs):.0e}")


def tests_of_fit() -> Iterator[Comparison]:
    path = data_file("register/geese.csv")
    data = pd.read_csv(path, dtype={"ch": str})
    seen, counts = np.array([list(map(int, row)) for row in data["ch"]]) - 1, data["freq"].to_numpy(float)
    timing, total = time_call(lambda: fit_tests.components(seen, counts, 3)["statistic"].sum())
    yield _beside("the five multistate tests of fit, 21,435 geese", "R2ucare", _TESTS, path, timing, total)


def candidates() -> Iterator[Comparison]:
    path, formulas = data_file("register/dipper.csv"), ["~ 1", "~ sex", "~ C(time)"]
    spec = {"model": "cjs", "candidates": {"survival": formulas, "detection": formulas}}
    timing, result = time_call(lambda: register.fit(path, spec, interval="wald"))
    total = -2 * result.tables["models"]["log_likelihood"].sum()
    yield _beside("nine CJS models, 294 dippers", "marked", _CANDIDATES, path, timing, total)


def recoveries() -> Iterator[Comparison]:
    path = data_file("register/shelduck.csv")
    formulas = {"survival": "~ sex + state", "detection": "~ state * C(time)", "recovery": "~ C(time)"}
    spec = {
        "model": "recovery",
        "count": "freq",
        "formulas": formulas,
        "fixed": {"detection": {"time == 6": 0}},
    }
    timing, result = time_call(lambda: register.fit(path, spec, interval="wald"))
    deviance = -2 * float(result.log_likelihood or 0)
    yield _beside("live and dead encounters, 6,681 shelducks", "marked", _SHELDUCK, path, timing, deviance)


JOBS = (tests_of_fit, candidates, recoveries)
