"""What the commands share in talking to a person."""

import contextlib
import sys

import click

from runner.execution import Execution
from runner.logs import Log
from runner.logs.masking import Mask
from runner.logs.text import Text, printable
from runner.outcome import Refused
from runner.settings.options import OPTIONS, RawSettings


def mask_for(raw: RawSettings) -> Mask:
    mask = Mask()
    mask.add_named(raw.env)
    mask.add(raw.text(name) or "" for name, option in OPTIONS.items() if option.secret)
    with contextlib.suppress(Refused):
        mask.add_named(raw.get("vars", {}))
    return mask


def side_log(raw: RawSettings) -> Log:
    """A log on stderr, for a command whose answer is on stdout."""
    return Log(Text(sys.stderr), Execution.from_environment(raw.env), mask_for(raw))


def columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def say(text: str, err: bool = False) -> None:
    click.echo(printable(text), err=err)
