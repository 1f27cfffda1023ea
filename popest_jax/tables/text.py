"""Open delimited text, gzipped or not, and the input files of MARK and E-SURGE."""

import csv
import gzip
import io
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from popest_jax.errors import InputError
from popest_jax.files import decode
from popest_jax.tables import layout, limits
from popest_jax.tables.layout import Grid

_BLOCK_BYTES, _THREADS = 2**23, 4
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\s*?[\r\n]', re.IGNORECASE)
_ESURGE_HEADER = re.compile(r"(?:^|[\r\n]|\*/)[ \t]*H:\S*[ \t]+(?:H|S):")
_MARK_COMMENT = re.compile(r"/\*(.*?)\*/", re.DOTALL)


def _content(path: Path) -> bytes:
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    try:
        with gzip.open(path) as stream:
            # Measured before it is held, since a small archive can expand past any memory.
            limits.check_size(path.name, stream.seek(limits.MAX_FILE_BYTES + 1))
            stream.seek(0)
            return stream.read()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path.name} is not a complete gzip file ({error}). Save it again.") from error


def _utf8(path: Path, encoding: str | None) -> bytes:
    content = decode(_content(path), encoding, path.name).encode()
    if b"\0" in content:
        raise InputError(
            f"{path.name} is not text, or is UTF-16 with no mark. Save it as CSV, .xlsx, .parquet, .dta or "
            ".sas7bdat, or give --encoding utf-16-le."
        )
    return content


def read_delimited(path: Path, encoding: str | None) -> Grid:
    """A file whose cells are separated by commas, semicolons, tabs, bars or spaces."""
    content = _utf8(path, encoding)
    start = content[: 2**20].decode(errors="ignore")
    if _ESURGE_HEADER.search(start[: 2**16]):
        return _read_headed(content.decode(), path.name)
    hint = _SEPARATOR_HINT.match(start)
    try:
        separator = hint[1] if hint else layout.find_separator(start)
        rows = layout.split_sample(start, separator)
        if hint:
            rows[0] = []
        if not any(any(row) for row in rows):
            raise InputError(f"{path.name} is empty. It needs a header and at least one row.")
        header, first = layout.find_header(rows)
        width = max(len(row) for row in rows[first - (header is not None) :])
        limits.check_width(path.name, width)
        body = _parse_in_blocks(content, separator, width, first)
    except (csv.Error, pd.errors.ParserError) as error:
        if "out of memory" in str(error):
            raise MemoryError from error
        raise InputError(
            f"{path.name} is not a regular table ({str(error).split('error: ')[-1].strip()}). "
            "Look for a stray separator or quotation mark."
        ) from error
    body.index = pd.RangeIndex(first + 1, first + 1 + len(body))
    if b'"' in content:
        _refuse_swallowed_rows(body, separator, path.name)
    return Grid(body, header, "." if separator == "," else None)


def _parse(block: bytes, separator: str, width: int, skipped: int) -> pd.DataFrame:
    # pandas turns categories into numbers when it can, and `012` must stay text: end on a row of words.
    ending = b"\n" * (not block.endswith(b"\n")) + separator.join(["end"] * width).encode()
    # Categories keep a register of millions of rows small, and let each spelling be parsed once.
    return pd.read_csv(
        io.BytesIO(block + ending),
        sep=separator,
        header=None,
        names=range(width),
        skiprows=skipped,
        index_col=False,
        dtype="category",
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        low_memory=len(block) > 4 * _BLOCK_BYTES,
    ).iloc[:-1]


