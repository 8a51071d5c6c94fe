"""One node's turn in a build: decide, mark its record dirty, and complete the record afterwards."""

import threading
import time
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from dataclasses import replace as amend
from functools import cached_property
from typing import Any, Literal, Protocol

from msgspec.structs import replace

from runner.phrases import count
from runner.project.node import Blueprint, Rendering, key_of, label_of
from runner.protocol import BuildOrder
from runner.records import CALLERS, Appends, Batch, Batches, Built, TableRecord, Tokens
from runner.reuse import appends
from runner.reuse.currency import Circumstances, Decision, Input, Present, decide, retry_obstacle
from runner.sql import Name
from runner.warehouse.base import Description
from runner.worker.ledger import Memory
from runner.worker.observe import Examiner, Findings

Action = Literal["build", "reuse", "finish hooks"]


class CannotSay(Exception):
    """Building could double rows, and not building could lose them. The message names the way out."""


@dataclass(frozen=True)
class NodeRun:
    """How dbt's run of a node went."""

    status: str
    seconds: float
    bytes_billed: int = 0
    # The tables that BigQuery says its statements read.
    referenced: Collection[Name] = ()
    rows_affected: int | None = None


class Neighbours(Protocol):
    """The runs with earlier tickets."""

    # How often they have finished writing a table.
    changes: int

    def await_inputs(self, node: str, labels: Mapping[str, str]) -> bool: ...

    def await_readers(self, node: str) -> None: ...

    def have_finished_with(self, key: str) -> bool: ...


@dataclass(frozen=True)
class Surroundings:
    """What the visits of one build share."""

    order: BuildOrder
    circumstances: Circumstances
    memory: Memory
    examiner: Examiner
    neighbours: Neighbours


