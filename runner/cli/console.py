"""What every command starts with: its settings as they were typed, and ways to talk that mask their secrets."""

import contextlib
import re
import sys
from pathlib import Path
from typing import NoReturn

import click

from runner import settings
from runner.execution import Execution
from runner.logs import Log
from runner.logs.masking import Mask
from runner.logs.text import Text, printable
from runner.outcome import Ending, Refused
from runner.run.services import Services
from runner.settings.options import OPTIONS, RawSettings
from runner.store import Store

_DOTENV_LINE = re.compile(r"""(?m)^\s*(?:export\s+)?(\w+) *= *(['"]?)(.*?)\2(?: +#.*| *)$""")


class Console:
    """The command's answer goes to stdout, and its log to stderr."""

    def __init__(self, raw: RawSettings) -> None:
        self.raw, self.mask = raw, _mask_for(raw)
        self.services, self.execution = Services(), Execution.from_environment(raw.env)
        self.log = Log(Text(sys.stderr), self.execution, self.mask)

    def say(self, *lines: str, err: bool = False) -> None:
        click.echo(printable(self.mask("\n".join(lines))), err=err)

    def end(self, ending: Ending) -> NoReturn:
        self.say(f"{ending.outcome}: {ending}", err=True)
        sys.exit(ending.exit_code)

    def store(self) -> Store:
        if location := settings.store_location(self.raw, self.execution):
            return self.services.store(location)
        raise Refused(f"{self.raw.label('store')} keeps no records. Give the store that the job uses.")


def _mask_for(raw: RawSettings) -> Mask:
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


def columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
