"""Turns a command line, typed as it would be for dbt, into settings."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import click

from runner.outcome import Refused
from runner.project.plan import NODE_COMMANDS, STEP_COMMANDS
from runner.settings import values
from runner.settings.options import OPTIONS, RawSettings

RUN_COMMANDS = (*NODE_COMMANDS, *STEP_COMMANDS)
_TRIGGER_LISTS = ("trigger", "next_trigger")
_STEP_LISTS = ("before", "after")
_VALUED_FLAGS = {
    flag for each in OPTIONS.values() if each.parse is not values.boolean for flag in (each.flag, *each.aliases)
} | {"--profile"}
_LISTS = ("select", "exclude", "nodes", "upstream_stop")
_LIST_FLAGS = {flag for name in _LISTS for flag in (OPTIONS[name].flag, *OPTIONS[name].aliases)}
_SELECTION_FLAGS = _LIST_FLAGS | {"--selector"}


def command_first(words: list[str]) -> list[str]:
    """A command of two words becomes one."""
    for at, word in enumerate(words):
        name = " ".join(words[at : at + 2]) if word in ("source", "docs") else word
        name = name.replace("snapshot-freshness", "freshness")
        is_value = at > 0 and (words[at - 1] in _VALUED_FLAGS or (word != "build" and _LIST_FLAGS & set(words[:at])))
        if name in RUN_COMMANDS and not is_value:
            return [name, *words[:at], *words[at + len(name.split()) :]]
        if not words[0].startswith("-"):
            break
    return words


def normalise(argv: Sequence[str]) -> list[str]:
    """Join the words of `--select a b`, and move flags that come before the command to after it."""
    words = command_first(list(argv))
    if "--" in words:
        cut = words.index("--")
        if late := [word for word in words[cut:] if word.partition("=")[0] in _SELECTION_FLAGS]:
            raise Refused(f"{late[0]} after -- would go around the plan. Put it before the --.")
        # The runner must know of a target or vars wherever they stand, and passes on what it does not know.
        del words[cut]
    joined: list[str] = []
    for word in words:
        continues_list = len(joined) >= 2 and joined[-2] in _LIST_FLAGS and not word.startswith("-")
        if continues_list:
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def flag_of(name: str) -> click.Option:
    option = OPTIONS[name]
    text = f"{option.help} [{option.variable}]"
    if option.parse is values.boolean:
        return click.Option([name, f"{option.flag}/--no-{option.flag[2:]}", *option.aliases], help=text, default=None)
    return click.Option([name, option.flag, *option.aliases], help=text, multiple=True)


def raw_settings(flags: Mapping[str, Any], dbt_args: Sequence[str] = (), command: str = "build") -> RawSettings:
    typed = {}
    for name, value in flags.items():
        if isinstance(value, bool):
            typed[name] = str(value)
        elif name in _STEP_LISTS and value:
            typed[name] = "\n".join(value)
        elif name in _TRIGGER_LISTS and len(value or ()) > 1:
            typed[name] = json.dumps(value, ensure_ascii=False)
        elif value:
            typed[name] = " ".join(value) if name in _LISTS else value[-1]
    return RawSettings(typed, dict(os.environ), tuple(dbt_args), command)