class Visit:
    def __init__(
        self,
        node: Blueprint,
        around: Surroundings,
        must_build: str | None,
        revisions: str,
        is_modified: bool,
        leaves_sample: bool,
    ):
        self.node = node
        self.earlier = around.memory.built(node)
        self.decision: Decision | None = None
        self.findings: Findings | None = None
        self.has_begun = False
        self._around = around
        self._memory = around.memory
        self._examiner = around.examiner
        self._must_build = must_build
        self._parent_revisions = revisions
        self._is_modified = is_modified
        self._leaves_sample = leaves_sample
        self._before: Description | None = None

    @property
    def present(self) -> Present:
        assert self.findings
        return self.findings.present

    @property
    def _table(self) -> TableRecord:
        return self._memory.table(self.node.key)

    def unserved_triggers(self) -> list[str]:
        """If there are any, it sees only these in DBT_RUN_TRIGGERS."""
        return []

    def decide(self, rendering: Rendering) -> Action:
        self._examine(rendering)
        assert self.decision
        if self.decision.reuses:
            self._note_reuse()
            return "reuse"
        self._begin()
        return "build"

    def would_reuse(self, rendering: Rendering) -> bool:
        self._examine(rendering)
        assert self.decision
        return self.decision.reuses

    def _examine(self, rendering: Rendering) -> None:
        node, earlier, circumstances = self.node, self.earlier, self._around.circumstances
        if rendering.queries:
            # Its Jinja may have written its own table.
            self._examiner.stamps.forget([] if node.is_test else [node.table])
        neighbours = self._around.neighbours
        while True:
            changes = neighbours.changes
            self.findings = self._examiner.examine(node, rendering)
            labels = {key: found.label for key, found in self.present.inputs.items()}
            # A table that was not claimed in advance may have been written while it was being stamped.
            if not (neighbours.await_inputs(node.unique_id, labels) and neighbours.changes != changes):
                break
        may_reuse = earlier and (not self._must_build or earlier.request == circumstances.request)
        if may_reuse and not self.present.input_columns:
            # Its own stamp costs a call, and can only add a reason to build.
            may_reuse = decide(earlier, self.present, circumstances, self._must_build).reuses
        if not node.is_test and (may_reuse or self.present.reads_itself):
            self._before = self._examiner.own(node)
            own = Input(label_of(node.table), self._before.stamp, self._before.doubt)
            # A view that cannot be looked into may hide any change below it from its readers.
            columns = "" if own.doubt else self.present.input_columns
            self.findings = amend(self.findings, present=amend(self.present, own=own, input_columns=columns))
        self.decision = decide(earlier, self.present, circumstances, self._must_build)

    def _note_reuse(self) -> None:
        """A table can be current under a new recipe, and must then no longer count as modified."""
        assert self.earlier and self.decision
        follows = replace(self.earlier, recipe=self.node.recipe, parent_revisions=self._parent_revisions)
        is_up_to_date = self.decision.is_current or self.earlier.request == self._around.circumstances.request
        if follows != self.earlier and is_up_to_date:
            self._memory.save_built(self.node, replace(follows, revision=uuid.uuid4().hex))

    def _await_readers(self) -> None:
        self._around.neighbours.await_readers(self.node.unique_id)

    def _begin(self) -> None:
        self._await_readers()
        # A record that is missing or dirty already says to build.
        if not self.node.is_test and (self.earlier or self._leaves_sample):
            self._memory.mark(self.node.key, self._dirty())
        self.has_begun = True

    def _dirty(self) -> TableRecord:
        # A sample is one until a real build has replaced it.
        return replace(self._table, is_dirty=True, is_sample=self._leaves_sample or self._table.is_sample)

    def end(self, run: NodeRun) -> None:
        node, stamps = self.node, self._examiner.stamps
        if self.findings and (self.has_begun or self.findings.writes):
            if (writes := self.findings.writes) is None:
                stamps.forget_all()
            else:
                stamps.forget(writes if node.is_test else [node.table, *writes])
        if node.is_test:
            self._memory.note_test_done(node)
        if run.status not in ("success", "pass", "warn"):
            self._fail()
        elif self.has_begun:
            self._complete(self._as_built(run))

    def _fail(self) -> None:
        if self.node.is_test:
            self._memory.save_built(self.node, None)
        elif self.has_begun and self._leaves_sample:
            # Its table may be there all the same, and only its stamp can show later that it is still the sample.
            self._memory.save_built(self.node, replace(self._as_begun(), stamp=self._examiner.own(self.node).stamp))

    def _complete(self, built: Built) -> None:
        if self.node.is_test:
            self._memory.save_built(self.node, built)
        else:
            self._memory.save(self.node.key, TableRecord(built, is_sample=self._leaves_sample))

    def _as_begun(self) -> Built:
        present, order, earlier = self.present, self._around.order, self.earlier
        is_same = earlier and (earlier.recipe, earlier.parent_revisions) == (present.recipe, self._parent_revisions)
        return Built(
            recipe=present.recipe,
            inputs={key: found.stamp for key, found in present.inputs.items()},
            loads={key: found.load for key, found in present.inputs.items() if found.load},
            input_columns=present.input_columns,
            mode=present.mode,
            day=present.day,
            revision=earlier.revision if earlier and is_same and not self._is_modified else uuid.uuid4().hex,
            parent_revisions=self._parent_revisions,
            request=order.request,
            attempt=order.attempt,
            run_id=order.run_id,
            at=round(time.time(), 3),
        )

    def _as_built(self, run: NodeRun) -> Built:
        assert self.findings
        present, examiner, begun = self.present, self._examiner, self._as_begun()
        after = None if self.node.is_test else examiner.own(self.node)
        written = [(name, False) for name in self.findings.writes or () if key_of(name) in present.inputs]
        stamped = {key_of(*thing): examiner.input(thing, examiner.stamps.of(*thing)).stamp for thing in written}
        # "Then or now": rows that were in a streaming buffer leave it without a trace.
        had_doubt = not present.input_columns and any(found.doubt for found in present.inputs.values())
        read_unseen = not present.input_columns and any(map(self._is_unseen, run.referenced))
        is_shown = not (had_doubt or read_unseen or (after and after.doubt))
        before = self._before
        looks_the_same = after and before and before.kind == "table" and after.content == before.content
        return replace(
            begun,
            statement=present.statement if is_shown else "",
            inputs=begun.inputs | stamped,
            stamp=after.stamp if after else "",
            is_settled=bool(looks_the_same and (run.rows_affected == 0 or not self.findings.may_churn)),
            seconds=round(run.seconds, 3),
            bytes_billed=run.bytes_billed,
            has_warned=run.status == "warn",
        )

    def _is_unseen(self, name: Name) -> bool:
        # dbt's own temporary tables, a script's, and the lookups that it makes for grants.
        is_dbts = name[-1].startswith(f"{self.node.table[-1]}__dbt") or name[-2].startswith("_")
        is_dbts |= "information_schema" in ".".join(name).lower()
        return not is_dbts and name != self.node.table and key_of(name) not in self.present.inputs


