"""What the commands share in talking to a person."""

import contextlib
import re
import sys
from pathlib import Path

import click

from runner.execution import Execution
from runner.logs import Log
from runner.logs.masking import Mask
from runner.logs.text import Text, printable
from runner.outcome import Refused
from runner.settings.options import OPTIONS, RawSettings

_DOTENV_LINE = re.compile(r"""(?m)^\s*(?:export\s+)?(\w+) *= *(['"]?)(.*?)\2(?: +#.*| *)$""")


def mask_for(raw: RawSettings) -> Mask:
    mask = Mask()
    mask.add_named(raw.env)
    mask.add(raw.text(name) or "" for name, option in OPTIONS.items() if option.secret)
    with contextlib.suppress(Refused):
        mask.add_named(raw.get("vars", {}))
    # dbt 1.12 reads this file, and the runner logs before dbt has started.
    with contextlib.suppress(Refused, OSError):
        text = (raw.get("project_dir", Path()) / ".env").read_text("utf-8-sig", "replace")
        mask.add_named({line[1]: line[3] for line in _DOTENV_LINE.finditer(text)})
    return mask


def side_log(raw: RawSettings) -> Log:
    """A log on stderr, for a command whose answer is on stdout."""
    return Log(Text(sys.stderr), Execution.from_environment(raw.env), mask_for(raw))


def columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def say(text: str, err: bool = False) -> None:
    click.echo(printable(text), err=err)
