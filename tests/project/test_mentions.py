"""The macros and vars that a piece of code could reach."""

import pytest

from runner.project.mentions import Macro, Mentions, may_read_triggers

MACROS = {"outer": "{{ inner() }} {{ outer() }}", "duckdb__inner": "{{ var('vat') }} {{ target.name }}", "apart": "1"}
VARS = {"vat": "{{ env_var('RATE') }}", "files": "{{ env_var('DBT_RUN_TRIGGERS') }}"}
MENTIONS = Mentions(map(Macro, MACROS, MACROS.values()), VARS.items())


def test_names_are_followed_through_dispatch_cycles_and_vars():
    assert MENTIONS.reached_by("{% if execute %}{{ outer() }}{% endif %}") == ["$vat", "inner", "outer"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("env_var('A')", False),
        ("env_var( \"A\" , 'b')", False),
        (r"env_var(\'A\')", False),
        ("env_var('DBT_' ~ name)", True),
        ("env_var(name | upper)", True),
        ("var('files')", True),
        ("var(name)", True),
    ],
)
def test_a_computed_name_could_be_any(text, expected):
    assert may_read_triggers(MENTIONS.code_reached_by(text)) is expected


def test_a_packages_macro_reaches_another_packages_only_through_its_name():
    macros = [
        Macro("star", "{{ columns() }} {{ dates.today() }} {{ ours() }}", "utils"),
        *(Macro(name, f"of {package}", package) for name, package in [("columns", "watch"), ("today", "dates")]),
        Macro("ours", "of the project"),
    ]
    assert Mentions(macros, ()).reached_by("{{ utils.star() }}") == ["ours", "star", "today"]
