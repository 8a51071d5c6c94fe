"""Reads the dbt commands that run before and after the build. They are split into words, and no shell sees them."""

import shlex
from collections.abc import Sequence

from runner.outcome import Refused
from runner.phrases import suggest
from runner.project.plan import DOCS, FRESHNESS, OPERATION, STEP_COMMANDS, Selection, Step, StepCommand
from runner.settings import values

_MOST_STEPS = 50
_SELECTING = {"--select": "select", "-s": "select", "--models": "select", "-m": "select"}
_SELECTING |= {"--exclude": "exclude", "--selector": "selector"}
# For each command, its flags: those that take a value under its name, and the switches under "".
_FLAGS = {
    OPERATION: {"--args": "args"},
    FRESHNESS: _SELECTING | {"--output": "output", "-o": "output"},
    DOCS: _SELECTING | dict.fromkeys(["--compile", "--no-compile", "--static", "--empty-catalog"], ""),
}
_OF_THE_RUN = {"--vars": "DBT_VARS", "--target": "DBT_TARGET", "-t": "DBT_TARGET"}
_OF_THE_RUN |= {"--project-dir": "DBT_PROJECT_DIR", "--profiles-dir": "DBT_PROFILES_DIR"}
_OPERATORS = ("&&", "||", ";", "|", ">", "&")


def steps(text: str) -> tuple[Step, ...]:
    lines = [line for line in map(str.strip, _lines(text)) if line and not line.startswith("#")]
    if len(lines) > _MOST_STEPS:
        raise ValueError(f"has {len(lines)} commands, and the limit is {_MOST_STEPS}. Call them from one macro")
    return tuple(map(_step, lines))


def _lines(text: str) -> list[str]:
    if not text.startswith("["):
        return text.replace("\r\n", "\n").replace("\\\n", " ").split("\n")
    example = '["source freshness", "docs generate"]'
    return values.json_list(text, f"is not a JSON list of commands. Write it like {example}")


def _step(line: str) -> Step:
    try:
        words = shlex.split(line)
    except ValueError:
        raise ValueError("has a quote that is not closed on its line. Keep each command on one line") from None
    words = words[1:] if words[:1] in (["dbt"], ["dbt-runner"]) else words
    if any(word in _OPERATORS or (word.endswith(";") and ":" not in word) for word in words):
        raise ValueError("joins commands as a shell would, and no shell runs them. Put each on a line of its own")
    command = next((name for name in STEP_COMMANDS if words[: len(name.split())] == name.split()), None)
    if command is None:
        hint = suggest(" ".join(words[:2]), STEP_COMMANDS, most=1)
        raise ValueError(f"has a command that is not {OPERATION} NAME, {FRESHNESS} or {DOCS}.{hint}".removesuffix("."))
    step, others = _read(command, words[len(command.split()) :], compiles=False)
    if others and (variable := _OF_THE_RUN.get(flag := others[0].partition("=")[0])):
        raise ValueError(f"gives {flag} to a step, which shares the run's parse. Set {variable} for the whole run")
    if others:
        raise ValueError(f"gives {command} an argument that it does not take. It takes {', '.join(_FLAGS[command])}")
    return step


def step_alone(command: StepCommand, words: Sequence[str]) -> tuple[Step, tuple[str, ...]]:
    """For a container's own arguments. The words that are not the step's go to dbt."""
    try:
        step, others = _read(command, words, compiles=True)
    except ValueError as problem:
        raise Refused(f"The command line {problem}.") from None
    return step, tuple(others)


def _read(command: StepCommand, words: Sequence[str], compiles: bool) -> tuple[Step, list[str]]:
    given: dict[str, list[str]] = {}
    others: list[str] = []
    takers = others
    for word in words:
        flag, _, value = word.partition("=")
        if (name := _FLAGS[command].get(flag)) == "":
            compiles = {"--compile": True, "--no-compile": False}.get(flag, compiles)
        elif name:
            takers = given.setdefault(name, [])
            takers += [value] if value else []
        else:
            is_full = any(takers is given.get(name) and takers for name in ("args", "output", "selector"))
            takers = others if word.startswith("-") or is_full else takers
            takers.append(word)
    if empty := [name for name, value in given.items() if not value]:
        raise ValueError(f"has --{empty[0]} with no value")
    text = {name: " ".join(value) for name, value in given.items()}
    if command == OPERATION:
        return Step(command, macro=_take_macro(others), args=_arguments(text.get("args", "{}"))), others
    select, exclude = (values.terms(text.get(name, "")) for name in ("select", "exclude"))
    selection = Selection(select, exclude, text.get("selector"), upstream=False)
    if command == DOCS:
        return Step(command, selection=selection, compiles=compiles, is_static="--static" in words), others
    return Step(command, selection=selection, output=text.get("output")), others


def _take_macro(words: list[str]) -> str:
    """It may stand among dbt's own flags, of which few take a word as their value."""
    valued = ("--profile", "--target-path", "--log-path", "--log-level", "--log-format", "--log-level-file")
    for at, word in enumerate(words):
        if word.replace(".", "_").isidentifier() and not (at and words[at - 1] in (*valued, *_OF_THE_RUN)):
            return words.pop(at)
    raise ValueError(f"has {OPERATION} with no macro's name. Write it like {OPERATION} stage_sources")


def _arguments(text: str) -> str:
    try:
        values.dbt_vars(text)
    except ValueError as problem:
        raise ValueError(f"has --args that {problem}, and put single quotes around it") from None
    return text
