"""Results as HTML: a self-contained page, and a fragment for notebooks."""

import base64
import functools
from typing import TYPE_CHECKING

import jinja2

from popest_jax.results import plotting, strict_json, text

if TYPE_CHECKING:
    from popest_jax.results.result import Result


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("popest_jax.results"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(text=text)  # pyright: ignore[reportArgumentType]
    return environment


def render_page(result: "Result") -> str:
    images = {name: base64.b64encode(plotting.to_png(plot)).decode() for name, plot in result.plots.items()}
    provenance = strict_json.dumps(result.provenance)
    return (
        _environment().get_template("page.html").render(result=result, images=images, provenance=provenance)
    )


def render_fragment(result: "Result") -> str:
    return _environment().get_template("fragment.html").render(result=result)
