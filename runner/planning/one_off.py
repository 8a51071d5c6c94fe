"""What a run's one-off vars and backfill window reach, by words, so that it can be refused before it begins."""

import re
import shlex
from collections.abc import Collection, Mapping

from runner.outcome import Refused
from runner.phrases import some
from runner.project.fingerprint import env_names_in
from runner.project.plan import Selection, display_name
from runner.sql.templates import JINJA_COMMENT

_WITH_FLAGS = "With this run's --full-refresh or window, "
_DRAINS = "Building {} empties or marks its input, so this run could use up rows that another is to load"
_BY_NAME = re.compile(r"""\b(?:var|has_var)\s*\(\s*(?:var_name\s*=\s*)?\\*['"]([^'"\\]+)\\*['"]\s*(?=[,)])""")
# A computed name, `var` passed on as a value, or all of the run's vars at once.
_ANY = re.compile(
    r"""(?:(?<![.\w])|has_|builtins\.|context\.)var\s*\(|=\s*var\s*-?%\}|\{[{%][^{}]*?[(,=\[:]\s*var\s*[,)\]}]|\[\\*['"]var\\*['"]\]"""
    r"""|\binvocation_args_dict\W{1,4}(?:get\W{1,4})?vars\b|\bflags\.VARS\b"""
)
_WINDOW = re.compile(r"(?i)event_time_(start|end)")
_FLAGS = re.compile(r"\b(flags|invocation_args_dict|env_var)\b")
# In small letters it is also a config, and a value that loaders write.
_REFRESH = re.compile(
    r"(?s)FULL_REFRESH|should_full_refresh|\bflags\W{1,3}full_refresh"
    r"|\A(?=.*\binvocation_args_dict\b).*full[_-]refresh"
)


def vars_read(code: str, names: Collection[str]) -> set[str]:
    return set(names) if _ANY.search(_BY_NAME.sub("", JINJA_COMMENT.sub("", code))) else vars_named(code, names)


def values_read(code: str, dbt_vars: Collection[str], variables: Collection[str]) -> set[str]:
    return vars_read(code, dbt_vars) | env_names_in(JINJA_COMMENT.sub("", code).encode()).intersection(variables)


def vars_named(code: str, names: Collection[str] | None = None) -> set[str]:
    """Only those that it spells out. A package that runs around every test may well compute its own vars' names."""
    named = set(_BY_NAME.findall(JINJA_COMMENT.sub("", code)))
    return named if names is None else named.intersection(names)


def refuse_to_rewrite(existing: Mapping[str, set[str]], selection: Selection) -> None:
    """`existing` are the added ancestors that one-off vars reach, and that have a table or are incremental."""
    if existing:
        tables, names = sorted(map(display_name, existing)), sorted(set().union(*existing.values()))
        raise Refused(
            f"This run has one-off values ({some(names)}), and would build {some(tables)} with them, which "
            f"the selection does not name. To build with these values, add `{' '.join(tables)}` to the selection. "
            f"To leave what is there, exclude it: {_excluding(tables, selection)}"
        )


def refuse_to_begin(causes: Mapping[str, set[str]], harm: str) -> None:
    """`causes` has the names that fill in `harm`, for each of another job's incremental models that is planned."""
    if tables := sorted(display_name(node) for node in causes if causes[node]):
        raise Refused(
            f"This run needs {some(tables)}, which is another job's and keeps the rows that it is given. It "
            f"{harm.format(some(sorted(set().union(*causes.values()))))}. Run that job first, or run once with "
            f"that job's vars and `--select {' '.join(tables)} --upstream-stop ''`."
        )


def refuse_to_add(tables: Collection[str]) -> None:
    if names := sorted(map(display_name, tables)):
        raise Refused(
            f"A missing table at the boundary needs {some(names)}, which is another job's and adds to itself at each "
            f"build. Run that job first, or add `{' '.join(names)}` to DBT_RUNNER_UPSTREAM_STOP."
        )


def refuse_to_drain(ancestors: Collection[str], selection: Selection) -> None:
    _refuse(ancestors, selection, _DRAINS)


def advice_on_draining(ancestors: Collection[str], selection: Selection) -> str:
    return _advice(ancestors, selection, _DRAINS)


def refuse_to_undo(ancestors: Collection[str], selection: Selection) -> None:
    harm = "a hook or a step would change {} or its inputs, and it would not be loaded again to match"
    _refuse(ancestors, selection, _WITH_FLAGS + harm)


def refuse_to_spare(ancestors: Collection[str], selection: Selection) -> None:
    _refuse(
        ancestors, selection, _WITH_FLAGS + "{} would give other rows or have other inputs, but is built without it"
    )


def _refuse(ancestors: Collection[str], selection: Selection, harm: str) -> None:
    if ancestors:
        raise Refused(_advice(ancestors, selection, harm))


def _advice(ancestors: Collection[str], selection: Selection, harm: str) -> str:
    tables = sorted(map(display_name, ancestors))
    return (
        f"{harm.format(some(tables))}. The selection does not name it. Add `{' '.join(tables)}` to the selection, "
        f"or exclude it: {_excluding(tables, selection)}"
    )


def _excluding(tables: list[str], selection: Selection) -> str:
    """The flag replaces the exclusion that the run has."""
    return shlex.join(["--exclude", *selection.exclude, *tables])


def reads_window(code: str) -> bool:
    return bool(_WINDOW.search(code := JINJA_COMMENT.sub("", code)) and _FLAGS.search(code))


def reads_one_off_flag(code: str) -> bool:
    return reads_window(code) or bool(_REFRESH.search(JINJA_COMMENT.sub("", code)))
