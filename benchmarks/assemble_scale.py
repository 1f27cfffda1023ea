"""Time and peak memory of `assemble`: `python -m benchmarks.assemble_scale [ROWS ...]`.

There is one person for every 16 rows, with a text id, over 14 years. The rows are in no order, and are split
evenly among three Parquet folders and one CSV file.
"""

import json
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import tomli_w
from pyarrow import csv, parquet

from benchmarks.harness import describe_machine, time_command

YEARS = range(2005, 2019)
COMMAND = (
    "import json, sys; from popest_jax.register.assemble import assemble; "
    "print(json.dumps(assemble(*sys.argv[1:]).to_dict()))"
)


def write_files(folder: Path, rows: int) -> Path:
    rng, people = np.random.default_rng(0), rows // 16

    def ids(numbers: np.ndarray) -> pa.Array:
        return pa.array(190_000_000_000 + 7919 * numbers).cast(pa.string())

    def dates(low: int, high: int, size: int, empty: float = 0.0) -> pa.Array:
        days = rng.integers(365 * (low - 1970), 365 * (high - 1970), size).astype("datetime64[D]")
        return pa.array(days, mask=rng.random(size) < empty)

    population = {
        "id": ids(rng.permutation(people)),
        "born": dates(1930, 1990, people),
        "came": dates(1991, 2012, people, 0.5),
        "left": dates(2013, 2019, people, 0.9),
        "town": rng.integers(290, size=people),
    }
    csv.write_csv(pa.table(population), folder / "population.csv")
    size = rows // 4 // len(YEARS)
    # One id in 500 is not in the population.
    visits = (
        {"id": ids(rng.integers(1.002 * people, size=size)), "on": dates(y, y + 1, size)} for y in YEARS
    )
    with csv.CSVWriter(folder / "care.csv", pa.schema({"id": pa.string(), "on": pa.date32()})) as writer:
        for part in visits:
            writer.write_table(pa.table(part))
    registers = {"care": {"file": "care.csv", "date": "on"}}
    for name in ("job", "benefits", "studies"):
        (folder / name).mkdir()
        registers[name] = {"file": name, "amount": "amount"}
        for year in YEARS:
            part = {"id": ids(rng.integers(people, size=size)), "amount": rng.integers(1, 10**6, size) / 10}
            parquet.write_table(pa.table(part), folder / name / f"{year}.parquet", use_dictionary=False)
    columns = {"birth": "born", "arrival": "came", "departure": "left", "covariates": ["town"]}
    sources = {
        "years": [YEARS[0], YEARS[-1]],
        "population": {"file": "population.csv", **columns},
        "registers": registers,
    }
    (folder / "sources.toml").write_text(tomli_w.dumps(sources))
    return folder / "sources.toml"


def main(sizes: list[int]) -> None:
    print(describe_machine())
    for rows in sizes:
        with tempfile.TemporaryDirectory() as name:
            sources, before = write_files(Path(name), rows), resource.getrusage(resource.RUSAGE_CHILDREN)
            done = time_command([sys.executable, "-c", COMMAND, sources, Path(name) / "out"])
        cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
        print(json.loads(done.output)["headline"])
        print(f"{rows:,} rows: {done.seconds:.0f} s, {cpu:.0f} s of CPU, {done.peak_bytes / 2**30:.2f} GiB")


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [100_000_000])