class AppendVisit(Visit):
    def __init__(
        self, *facts: Any, inherited: Tokens, reads_triggers: bool, is_refresh: bool, is_reloaded: bool
    ) -> None:
        super().__init__(*facts)
        self._inherited = inherited
        self._reads_triggers = reads_triggers
        self._is_refresh = is_refresh
        self._is_reloaded = is_reloaded
        self._is_adding = False

    @property
    def _tokens(self) -> Tokens:
        """A model that does not depend on the list also serves the triggers that were set aside."""
        order = self._around.order
        listed = [token for tokens in order.triggers.values() for token in tokens]
        return (dict.fromkeys(order.pending, listed) if self._reads_triggers else order.pending) | {
            CALLERS: order.caller
        }

    @cached_property
    def _now(self) -> Description:
        return self._examiner.stamps.counted(self.node.table)

    @cached_property
    def _appends(self) -> Appends:
        table = self._table
        known = (
            appends.taken_as_served(table.appends or Appends(), self._inherited)
            if self._inherited
            else table.appends or Appends()
        )
        if table.is_damaged:
            known = appends.taken_as_served(known, self._tokens, is_sure=False)
        return appends.without_consumed(appends.settle(known, self._now), self._around.order.pending)

    @property
    def _states(self) -> list[bool | None]:
        """For each trigger, or else for the caller: None if it is not served, and else whether that is sure."""
        origin, tokens = next(iter(self._tokens.items()))
        return [self._appends.served.get(origin, {}).get(token) for token in tokens]

    def unserved_triggers(self) -> list[str]:
        """With none left it is only compiled, and sees them all, since an empty list could trip its SQL."""
        order = self._around.order
        if self._is_refresh or not order.pending:
            return []
        return appends.unserved(order.triggers, self._appends.served.get(next(iter(order.pending)), {}))

    def decide(self, rendering: Rendering) -> Action:
        self._reads_triggers |= rendering.has_read_triggers
        self._examine(rendering)
        assert self.decision
        known = replace(self._appends, reads_triggers=self._appends.reads_triggers or self._reads_triggers)
        states = self._states
        if self._is_refresh:
            # It replaces its rows, so nothing can double.
            action: Action = "reuse" if self.decision.reuses else "build"
        elif False in states and not self._around.order.force:
            self._memory.mark(self.node.key, replace(self._table, appends=known, is_damaged=False))
            raise CannotSay(
                "This model only appends, and its table has changed in a way that does not show whether the rows for "
                "this request are in it. Look at the table. If they are there, run `dbt-runner build --force`. "
                "If they are not, upload the trigger again, or use another run key."
            )
        elif self._is_reloaded and None not in states and not self._around.order.force:
            raise CannotSay(
                "This model only appends, and has done so for this request, but a step has since loaded other rows "
                "into a source above it. To append them, run with a new trigger or run key and a blank "
                "DBT_RUNNER_BEFORE. If the table needs nothing more, run `dbt-runner build --force`."
            )
        elif not self._around.order.pending and states == [True, None]:
            raise CannotSay(
                "This model only appends, and has already done so for this run key with other vars. To append again, "
                "use another run key. To keep the table as it is, use the earlier vars."
            )
        else:
            action = "build" if None in states else "finish hooks" if self._table.is_dirty else "reuse"
            why = {
                "build": "it appends once for each request",
                "finish hooks": "its rows were added, but its hooks did not finish",
                "reuse": "it has already appended for this request",
            }
            self.decision = Decision(action == "reuse", why[action])
            origin, tokens = next(iter(self._tokens.items()))
            served = [token for token, state in zip(tokens, states, strict=True) if state is not None]
            known = appends.taken_as_served(known, {origin: served})
        if action == "build":
            fresh = self._tokens if self._is_refresh else self._unserved(known)
            known = appends.begun(known, fresh, self._now, replaces=self._is_refresh)
        else:
            known = appends.taken_as_served(known, self._tokens)
        record = replace(self._table, appends=known, is_dirty=action != "reuse", is_damaged=False)
        if action != "reuse":
            self._await_readers()
        if record != self._table:
            self._memory.mark(self.node.key, record)
        self.has_begun, self._is_adding = action != "reuse", action == "build"
        return action

    def _unserved(self, known: Appends) -> Tokens:
        served = known.served
        return {
            origin: [t for t in tokens if t not in served.get(origin, {})] for origin, tokens in self._tokens.items()
        }

    def _fail(self) -> None:
        if self.has_begun and self._is_adding:
            assert self._table.appends
            known = appends.failed(self._table.appends, self._examiner.stamps.counted(self.node.table))
            self._memory.save(self.node.key, replace(self._table, appends=known))

    def _complete(self, built: Built) -> None:
        known = self._table.appends
        assert known
        if self._is_adding:
            known = appends.landed(known, self._examiner.stamps.counted(self.node.table))
        self._memory.save(
            self.node.key, TableRecord(replace(built, statement=""), appends=known, is_sample=self._leaves_sample)
        )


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
