"""A run's `status.json` and its line in the history, kept current while it runs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

import msgspec

from runner.execution import Execution
from runner.logs.masking import Mask
from runner.outcome import Ending, Failed
from runner.phrases import at_most, estimated_usd, size, timestamp
from runner.project.plan import (
    NodeResult,
    Plan,
    Wait,
    has_run,
    id_sha256,
    is_around_build,
    is_failure,
    is_inlined,
    kind_of,
)
from runner.reporting.history import HistoryEntry, Job, entry_name
from runner.reporting.status import REPORT, STATUS, RunStatus, RunSummary, run_file
from runner.store import Store
from runner.store.documents import Envelope, OwnedDocument, load
from runner.store.publisher import Publisher

_WHY_BOUND = "A row access policy hides what some queries billed, so the tables that they read count whole. "
_STATUS_SECONDS = 3


@dataclass
class Meter:
    """What a request has billed over all its attempts, and the limit on that."""

    bytes_billed: int = 0
    slot_ms: int = 0
    earlier_bytes_billed: int = 0
    # The figure holds the sizes of tables, in place of bytes that BigQuery hid.
    is_bound: bool = False
    earlier_is_bound: bool = False

    @property
    def request_bytes_billed(self) -> int:
        return self.earlier_bytes_billed + self.bytes_billed

    @property
    def request_is_bound(self) -> bool:
        return self.is_bound or self.earlier_is_bound

    def add(self, bytes_billed: int, slot_ms: int, is_bound: bool) -> None:
        self.is_bound |= is_bound
        self.bytes_billed += bytes_billed
        self.slot_ms += slot_ms

    def add_earlier_attempts(self, bytes_billed: int, is_bound: bool) -> None:
        self.earlier_is_bound |= is_bound and bytes_billed > 0
        self.earlier_bytes_billed += bytes_billed

    def check_budget(self, most: int | None) -> None:
        if most and self.request_bytes_billed > most:
            billed = at_most(self.request_is_bound) + size(self.request_bytes_billed)
            if self.earlier_bytes_billed:
                earlier = at_most(self.earlier_is_bound) + size(self.earlier_bytes_billed)
                billed += f" ({earlier} of it in earlier attempts)"
            raise Failed(
                f"Over budget: billed {billed}, and DBT_RUNNER_MAX_BYTES_BILLED is {size(most)}. "
                f"{_WHY_BOUND if self.request_is_bound else ''}Raise it to resume, or make the models cheaper."
            )


def link_to(store: Store, name: str) -> str | None:
    """The address at which a browser opens a page of the store."""
    if not store.remembers:
        return None
    uri = store.uri(name)
    return f"https://storage.cloud.google.com/{quote(uri[5:])}" if uri.startswith("gs://") else uri


def _is_counted(node: str, result: NodeResult) -> bool:
    return result["status"] == "warn" if is_around_build(node) else not is_inlined(result)


class RunRecord:
    def __init__(self, store: Store, execution: Execution, mask: Mask, work: str) -> None:
        self.execution = execution
        self.started_at = store.clock.wall()
        self._store = store
        self._clock = store.clock
        self.meter = Meter()
        self._mask = mask
        self._work = work
        self.lease: str | None = None
        self.fingerprint: str | None = None
        self.target: str | None = None
        self.target_digest = ""
        self.defers = False
        self.request: str | None = None
        self.plan: Plan | None = None
        self.nodes: dict[str, NodeResult] = {}
        self.threads = 0
        self.docs: str | None = None
        self._waits: list[Wait] = []
        self._ending: Ending | None = None
        self._ended_at = 0.0
        self._status: Publisher | None = None
        self._history: Publisher | None = None

    @property
    def is_published(self) -> bool:
        return self._status is not None

    def note_waits(self, waits: list[Wait]) -> None:
        self._waits = waits
        if self._status:
            self._status.changed()

    def publish(self) -> Publisher:
        self._status = self._status or self._publisher(run_file(self.execution.run_id, STATUS), self.status)
        self._status.changed()
        return self._status

    def enter_in_history(self) -> Publisher:
        """Before dbt starts, so that a run which is killed is listed too."""
        self._history = self._history or self._publisher(self.history_name, self.history_entry)
        self._history.changed()
        return self._history

    @property
    def history_name(self) -> str:
        return entry_name(self.started_at, self.execution.run_id, Job(self.execution.job, self._work))

    def history_entry(self) -> HistoryEntry:
        own = {"work": self._work, "lease": self.lease, "task_attempt": self.execution.task_attempt}
        return HistoryEntry(**msgspec.structs.asdict(self.summary()) | own, written_at=timestamp(self._clock.wall()))

    def _publisher(self, name: str, snapshot: Callable[[], object]) -> Publisher:
        generation = load(self._store, name, Envelope).generation
        document = OwnedDocument(self._store, name, self.execution.token, generation)
        return Publisher(document, snapshot, rest=_STATUS_SECONDS)

    def update(self, node: str, result: NodeResult) -> None:
        self.nodes[node] = result
        if self._status:
            self._status.changed()

    def conclude(self, ending: Ending) -> None:
        for node, result in list(self.nodes.items()):
            if result["status"] in ("pending", "running"):
                self.nodes[node] = {"status": "cancelled" if result["status"] == "running" else "skipped"}
        self._ended_at, self._ending = self._clock.wall(), ending

    @property
    def report_link(self) -> str | None:
        return link_to(self._store, run_file(self.execution.run_id, REPORT)) if self.plan else None

    def summary(self) -> RunSummary:
        nodes, meter = self.nodes.copy(), self.meter
        results = [result for node, result in nodes.items() if _is_counted(node, result)]
        saved_bytes = sum(result.get("saved_bytes", 0) for result in results)
        columns = Counter(column for result in results for column in result.get("audit_candidates", ()))
        running = RunSummary(
            run_id=self.execution.run_id,
            job=self.execution.job,
            started_at=timestamp(self.started_at),
            outcome="running",
            counts=dict(Counter(result["status"] for result in results)),
            reused=sum("reused_from" in result for result in results),
            failed=[self._mask(node) for node, result in nodes.items() if is_failure(result)],
            bytes_billed=meter.bytes_billed,
            slot_ms=meter.slot_ms,
            estimated_usd=estimated_usd(meter.bytes_billed),
            request_bytes_billed=meter.request_bytes_billed,
            bytes_billed_is_bound=meter.is_bound,
            request_bytes_billed_is_bound=meter.request_is_bound,
            report=self.report_link,
            saved_bytes=saved_bytes,
            saved_usd=estimated_usd(saved_bytes),
            saved_seconds=round(sum(result.get("saved_seconds", 0) for result in results), 3),
            audit_candidates=dict(columns.most_common()),
            steps=sum(kind_of(node) == "step" and has_run(result) for node, result in nodes.items()),
            steps_warned=sum(kind_of(node) == "step" and result["status"] == "warn" for node, result in nodes.items()),
            sources_checked=sum(kind_of(node) == "source" for node in nodes),
            docs=self.docs,
        )
        if not (ending := self._ending):
            return running
        return msgspec.structs.replace(
            running,
            outcome=ending.outcome,
            exit_code=ending.exit_code,
            message=self._mask(str(ending)),
            finished_at=timestamp(self._ended_at),
            seconds=round(self._ended_at - self.started_at, 3),
        )

    def _masked_nodes(self) -> dict[str, NodeResult]:
        """A caller that knows a node's id, as Airflow does, can still find its result."""
        nodes = self.nodes.copy()
        masked = self._mask.keys(nodes)
        for node, name in zip(nodes, masked, strict=True):
            if name != node:
                masked[name] = {**nodes[node], "id_sha256": id_sha256(node)}
        return masked

    def status(self) -> RunStatus:
        return RunStatus(
            **msgspec.structs.asdict(self.summary()),
            task_attempt=self.execution.task_attempt,
            fingerprint=self.fingerprint,
            target=self._mask(self.target),
            nodes=self._masked_nodes(),
            threads=self.threads,
            waits=self._waits,
            target_digest=self.target_digest,
            defers=self.defers,
        )