def _parse_in_blocks(content: bytes, separator: str, width: int, skipped: int) -> pd.DataFrame:
    """Blocks of whole lines are parsed side by side."""
    cuts = [content.find(b"\n", place) + 1 for place in range(_BLOCK_BYTES, len(content), _BLOCK_BYTES)]
    edges = sorted({0, *cuts, len(content)})

    def parse(start: int, end: int) -> pd.DataFrame:
        if not start:
            return _parse(content[:end], separator, width, skipped)
        # pandas would cut a first row that is too long, where it refuses any other.
        return _parse((separator * (width - 1) + "\n").encode() + content[start:end], separator, width, 0)[1:]

    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            blocks = list(pool.map(parse, edges, edges[1:]))
        except pd.errors.ParserError:
            # A cut may have fallen between quotation marks. If the file is at fault, this names the line.
            return _parse(content, separator, width, skipped)
        columns = pool.map(_joined, ([block[name] for block in blocks] for name in blocks[0]))
        return pd.DataFrame(dict(enumerate(columns)), copy=False)


def _joined(parts: list[pd.Series]) -> pd.Categorical:
    """Like pandas's `union_categoricals`, which is several times slower on a column of ids."""
    first, *others = (part.cat.categories for part in parts)
    recode, spellings = pd.factorize(first.append(others))
    recodes = np.split(
        recode.astype(np.min_scalar_type(-len(spellings))), np.cumsum([len(first), *map(len, others)])
    )
    codes = [own.take(part.cat.codes) for own, part in zip(recodes, parts, strict=False)]
    return pd.Categorical.from_codes(np.concatenate(codes), spellings, validate=False)


def _refuse_swallowed_rows(body: pd.DataFrame, separator: str, name: str) -> None:
    """Two stray quotation marks make one cell of all the rows between them."""
    for column, (_, cells) in enumerate(body.items()):
        spellings = cells.cat.categories
        for cell in spellings[spellings.str.contains("[\r\n]")]:
            lines = re.split(r"\r\n?|\n", cell)
            if (
                lines[0].count(separator) >= body.shape[1] - 1 - column
                and lines[-1].count(separator) >= column
            ):
                raise InputError(
                    f"{name}: a quotation mark in row {(cells == cell).idxmax()}, column "
                    f"{column + 1}, makes one cell of the rows that follow. Remove the stray marks, and "
                    "write out what a ditto mark stands for."
                )


def read_mark(path: Path, encoding: str | None) -> Grid:
    """MARK's records: a history, the numbers that follow it, and a semicolon. Comments may be ids."""
    rows, labels = _records(_utf8(path, encoding).decode(), path.name)
    header = ["ch", *layout.numbered(rows.shape[1])[1:]]
    if all(labels) and len(set(labels)) == len(labels):
        header, rows[len(header)] = [*header, "id"], labels
    return Grid(rows.astype("category"), header, ".")


def _read_headed(text: str, name: str) -> Grid:
    """E-SURGE's headed format, in which every occasion may be named just `H:`."""
    rows, _ = _records(text, name)
    names = list(rows.iloc[0])
    header = [f"{label}{place + 1}" if names.count(label) > 1 else label for place, label in enumerate(names)]
    return Grid(rows.iloc[1:].astype("category"), header, ".")


def _records(text: str, name: str) -> tuple[pd.DataFrame, list[str]]:
    """The fields of each record, indexed by line, and the /* comment */ on its line."""
    # A comment over several lines leaves its line ends behind, so that messages give the right line.
    text = _MARK_COMMENT.sub(lambda found: "".join(re.findall("[\r\n]", found[0])) or found[0], text)
    rows, lines, labels = [], [], []
    for number, line in enumerate(text.splitlines(), start=1):
        for record in filter(str.strip, _MARK_COMMENT.sub(" ", line).split(";")):
            rows.append(record.split())
            lines.append(number)
            labels.append(" ".join(_MARK_COMMENT.findall(line)).strip())
    if not rows:
        raise InputError(f"{name} is empty. It needs at least one history.")
    if odd := [line for line, row in zip(lines, rows, strict=True) if len(row) != len(rows[0])]:
        raise InputError(
            f"{name}: line {odd[0]} does not have the {len(rows[0])} fields of line {lines[0]}. "
            "Each record is a history, its counts and any covariates. Put remarks between /* and */."
        )
    limits.check_width(name, len(rows[0]))
    return pd.DataFrame(rows, lines), labels
