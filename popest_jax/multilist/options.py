"""How a model is chosen and its uncertainty measured: the defaults, and the options that clash."""

import dataclasses
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Literal

from popest_jax import options
from popest_jax.errors import InputError
from popest_jax.multilist.models.base import Model
from popest_jax.multilist.models.classes import MAX_LATENT_CLASSES
from popest_jax.multilist.models.specification import MAX_MODEL_LISTS
from popest_jax.options import check_choice, check_count, refuse

_REPLICATES = 1000
_SELECTIONS = ("auto", "none", "forward", "backward", "both", "accelerated", "threshold", "all")

Route = Literal["laplace", "search", "classes"]
Scheduler = str | Executor | None

_OF_A_SEARCH = ("criterion", "max_order", "directed", "replicates")
_OF_A_MODEL = ("term", "heterogeneity", "absorbing", "ordered", "window", "exposure")
_OF_A_REGRESSION = ("covariates", "pool", "unknown")


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked options.

    Attributes:
        route: "laplace" is Laplace's method, for `auto` and for covariates, pooling and unknown values.
            "search" is maximum likelihood under a given or a chosen model, and "classes" the latent classes.
        choose_absorbing: whether the data choose the absorbing list.
        diagnostics: None runs those that are quick.
        is_any_model: whether nothing was said of the model, so that the quicker may stand in for the other.
    """

    route: Route
    select: str
    criterion: str
    max_order: int
    directed: bool
    choose_absorbing: bool
    interval: str
    replicates: int
    diagnostics: bool | None
    method: str
    chains: int
    draws: int
    latent_classes: int
    pool: bool
    level: float
    seed: int
    is_any_model: bool


def _named(given: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {f"--{name.replace('_', '-')}": given[name] for name in names if name in given}


def default_select(given: Mapping[str, Any], models: Sequence[Model]) -> str:
    """`given` holds the keywords of `fit` that differ from doing nothing."""
    if "select" in given:
        return check_choice("--select", given["select"], _SELECTIONS)
    if (
        _named(given, ("term", "heterogeneity", "classes"))
        or _method(given) == "nuts"
        or models[0].parameters
    ):
        return "none"
    is_search = _named(given, _OF_A_SEARCH) or _interval(given) not in (None, "none")
    return "accelerated" if is_search and not _named(given, _OF_A_REGRESSION) else "auto"


def _method(given: Mapping[str, Any]) -> str | None:
    return check_choice("--method", given["method"], ("mle", "nuts")) if "method" in given else None


def _interval(given: Mapping[str, Any]) -> str | None:
    kinds = ("profile", "bootstrap", "none")
    return check_choice("--interval", given["interval"], kinds) if "interval" in given else None


def _has_latent_classes(given: Mapping[str, Any], models: Sequence[Model]) -> bool:
    """Classes of independent lists, with nothing else asked, each have their own probability on each list."""
    others = _named(given, ("select", *_OF_A_SEARCH, *_OF_A_MODEL, "covariates", "pool"))
    is_plain = len(models) == 1 and not models[0].parameters and _interval(given) in (None, "none")
    return "classes" in given and is_plain and not others and _method(given) != "mle"


def read_options(
    given: Mapping[str, Any], models: Sequence[Model], n_lists: int, is_complete: bool, choose_absorbing: bool
) -> Options:
    """`is_complete` says whether everyone's stratum and covariates are known."""
    select, method, classes = default_select(given, models), _method(given) or "mle", 0
    interval = _interval(given)
    if "by" not in given:
        refuse(_named(given, ("pool", "scheduler")), "is for strata, and there is no --by")
    route: Route = "search"
    if _has_latent_classes(given, models):
        route, method = "classes", "nuts"
        classes = check_count("--classes", given["classes"], 2, MAX_LATENT_CLASSES)
        if not is_complete:
            raise InputError(
                "Some people's stratum is unknown, which --classes cannot share out. Leave it out, or --by."
            )
    elif select == "auto" or _named(given, _OF_A_REGRESSION[:2]) or not is_complete:
        route = "laplace"
        _check_laplace(given, select, interval)
    elif method == "nuts":
        choosing = {f"--select {select}": select != "none", "--absorbing auto": choose_absorbing}
        refuse(choosing, "cannot go with --method nuts, which samples one given model")
        refuse(_named(given, ("interval", "replicates")), "is for --method mle; nuts gives its own interval")
        is_bound = str(given.get("heterogeneity")).lower() == "chao"
        refuse({"--heterogeneity chao": is_bound}, "gives a lower bound, which has no posterior to sample")
        refuse({"A second --model": len(models) > 1}, "cannot go with --method nuts, which samples one")
    if method != "nuts":
        refuse(_named(given, ("chains", "draws")), "is for --method nuts")

    # Two lists leave no term to choose.
    has_choice = choose_absorbing or (select != "none" and n_lists > 2)
    usual = "bootstrap" if has_choice or "replicates" in given else "profile"
    interval = interval or ("posterior" if method == "nuts" else "laplace" if route == "laplace" else usual)
    if interval != "bootstrap":
        refuse(_named(given, ["replicates"]), "is for --interval bootstrap")
    return Options(
        route,
        select,
        check_choice("--criterion", given.get("criterion", "aic"), ("aic", "bic")),
        _max_order(given, select, models),
        "directed" in given,
        choose_absorbing,
        interval,
        check_count("--replicates", given.get("replicates", _REPLICATES), 2, options.MAX_REPLICATES),
        given.get("diagnostics"),
        method,
        *options.check_sampling(given.get("chains", options.CHAINS), given.get("draws", options.DRAWS)),
        classes,
        "pool" in given,
        options.check_level(given["level"]),
        options.check_seed(given["seed"]),
        not _named(given, ("model", *_OF_A_MODEL)),
    )


def _check_laplace(given: Mapping[str, Any], select: str, interval: str | None) -> None:
    needs = _named(given, _OF_A_REGRESSION[:2])
    subject = "--select auto" if select == "auto" and not needs else next(iter(needs), "an unknown stratum")
    clashing = {
        f"--select {select}": select not in ("auto", "none"),
        f"--interval {interval}": interval not in (None, "none"),
        "--method nuts": _method(given) == "nuts",
    }
    clashing |= _named(given, (*_OF_A_SEARCH, "heterogeneity", "classes"))
    refuse(clashing, f"cannot go with {subject}")


def _max_order(given: Mapping[str, Any], select: str, models: Sequence[Model]) -> int:
    if select in ("none", "auto"):
        refuse(_named(given, _OF_A_SEARCH[:3]), "guides a search (see --select), and none is run")
        return 1
    order = check_count("--max-order", given.get("max_order", 2), 1, MAX_MODEL_LISTS)
    if select == "threshold":
        beyond = {"--max-order": order != 2, "--directed": given.get("directed")}
        refuse(beyond, "cannot go with --select threshold, which tests pairs' overlaps")
    if "directed" in given and not any(model.in_time for model in models):
        raise InputError("--directed needs time, which a log-linear model lacks. Use --model ctmc.")
    return order
