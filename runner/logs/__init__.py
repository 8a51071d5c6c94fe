"""Structured log records, and where they go."""

import json
import threading
import time
from typing import Any, TextIO

from runner.execution import Execution
from runner.logs.masking import Mask
from runner.phrases import timestamp

Record = dict[str, Any]
# Cloud Logging cuts a line of about 100 KB into plain text.
_MOST_BYTES = 95_000


class Sink:
    def write(self, record: Record) -> None:
        raise NotImplementedError

    def show_running(self, nodes: list[str]) -> None:
        """Live progress, for a sink that a person watches."""

    def close(self, seconds: float) -> None:
        """Waits this long for what has not been sent yet."""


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


def labels_of(execution: Execution) -> dict[str, str]:
    return {"run_id": execution.run_id} | ({"job": execution.job} if execution.job else {})


def operation_of(record: Record) -> dict[str, Any]:
    edge = {"run_started": {"first": True}, "run_finished": {"last": True}}.get(record["event"], {})
    return {"id": record["run_id"], "producer": "dbt-runner", **edge}


def fitted(record: Record) -> Record:
    """Halve the largest field until the record fits."""
    while len(json.dumps(record)) > _MOST_BYTES:
        cuttable = [key for key, value in record.items() if isinstance(value, str | list)]
        largest = max(cuttable, key=lambda key: len(json.dumps(record[key])))
        record = record | {largest: record[largest][: len(record[largest]) // 2], "truncated": True}
    return record


class JsonLines(Sink):
    """One JSON object per line, which Cloud Run passes to Cloud Logging."""

    def __init__(self, stream: TextIO, execution: Execution) -> None:
        self._stream = stream
        self._labels = labels_of(execution)

    def write(self, record: Record) -> None:
        special = {
            "logging.googleapis.com/labels": self._labels,
            "logging.googleapis.com/operation": operation_of(record),
        }
        self._stream.write(json.dumps(fitted(record) | special) + "\n")
        self._stream.flush()
