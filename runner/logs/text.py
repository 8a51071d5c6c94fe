"""Output for a person: a line per node, live progress in a terminal, and a summary."""

import contextlib
import re
import shutil
import textwrap
from typing import TextIO

import click

from runner.logs import Record, Sink
from runner.phrases import at_most, count, duration, size
from runner.project.plan import WHY_NAMED, WHY_NO_REUSE, display_name, kind_of

_COLOURS = {"ERROR": "red", "WARNING": "yellow"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Names and messages must not steer the terminal."""
    return _CONTROL.sub("", text)


class Text(Sink):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._live = stream.isatty()
        self._total = self._done = 0
        self._failures: list[Record] = []
        self._running: list[str] = []

    def write(self, record: Record) -> None:
        if record["event"] == "plan":
            self._total, self._done = record["to_build"], 0
        if record["event"] in ("node_finished", "node_reused"):
            self._print(self._node_line(record))
        elif record["event"] == "run_finished":
            self._running = []
            self._print(self._summary(record))
        else:
            self._print(click.style(printable(record["message"]), fg=_COLOURS.get(record["severity"])))

    def _node_line(self, record: Record) -> str:
        node, status = record["node"], "reused" if record["event"] == "node_reused" else record["status"]
        status = "inlined" if record.get("is_ephemeral") and status == "success" else status
        kind = kind_of(node).replace("operation", "hook")
        is_counted = kind not in ("hook", "step", "source")
        self._done += is_counted
        if record["severity"] == "ERROR":
            self._failures.append(record)
        facts = [duration(record["seconds"])] if "seconds" in record and status != "skipped" else []
        facts += [count(record["rows"], "row")] if "rows" in record else []
        if billed := record.get("bytes_billed"):
            facts.append(f"{at_most(record.get('bytes_billed_is_bound'))}{size(billed)} billed")
        facts += [printable(record["why"])] if record.get("why") not in (None, WHY_NAMED, WHY_NO_REUSE) else []
        position = f"{self._done}/{self._total}" if is_counted else ""
        colour = _COLOURS.get(record["severity"], None if status in ("skipped", "cancelled") else "green")
        return (
            f"{position:>{2 * len(str(self._total)) + 3}} {click.style(f'{status:<7}', fg=colour)} "
            f"{kind} {printable(display_name(node))}"
            + (click.style(f" ({', '.join(facts)})", dim=True) if facts else "")
        )

    def _summary(self, record: Record) -> str:
        lines = [""] if self._total else []
        for failure in self._failures:
            title = f"{display_name(failure['node'])} ({failure.get('file', 'no file')})"
            detail = textwrap.indent(failure["detail"], "  ")
            lines += [click.style(printable(title), fg="red", bold=True), printable(detail), ""]
        verdict = click.style(record["outcome"], fg=_COLOURS.get(record["severity"], "green"), bold=True)
        lines.append(f"{verdict}: {printable(record['message'])}")
        lines += [printable(f"Report: {record['report']}")] if record.get("report") else []
        lines += [printable(record["stack_trace"])] if "stack_trace" in record else []
        return "\n".join(lines)

    def show_running(self, nodes: list[str]) -> None:
        self._running = nodes
        if self._live:
            self._print(None)

    def _print(self, text: str | None) -> None:
        output = ("\r\x1b[K" if self._live else "") + ("" if text is None else text + "\n")
        if self._live and self._running:
            names = printable(", ".join(map(display_name, self._running)))
            output += click.style(f"running {names}"[: shutil.get_terminal_size().columns - 1], dim=True)
        with contextlib.suppress(OSError):
            click.echo(output, file=self._stream, nl=False)
