"""How a model is chosen and its uncertainty measured: the defaults, and the options that clash."""

import dataclasses
from collections.abc import Mapping

from popest_jax import options
from popest_jax.errors import InputError
from popest_jax.multilist.problem import Scope
from popest_jax.multilist.specification import MAX_LISTS, Specification

REPLICATES = 1000
SEARCHES = ("none", "forward", "backward", "both", "accelerated", "threshold", "all")


@dataclasses.dataclass(frozen=True)
class Options:
    """`auto` lets the data choose the absorbing list. `diagnostics` of None runs those that are quick."""

    select: str
    criterion: str
    scope: Scope
    auto: bool
    interval: str
    replicates: int
    diagnostics: bool | None
    method: str
    chains: int
    draws: int
    level: float
    seed: int


def _refuse(given: Mapping[str, object], reason: str) -> None:
    for option, value in given.items():
        if value is not None and value is not False:
            raise InputError(f"{option} {reason}")


def read_options(
    model: Specification,
    *,
    auto: bool,
    select: str | None,
    criterion: str | None,
    max_order: int | None,
    directed: bool,
    interval: str | None,
    replicates: int | None,
    diagnostics: bool | None,
    method: str,
    chains: int | None,
    draws: int | None,
    level: float,
    seed: int,
) -> Options:
    method = options.check_choice("--method", method, ("mle", "nuts"))
    is_given = model.terms or model.heterogeneity or model.classes > 1 or method == "nuts"
    select = options.check_choice("--select", select or ("none" if is_given else "accelerated"), SEARCHES)
    if method == "nuts":
        choosing = {f"--select {select}": select != "none", "--absorbing auto": auto}
        _refuse(
            choosing, "cannot go with --method nuts, which samples one given model. Choose it by mle first."
        )
        intervals = {"--interval": interval, "--replicates": replicates}
        _refuse(intervals, "is for --method mle; with nuts the interval is the posterior's. Leave it out.")
        bounded = {"--heterogeneity chao": model.heterogeneity == "chao"}
        _refuse(bounded, "gives a lower bound, which has no posterior. Use --method mle, or darroch.")
    else:
        _refuse({"--chains": chains, "--draws": draws}, "is for --method nuts. Add that, or leave it out.")
    scope = _scope(model, select, criterion, max_order, directed)

    # Two lists leave no term to choose.
    has_choice = auto or (select != "none" and len(model.used) > 2)
    usual = "posterior" if method == "nuts" else "bootstrap" if has_choice or replicates else "profile"
    if interval is not None:
        usual = options.check_choice("--interval", interval, ("profile", "bootstrap", "none"))
    if usual != "bootstrap":
        _refuse({"--replicates": replicates}, "is for --interval bootstrap. Leave one of them out.")
    replicates = REPLICATES if replicates is None else replicates
    return Options(
        select,
        options.check_choice("--criterion", criterion or "aic", ("aic", "bic")),
        scope,
        auto,
        usual,
        options.check_count("--replicates", replicates, 2, options.MAX_REPLICATES),
        diagnostics,
        method,
        *options.check_sampling(
            options.CHAINS if chains is None else chains, options.DRAWS if draws is None else draws
        ),
        options.check_level(level),
        options.check_seed(seed),
    )


def _scope(
    model: Specification, select: str, criterion: str | None, max_order: int | None, directed: bool
) -> Scope:
    if select == "none":
        searching = {"--criterion": criterion, "--max-order": max_order, "--directed": directed}
        _refuse(searching, "guides a search, and none is run. Add --select accelerated, or leave it out.")
        return Scope()
    order = options.check_count("--max-order", 2 if max_order is None else max_order, 1, MAX_LISTS)
    if select == "threshold":
        beyond = {"--max-order": order != 2, "--directed": directed}
        _refuse(beyond, "cannot go with --select threshold, which tests pairs' overlaps. Use another search.")
    if directed and not model.is_chain:
        raise InputError("--directed needs time, which a log-linear model lacks. Use --model ctmc.")
    return Scope(order, bool(directed))
