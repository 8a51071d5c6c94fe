"""All that a run needs from outside, in one place, so that a simulation can stand in for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from runner.clock import Clock
from runner.coordination.trigger import NextTrigger, Triggers
from runner.project import fingerprint
from runner.protocol import BigQueryTarget
from runner.run.worker_process import Worker
from runner.settings import Settings
from runner.store import Store, backend_for
from runner.store.base import Backend, Nowhere
from runner.store.location import Location
from runner.warehouse.base import Jobs


def _bigquery(target: BigQueryTarget, clock: Clock) -> Jobs:
    from runner.warehouse.bigquery.client import BigQuery

    return BigQuery(target, clock)


@dataclass(frozen=True)
class Services:
    clock: Clock = field(default_factory=Clock)
    backend_for: Callable[[Location], Backend] = backend_for
    scan: Callable[[Path, Path], fingerprint.Code] = fingerprint.scan
    launch: Callable[[Settings], Worker] = Worker
    bigquery: Callable[[BigQueryTarget, Clock], Jobs] = _bigquery

    def store(self, location: Location | None) -> Store:
        return Store(self.backend_for(location) if location else Nowhere(), self.clock)

    def triggers(self, settings: Settings) -> Triggers:
        return Triggers(settings.trigger, self.store, settings.store)

    def next_trigger(self, marker: Location) -> NextTrigger:
        return NextTrigger(marker, self.store)
