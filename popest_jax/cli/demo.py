"""The `popest demo` command."""

import importlib

from popest_jax.cli import common
from popest_jax.options import SEED

_FAMILIES = ("multilist", "epidemic", "register")


def demo(
    as_json: common.Json = False,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    seed: common.Seed = SEED,
) -> None:
    """Simulate and fit all three families, and show the estimates beside the truth."""
    from popest_jax.results import check_folder
    from popest_jax.results.strict_json import dumps
    from popest_jax.results.text import render_table

    for family in _FAMILIES:
        check_folder(out and out / family, (), overwrite=overwrite)
    common.use_compilation_cache()
    printed = {}
    for family in _FAMILIES:
        story, result, comparison = importlib.import_module(f"popest_jax.{family}.demo").run(seed)
        if as_json:
            printed[family] = result.to_dict() | {"truth": comparison}
        else:
            print(f"== {family} ==\n{story}\n\n{result.headline}\n\n{render_table(comparison)}\n", flush=True)
        result.write(out and out / family, overwrite)
    if as_json:
        print(dumps(printed))
    elif out is not None:
        print(f"Each family's report.html is under {out}.")
