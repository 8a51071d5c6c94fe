"""Connects the supervisor to real signals, logs and the exit code."""

import contextlib
import io
import os
import queue
import signal
import sys
import threading
from typing import NoReturn, TextIO, cast

from runner import settings
from runner.cli.console import Console
from runner.clock import Clock
from runner.logs import JsonLines, Log
from runner.logs.text import Text
from runner.outcome import Ending, Stopped
from runner.run.supervisor import Summarise, announce, supervise
from runner.settings.options import RawSettings


class Process(Console):
    """The console of a run, whose answer is its log. Even a command line that cannot be used ends in `run_finished`."""

    def __init__(self, raw: RawSettings) -> None:
        super().__init__(raw)
        _listen_for_signals(self.services.clock)
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        self._outlet = Outlet(sys.stdout)
        stream = cast(TextIO, self._outlet)
        self._stdout = JsonLines(stream, self.execution) if settings.wants_json(raw, self.execution) else Text(stream)
        self.log = Log(self._stdout, self.execution, self.mask)

    def apply_log_format(self) -> None:
        if settings.log_format(self.raw, self.execution) == "cloud":
            from runner.logs.cloud import CloudLogging

            self.log = Log(CloudLogging(self._stdout, self.execution), self.execution, self.mask)

    def run(self, raw: RawSettings, force: bool, summarise: Summarise | None = None) -> NoReturn:
        self._exit(supervise(raw, self.execution, self.services, self.log, force, summarise))

    def end(self, ending: Ending) -> NoReturn:
        """Before the run has started."""
        announce(self.log, ending)
        self._exit(ending)

    def _exit(self, ending: Ending) -> NoReturn:
        self._outlet.finish()
        self.log.close(0.8 if isinstance(ending, Stopped) else 10)
        # A slow reader gets all of the log, unless the run is told to stop.
        with contextlib.suppress(Stopped):
            self.services.clock.wait(self._outlet.drained, float("inf"))
        # A storage call that was given up on must not hold the exit.
        os._exit(ending.exit_code)


def _listen_for_signals(clock: Clock) -> None:
    for name in ("SIGTERM", "SIGINT", "SIGHUP"):
        number = getattr(signal, name, None)
        # nohup asks for SIGHUP to stay ignored.
        if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):
            signal.signal(number, lambda received, _: clock.request_stop(received))
    # Away from a terminal this is Cloud Run's notice of maintenance, and the lock must still be renewed.
    if hasattr(signal, "SIGTSTP") and not os.isatty(0):
        signal.signal(signal.SIGTSTP, signal.SIG_IGN)


class Outlet(io.TextIOBase):
    """Writes to a stream from the background, so that a reader who stalls holds up neither a build nor a stop."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._waiting: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.drained = threading.Event()
        threading.Thread(target=self._write_all, daemon=True).start()

    def isatty(self) -> bool:
        return self._stream.isatty()

    def write(self, text: str) -> int:
        # click finds out what kind of stream this is by trying to write bytes.
        self._waiting.put("" + text)
        return len(text)

    def finish(self) -> None:
        """`drained` is set once all that came before has been written."""
        self._waiting.put(None)

    def _write_all(self) -> None:
        while (text := self._waiting.get()) is not None:
            # A reader that has gone away must not end a build.
            with contextlib.suppress(OSError):
                self._stream.write(text)
                self._stream.flush()
        self.drained.set()
