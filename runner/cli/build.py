"""`dbt-runner build`: connects the supervisor to real signals, logs and the exit code."""

import contextlib
import os
import signal
import sys
from typing import NoReturn, TextIO, cast

from runner import settings
from runner.cli.console import mask_for
from runner.clock import Clock
from runner.execution import Execution
from runner.logs import Log, Sink
from runner.logs.json_lines import JsonLines
from runner.logs.outlet import Outlet
from runner.logs.text import Text
from runner.outcome import Ending, Stopped
from runner.run.services import Services
from runner.run.supervisor import announce, supervise
from runner.settings.options import RawSettings


class Process:
    """A run's signals, log and exit."""

    def __init__(self, raw: RawSettings) -> None:
        self.services = Services()
        _listen_for_signals(self.services.clock)
        self.execution, self._outlet = Execution.from_environment(raw.env), _outlet()
        try:
            sink = _sink(settings.log_format(raw, self.execution), self._outlet, self.execution)
        except Ending as ending:
            end_before_start(raw, ending)
        self.log = Log(sink, self.execution, mask_for(raw))

    def exit(self, ending: Ending) -> NoReturn:
        _exit(self.log, self._outlet, self.services.clock, ending)


def build(raw: RawSettings, force: bool) -> NoReturn:
    process = Process(raw)
    process.exit(supervise(raw, process.execution, process.services, process.log, force))


def end_before_start(raw: RawSettings, ending: Ending) -> NoReturn:
    """Even a command line or a log format that cannot be used ends in `run_finished`."""
    execution, outlet = Execution.from_environment(raw.env), _outlet()
    sink = _sink("json" if settings.wants_json(raw, execution) else "text", outlet, execution)
    log = Log(sink, execution, mask_for(raw))
    announce(log, ending)
    _exit(log, outlet, Clock(), ending)


def _listen_for_signals(clock: Clock) -> None:
    for name in ("SIGTERM", "SIGINT", "SIGHUP"):
        number = getattr(signal, name, None)
        # nohup asks for SIGHUP to stay ignored.
        if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):
            signal.signal(number, lambda received, _: clock.request_stop(received))
    # Away from a terminal this is Cloud Run's notice of maintenance, and the lock must still be renewed.
    if hasattr(signal, "SIGTSTP") and not os.isatty(0):
        signal.signal(signal.SIGTSTP, signal.SIG_IGN)


def _outlet() -> Outlet:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    return Outlet(sys.stdout)


def _sink(log_format: str, outlet: Outlet, execution: Execution) -> Sink:
    stream = cast(TextIO, outlet)
    if log_format == "json":
        return JsonLines(stream, execution)
    if log_format == "text":
        return Text(stream)
    from runner.logs.cloud import CloudLogging

    return CloudLogging(Text(stream), execution)


def _exit(log: Log, outlet: Outlet, clock: Clock, ending: Ending) -> NoReturn:
    outlet.finish()
    log.close(0.8 if isinstance(ending, Stopped) else 10)
    # A slow reader gets all of the log, unless the run is told to stop.
    with contextlib.suppress(Stopped):
        clock.wait(outlet.drained, float("inf"))
    # A storage call that was given up on must not hold the exit.
    os._exit(ending.exit_code)
