"""A spec, a saved model and a checkpoint folder of format 1, as release 0.1.0 wrote them."""

import shutil
from pathlib import Path

import pandas as pd

from popest_jax import register

STORED = Path(__file__).parent / "format1"
DATA = STORED / "data.csv.gz"


def assert_as_stored(table, name):
    stored = pd.read_csv(STORED / name)
    pd.testing.assert_frame_equal(table[stored.columns], stored, rtol=1e-5, atol=1e-7, check_dtype=False)


def test_a_saved_model_applies_as_before():
    assert_as_stored(register.apply(DATA, STORED / "model.json").tables["population"], "applied.csv")


def test_a_checkpoint_folder_continues_to_the_same_answer(tmp_path):
    folder = shutil.copytree(STORED / "checkpoints", tmp_path / "checkpoints")
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    result = register.fit(DATA, STORED / "spec.toml", select="none", replicates=20, out=tmp_path)
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before
    assert_as_stored(result.summary().reset_index(), "estimates.csv")
    assert_as_stored(result.tables["population"], "population.csv")
