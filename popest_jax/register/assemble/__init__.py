"""From an office's own files to a panel of person-years and a starting spec.

`sources` reads SOURCES.toml, `records` reads the files that it names, `linking` joins them on disk,
`residence` works out who is listed in each year, and `panel` runs those steps. `office` goes the other way.
"""

from popest_jax.register.assemble.office import write_office_files
from popest_jax.register.assemble.panel import assemble
from popest_jax.register.assemble.summary import Assembly

__all__ = ["Assembly", "assemble", "write_office_files"]
