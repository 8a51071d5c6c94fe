"""The Logging API, for hosts whose output does not reach Cloud Logging by itself."""

import os
import queue
import sys
import threading
from datetime import datetime

from google.cloud import logging

from runner.execution import Execution
from runner.google import identity
from runner.logs import Record, Sink, fitted, labels_of, operation_of
from runner.outcome import RunError

# A hundred of the largest records stay under the API's 10 MB.
_BATCH = 100


class CloudLogging(Sink):
    """Sends from the background, and shows everything on `console` too, so that an outage loses nothing."""

    def __init__(self, console: Sink, execution: Execution) -> None:
        credentials, project = identity.default_identity()
        if not project:
            raise RunError("DBT_RUNNER_LOG_FORMAT='cloud' needs a project to log to. Set GOOGLE_CLOUD_PROJECT.")
        endpoint = os.environ.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_LOGGING", "").rstrip("/")
        options = {"api_endpoint": endpoint} if endpoint else None
        client = logging.Client(project=project, credentials=credentials, _use_grpc=False, client_options=options)
        # Naming the resource saves the client a probe of the metadata server.
        self._resource = logging.Resource("global", {"project_id": project})
        self._logger = logging.Logger("dbt-runner", client, labels=labels_of(execution), resource=self._resource)
        self._console = console
        self._waiting: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self._trouble: str | None = None
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._sender.start()

    def write(self, record: Record) -> None:
        self._console.write(record)
        self._waiting.put(record)

    def show_running(self, nodes: list[str]) -> None:
        self._console.show_running(nodes)

    def close(self, seconds: float) -> None:
        self._waiting.put(None)
        self._sender.join(seconds)
        if trouble := "no answer" if self._sender.is_alive() else self._trouble:
            print(f"Some records did not reach Cloud Logging: {trouble}", file=sys.stderr)

    def _send_all(self) -> None:
        while True:
            taken = [self._waiting.get()]
            while len(taken) < _BATCH and not self._waiting.empty():
                taken.append(self._waiting.get())
            if records := [record for record in taken if record]:
                self._send(records)
            if None in taken:
                return

    def _send(self, records: list[Record]) -> None:
        batch = self._logger.batch()
        for record in records:
            batch.log_struct(
                fitted(record),
                severity=record["severity"],
                timestamp=datetime.fromisoformat(record["time"]),
                operation=operation_of(record),
                resource=self._resource,
            )
        try:
            batch.commit()
        except Exception as error:  # Whatever befalls the log, the build's outcome stands.
            self._trouble = str(error)
