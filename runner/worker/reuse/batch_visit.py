"""The turn of a microbatch model, whose record says which batches its table is still owed."""

import threading
from typing import Any

from msgspec.structs import replace

from runner.phrases import count
from runner.records import Batch, Batches, Built, TableRecord
from runner.worker.reuse.blueprint import Rendering
from runner.worker.reuse.currency import Decision, retry_obstacle
from runner.worker.reuse.visit import Action, CannotSay, Visit


class BatchVisit(Visit):
    def __init__(self, *facts: Any, inherited: list[Batch], is_sampled: bool) -> None:
        super().__init__(*facts)
        # Set before `decide`: dbt is about to create the table anew.
        self.replaces = False
        self._inherited = inherited
        self._is_sampled = is_sampled

    def decide(self, rendering: Rendering) -> Action:
        table, circumstances = self._table, self._around.circumstances
        if table.is_damaged and not (self.replaces or rendering.backfill or self._around.order.force):
            raise CannotSay(
                "The record of this model's missing batches is damaged, so days may be missing from its table. Fill "
                "them with --event-time-start and --event-time-end, or accept it with `dbt-runner build --force`."
            )
        owed = set(table.batches.owed if table.batches else self._inherited)
        self._examine(rendering)
        assert self.decision
        if self.decision.reuses and not owed:
            self._note_reuse()
            return "reuse"

        begun, window = table.built, set(rendering.window)
        is_same_work = (
            begun and table.batches and (begun.request, begun.mode) == (circumstances.request, self.present.mode)
        )
        if is_same_work and table.batches:
            window.update(table.batches.window)
        due = window if self.replaces or self._is_sampled else window | owed
        if begun and is_same_work and owed and not retry_obstacle(begun, self.present, circumstances):
            due = due if self._examiner.own(self.node).kind == "missing" else owed
        if owed and (owed == due or owed - set(rendering.window)):
            self.decision = Decision(False, f"it is owed {count(len(owed), 'batch', 'batches')}")
        self.due = sorted(due)
        # Some batches are already in the table, so it must not be replaced.
        self.is_partial = not due >= window
        # A sample pays no debt.
        self._kept = owed if self._is_sampled else set()
        self._owed, self._window, self._mutex = due | self._kept, sorted(window | due), threading.Lock()
        self._begun = begun if begun and self.is_partial else self._as_begun()
        self._await_readers()
        self._memory.mark(self.node.key, self._record())
        self.has_begun = True
        return "build"

    def _record(self) -> TableRecord:
        return TableRecord(
            self._begun, is_dirty=True, batches=Batches(self._window, sorted(self._owed)), is_sample=self._leaves_sample
        )

    def pay(self, batch: Batch) -> None:
        with self._mutex:
            self._owed -= {batch} - self._kept
            self._memory.save(self.node.key, self._record())

    def _complete(self, built: Built) -> None:
        if self.is_partial:
            # Its earlier batches read the inputs as they were then.
            built = replace(built, inputs=self._begun.inputs, loads=self._begun.loads, attempt=self._begun.attempt)
        self._memory.save(
            self.node.key,
            TableRecord(built, batches=Batches(self._window, sorted(self._kept)), is_sample=self._leaves_sample),
        )
