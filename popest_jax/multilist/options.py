"""How a model is chosen and its uncertainty measured: the defaults, and the options that clash."""

import dataclasses

from popest_jax import options
from popest_jax.errors import InputError
from popest_jax.multilist.data.patterns import MAX_LISTS
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.solvers.problem import Scope
from popest_jax.options import refuse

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
    is_given = (
        model.terms
        or model.heterogeneity
        or model.classes > 1
        or model.equations.parameters
        or method == "nuts"
    )
    select = options.check_choice("--select", select or ("none" if is_given else "accelerated"), SEARCHES)
    if method == "nuts":
        choosing = {f"--select {select}": select != "none", "--absorbing auto": auto}
        refuse(choosing, "cannot go with --method nuts, which samples one given model")
        intervals = {"--interval": interval, "--replicates": replicates}
        refuse(intervals, "is for --method mle; with nuts the interval is the posterior's")
        bounded = {"--heterogeneity chao": model.heterogeneity == "chao"}
        refuse(bounded, "gives a lower bound, which has no posterior, so it needs --method mle")
    else:
        refuse({"--chains": chains, "--draws": draws}, "is for --method nuts")
    scope = _scope(model, select, criterion, max_order, directed)

    # Two lists leave no term to choose.
    has_choice = auto or (select != "none" and len(model.used) > 2)
    usual = "posterior" if method == "nuts" else "bootstrap" if has_choice or replicates else "profile"
    if interval is not None:
        usual = options.check_choice("--interval", interval, ("profile", "bootstrap", "none"))
    if usual != "bootstrap":
        refuse({"--replicates": replicates}, "is for --interval bootstrap")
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
        refuse(searching, "guides a search, such as --select accelerated, and none is run")
        return Scope()
    order = options.check_count("--max-order", 2 if max_order is None else max_order, 1, MAX_LISTS)
    if select == "threshold":
        beyond = {"--max-order": order != 2, "--directed": directed}
        refuse(beyond, "cannot go with --select threshold, which tests pairs' overlaps")
    if directed and not model.in_time:
        raise InputError("--directed needs time, which a log-linear model lacks. Use --model ctmc.")
    return Scope(order, bool(directed))
