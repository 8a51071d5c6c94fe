"""How long each model took, and what it billed, in a job's recent runs."""

import contextlib
from statistics import median

import msgspec

from runner.project.plan import has_run, is_good, kind_of
from runner.records import digest
from runner.reporting.status import RunStatus
from runner.store import Store
from runner.store.base import Conflict
from runner.store.documents import load, save

_RUNS_KEPT = 10


def is_relation(unique_id: str) -> bool:
    return kind_of(unique_id) in ("model", "seed", "snapshot")


class Sample(msgspec.Struct, array_like=True):
    seconds: float
    bytes_billed: float


class Samples(msgspec.Struct):
    # Oldest first.
    nodes: dict[str, list[Sample]]


class Trends:
    def __init__(self, store: Store, status: RunStatus) -> None:
        self._store = store
        self._name = f"trends/{digest([status.job, status.target])}.json"
        self._nodes = status.nodes
        found = load(store, self._name, Samples)
        self._samples, self._generation = (found.body or Samples({})).nodes, found.generation

    def usual(self) -> dict[str, Sample]:
        return {
            node: Sample(median(each.seconds for each in samples), median(each.bytes_billed for each in samples))
            for node in self._nodes
            if (samples := self._samples.get(node))
        }

    def add_this_run(self) -> None:
        added = {
            node: [*self._samples.get(node, []), Sample(result["seconds"], result.get("bytes_billed", 0))][-_RUNS_KEPT:]
            for node, result in self._nodes.items()
            if is_relation(node) and is_good(result) and has_run(result) and "seconds" in result
        }
        if added:
            # If another run has just added its own samples, a median can do without these.
            with contextlib.suppress(Conflict):
                save(self._store, self._name, Samples(self._samples | added), self._generation)
