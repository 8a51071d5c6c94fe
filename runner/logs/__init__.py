"""Structured log records, and where they go."""

import threading
import time
from typing import Any, Protocol

from runner.execution import Execution
from runner.logs.masking import Mask
from runner.phrases import timestamp

Record = dict[str, Any]


class Sink(Protocol):
    def write(self, record: Record) -> None: ...

    def show_running(self, nodes: list[str]) -> None:
        """Live progress, for a sink that a person watches."""

    def close(self, seconds: float) -> None: ...


class Log:
    def __init__(self, sink: Sink, execution: Execution, mask: Mask) -> None:
        self.mask = mask
        self._sink = sink
        self._run_id = execution.run_id
        self._mutex = threading.Lock()
        self._finished = False

    def emit(self, severity: str, event: str, message: str, /, **fields: object) -> None:
        record = {
            "time": timestamp(time.time()),
            "severity": severity,
            "message": self.mask(message),
            "event": event,
            "run_id": self._run_id,
            **self.mask(fields),
        }
        with self._mutex:
            # Work that was given up on may still speak, and `run_finished` is promised to be last.
            if not self._finished:
                self._finished = event == "run_finished"
                self._sink.write(record)

    def info(self, event: str, message: str, /, **fields: object) -> None:
        self.emit("INFO", event, message, **fields)

    def warning(self, event: str, message: str, /, **fields: object) -> None:
        self.emit("WARNING", event, message, **fields)

    def show_running(self, nodes: list[str]) -> None:
        with self._mutex:
            self._sink.show_running(self.mask(nodes))

    def close(self, seconds: float) -> None:
        self._sink.close(seconds)
