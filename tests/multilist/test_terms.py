from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from popest_jax import InputError, PopestError
from popest_jax.multilist.models.specification import specify
from popest_jax.multilist.models.terms import (
    Term,
    Window,
    parse_orders,
    parse_term,
    parse_terms,
    parse_windows,
)

LISTS = ("A", "B", "needle exchange", "x:y", "p,q", "=1+1")
PIECES = st.sampled_from([*LISTS, ":", "->", "*", ",", "=", " ", "0", "0.5", "1", "nan", "-", "1e999"])
TEXTS = st.lists(PIECES, max_size=7).map("".join) | st.text(max_size=12)
VALUES = st.recursive(
    TEXTS | st.none() | st.floats() | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=6,
)


def test_terms_are_read_in_the_order_of_the_lists():
    assert parse_term("b : a", LISTS) == Term(("A", "B"))
    assert parse_term("x:y:Needle_Exchange", LISTS) == Term(("needle exchange", "x:y"))
    assert parse_term("x:y->A", LISTS) == Term(("x:y", "A"), directed=True)
    assert parse_term(("B", "A"), LISTS) == Term(("A", "B"))


def test_orders_are_closed_under_transitivity():
    assert parse_orders("A,B,p,q", LISTS) == (("A", "B"), ("A", "p,q"), ("B", "p,q"))
    assert parse_orders(("A", "B"), LISTS) == parse_orders([("A", "B")], LISTS) == (("A", "B"),)


def test_windows_come_as_text_or_as_a_mapping():
    assert parse_windows("=1+1=0,0.5", LISTS) == (Window("=1+1", 0, 0.5),)
    assert parse_windows({"a": (0.25, 1)}, LISTS) == (Window("A", 0.25, 1),)


@pytest.mark.parametrize("text", ["A", "A:A", "A:", "A*B", "A->B->x:y", "A:B->x:y", ""])
def test_malformed_terms_are_refused(text):
    with pytest.raises(InputError):
        parse_term(text, LISTS)


def test_an_ambiguous_term_is_refused():
    with pytest.raises(InputError, match="two ways"):
        parse_term("a:b:c", ("a", "b", "c", "a:b"))


@given(st.lists(st.sampled_from(LISTS), min_size=2, max_size=4, unique=True), st.booleans())
def test_a_printed_term_reads_back(names, directed):
    term = Term(tuple(names[:2]), True) if directed else Term(tuple(sorted(names, key=LISTS.index)))
    assert parse_term(str(term), LISTS) == term


@pytest.mark.parametrize("option", ["term", "ordered", "window", "absorbing"])
@given(value=VALUES)
def test_any_option_gives_a_model_or_a_known_error(option, value):
    with suppress(PopestError):
        model = specify("ctmc", LISTS, **{option: value})
        named = [name for term in model.terms for name in term.lists] + [part.name for part in model.windows]
        assert set(named) | set(model.absorbing) | set(sum(model.ordered, ())) <= set(LISTS)


def test_a_star_brings_in_the_terms_below_it_as_in_r():
    terms = parse_terms(["C * A * B", "B*D", "A:B"], list("ABCD"))
    assert list(map(str, terms)) == ["A:B", "A:C", "B:C", "A:B:C", "B:D"]
