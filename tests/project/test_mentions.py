"""The macros, vars and variables that a piece of code could reach."""

import pytest

from runner.project.mentions import MARKED, Mentions

MACROS = {"outer": "{{ inner() }} {{ outer() }}", "duckdb__inner": "{{ var('vat') }} {{ target.name }}", "apart": "1"}
VARS = {"vat": "{{ env_var('RATE') }}", "files": "['gs://in/a.done']"}


def of(text, macros=None, variables=None):
    return Mentions((MACROS | (macros or {})).items(), (VARS | (variables or {})).items(), "gs://in/a.done").of(text)


def test_names_are_followed_through_dispatch_cycles_and_vars():
    text = "{% if execute %}{{ outer() }}{% endif %}"
    found = of(text)
    assert (found.strings, found.signals) == ({"vat", "RATE"}, {"target"})
    assert of(text, {"duckdb__inner": MACROS["duckdb__inner"] + " + 1"}).macros != found.macros
    assert of(text, variables={"vat": "25"}).vars != found.vars
    assert of(text, {"apart": "2"}, {"files": "[]"}) == found


@pytest.mark.parametrize(
    ("text", "signals"),
    [
        ("env_var('A')", set()),
        ("env_var( \"A\" , 'b')", set()),
        (r"env_var(\'A\')", set()),
        ("env_var('DBT_' ~ name)", {"env_var"}),
        ("env_var(name | upper)", {"env_var"}),
        ("var('files')", {MARKED}),
        ("var(name)", {"var", MARKED}),
    ],
)
def test_a_computed_name_could_be_any(text, signals):
    assert of(text).signals == signals
