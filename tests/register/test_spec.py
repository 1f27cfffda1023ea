"""A spec is data: any text gives a spec or a message, and none runs code."""

import contextlib

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from popest_jax import InputError, PopestError, register
from popest_jax.formulas.parsing import parse_formula
from popest_jax.tables import read_table
from tests.register.conftest import structure_of

PARTS = "x g year + - * : / ( ) ( ) [ ] , ~ 0 1 2 2.5 1e999 ** ^ "
PARTS += "bands( C( log( I( sqrt( == < & [1,2] 'a' ` | { } . __import__ _"
formulas = st.lists(st.sampled_from(PARTS.split()), max_size=9).map(" ".join) | st.text(max_size=20)
names = st.sampled_from(["a", "b", "a:b", "all", "stock", "cjs", "death", "survival", "~ x", ""])
values = st.recursive(
    names | st.integers(-2, 3) | st.booleans() | st.floats() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=2),
    max_leaves=4,
)
TABLE = read_table(
    pd.DataFrame(
        {
            "id": [1, 1, 1, 2, 2],
            "year": [1, 2, 3, 2, 3],
            "a": [0, 1, 0, 1, 1],
            "x": [0, 1.5, 2, 3, 4],
            "g": list("aaabb"),
        }
    )
)


@given(formulas)
def test_any_formula_gives_columns_or_a_message(text):
    with contextlib.suppress(PopestError):
        spec = register.Spec(registers=["a"], formulas={"emigration": text})
        assert structure_of(TABLE, spec).names


@given(
    st.dictionaries(
        st.sampled_from([*register.Spec.__dataclass_fields__, "format", "other"]), values, max_size=3
    )
)
def test_any_keys_give_a_spec_that_survives_toml_or_a_message(tmp_path_factory, keys):
    try:
        spec = register.Spec.from_dict({"registers": ["a", "b"]} | keys)
    except InputError:
        return
    path = tmp_path_factory.getbasetemp() / "spec.toml"
    path.write_text(spec.to_toml())
    assert register.Spec.from_toml(path) == spec


@given(st.binary(max_size=60) | st.text(max_size=60).map(lambda text: f"model = 'cjs'\n{text}".encode()))
def test_any_file_gives_a_spec_or_a_message(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "spec.toml"
    path.write_bytes(content)
    with contextlib.suppress(InputError):
        assert register.Spec.from_toml(path).model == "cjs"


@pytest.mark.parametrize(
    "formula",
    [
        "~ open('{path}', 'w')",
        "~ I(open('{path}', 'w'))",
        "~ {{open('{path}', 'w')}}",
        "~ bands(x, [open('{path}', 'w')])",
        "~ C(x, contrasts=open('{path}', 'w'))",
        "~ np.log(x)",
        "~ log(x)(x)",
        "~ I((lambda: x)())",
        "~ " + " * ".join(f"x{k}" for k in range(40)),
    ],
)
def test_formulas_never_run_code(formula, tmp_path):
    with pytest.raises(InputError):
        parse_formula(formula.format(path=(tmp_path / "made").as_posix()))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('regsters = ["a"]', "Did you mean 'registers'"),
        ('registers = ["job"]\nfalse_positives = ["jobs"]', "Did you mean 'job'"),
        ('registers = ["a"]\n[formulas]\nsurvival = "~ x"', "needs a death column"),
        ('registers = ["a"]\n[formulas]\nclasses = 2', "above the first"),
        ('registers = ["a"]\nhistory = "ch"', "does not apply"),
        ('model = "cjs"\n[formulas]\nmovement = "~ 1"', "Unknown formula"),
        ('registers = ["a"]\n[formulas]\nregisters = "~ bands(x, [3, 1])"', "rising cuts"),
        ("registers = [a]", "not valid TOML"),
        ("format = 2", "format = 1"),
        ("", "registers must name"),
    ],
)
def test_bad_specs_name_the_cause(tmp_path, text, message):
    (tmp_path / "spec.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        register.build(TABLE, tmp_path / "spec.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_spec_saved_on_windows(tmp_path, encoding):
    (tmp_path / "spec.toml").write_bytes('registers = ["lön"]\r\nclasses = 2\r\n'.encode(encoding))
    assert register.Spec.from_toml(tmp_path / "spec.toml") == register.Spec(registers=["lön"], classes=2)
