"""Results as HTML: a self-contained page, and a fragment for notebooks."""

import base64
import functools
from typing import TYPE_CHECKING

from popest_jax.results import plotting, strict_json, text
from popest_jax.results.record import Record

if TYPE_CHECKING:
    import jinja2


@functools.cache
def _template(name: str) -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("popest_jax.results"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name, globals={"text": text})


def render_page(result: Record) -> str:
    """The report, with its plots inside it."""
    images = {name: base64.b64encode(plotting.to_png(plot)).decode() for name, plot in result.plots.items()}
    provenance = strict_json.dumps(result.provenance)
    return _template("page.html").render(result=result, images=images, provenance=provenance)


def render_fragment(result: Record) -> str:
    """What a notebook shows."""
    return _template("fragment.html").render(result=result)
