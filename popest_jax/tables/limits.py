"""How large an input may be."""

from popest_jax.errors import InputError

MAX_FILE_BYTES = 8 * 2**30
MAX_COLUMNS = 2000


def check_size(name: str, size: int) -> None:
    """Refuse a file of more bytes than the limit."""
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{name} holds more than the limit of {MAX_FILE_BYTES // 2**30} GiB. "
            "Save it as Parquet, with only the columns that the model uses."
        )


def check_width(name: str, width: int) -> None:
    """Refuse a table of more columns than the limit."""
    if width > MAX_COLUMNS:
        raise InputError(f"{name} has {width:,} columns; the limit is {MAX_COLUMNS:,}. Keep those you need.")
