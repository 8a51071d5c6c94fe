"""All that a run needs from outside, in one place, so that a simulation can stand in for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from runner.clock import Clock
from runner.coordination.trigger import NextTrigger, Triggers
from runner.project import fingerprint
from runner.protocol import BigQueryTarget, FromWorker, ToWorker
from runner.run.worker_process import WorkerProcess
from runner.settings import Settings
from runner.store import Store, backend_for
from runner.store.base import Backend, Nowhere
from runner.store.location import Location
from runner.warehouse.base import Jobs


class Worker(Protocol):
    def send(self, message: ToWorker) -> None: ...

    def receive(self, timeout: float) -> FromWorker | None: ...

    def give_file(self, name: str, data: bytes) -> str:
        """Put a file where the worker can read it, and give its path."""

    def take_file(self, name: str) -> bytes | None: ...

    def interrupt(self) -> None: ...

    def kill(self) -> None: ...

    def close(self) -> None: ...


def _bigquery(target: BigQueryTarget, clock: Clock) -> Jobs:
    from runner.warehouse.bigquery.client import BigQuery

    return BigQuery(target, clock)


@dataclass(frozen=True)
class Services:
    clock: Clock = field(default_factory=Clock)
    backend_for: Callable[[Location], Backend] = backend_for
    scan: Callable[[Path, Path], fingerprint.Code] = fingerprint.scan
    launch: Callable[[Settings], Worker] = WorkerProcess
    bigquery: Callable[[BigQueryTarget, Clock], Jobs] = _bigquery

    def store(self, location: Location | None) -> Store:
        return Store(self.backend_for(location) if location else Nowhere(), self.clock)

    def triggers(self, settings: Settings) -> Triggers:
        return Triggers(settings.trigger, self.store, settings.store)

    def next_trigger(self, marker: Location) -> NextTrigger:
        return NextTrigger(marker, self.store)


class Workers:
    """Importing dbt takes over a second, which a worker can spend while the supervisor takes the lock."""

    def __init__(self, services: Services) -> None:
        self._launch = services.launch
        self._ready: list[Worker] = []

    def start_early(self, settings: Settings) -> None:
        self._ready.append(self._launch(settings))

    def take(self, settings: Settings) -> Worker:
        return self._ready.pop() if self._ready else self._launch(settings)

    def dismiss(self) -> None:
        while self._ready:
            self._ready.pop().close()
