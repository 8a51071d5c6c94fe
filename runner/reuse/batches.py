"""The rule for a microbatch model, whose record says which batches its table is still owed."""

import math
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from runner.phrases import count
from runner.project.node import Compiled
from runner.project.reasons import Explanation, Why
from runner.records import Batch, Batches, Built, TableRecord
from runner.reuse.currency import Action, Decision, Observation, loaded, retry_obstacle
from runner.reuse.rules import Rule

# More late spans than these are kept only while a monthly job may have yet to hear of them.
_MOST_SPANS, _SECONDS_TO_HEAR = 50, 35 * 86400


@dataclass(frozen=True)
class Between:
    """A table between two microbatch models."""

    key: str
    built_at: float
    # The keys of all other such tables above it.
    above: Collection[str]
    # Its last build read those as they are now, so a run would reuse it.
    is_current: bool


@dataclass(frozen=True)
class Route:
    """By which a span that was paid late reaches a microbatch model below."""

    paid_at: float
    tables: Sequence[Between]

    def holders(self, known: Mapping[str, float]) -> dict[str, float]:
        """Since when each table has held the span. It gets it by a build after all those above it have it."""
        since: dict[str, float] = {}
        for table in sorted(self.tables, key=lambda each: len(each.above)):
            due = max([self.paid_at, *(since.get(key, math.inf) for key in table.above)])
            if table.built_at >= due or (table.is_current and due < math.inf):
                since[table.key] = known.get(table.key, max(table.built_at, due))
        return since


@dataclass(kw_only=True)
class BatchRule(Rule):
    # What the nearest microbatch models above it have paid late.
    late_above: Mapping[str, Batch]
    routes: Mapping[str, Route]
    # Its batches within a span, and those that the runs after the one with a given last batch would have had.
    within: Callable[[Batch], Sequence[Batch]]
    following: Callable[[Batch], Sequence[Batch]]
    empty_batch_erases: bool

    @property
    def _is_apart(self) -> bool:
        """It is not the job's work, so it neither pays the job's debts nor leaves the job any."""
        return self.state.is_sampled or (self.state.is_one_off and not self.state.job)

    def _debts(self, window: Sequence[Batch], is_backfill: bool) -> Batches:
        """With those of an outage, and those that its parents have paid late. A backfill takes on neither."""
        built, known = self.state.table.built, self.state.table.batches or Batches([], [])
        if not (built and built.request == self.state.request.id):
            known = replace(known, owed=sorted({*known.owed} - {*known.one_off}), one_off=[])
        if is_backfill or self._is_apart or not window:
            return known
        latest = known.latest or (known.window[-1] if known.window and built and not built.mode else None)
        missed = {each for each in (self.following(latest) if latest else ()) if not _is_within(each, known.filled)}
        passing = self._passing(known)
        heard = [key for key in self.late_above if key not in passing]
        for key in {*heard} - {*known.heard}:
            span, taken = self.late_above[key], known.taken.get(key, [])
            missed.update(each for each in self.within(span) if not _is_within(each, taken))
        owed = {*known.owed, *(batch for batch in missed if batch < window[0])}
        latest = max(window[-1], latest or window[-1])
        return replace(known, owed=sorted(owed), latest=latest, heard=heard, passing=passing, filled=[], taken={})

    def _passing(self, known: Batches) -> dict[str, dict[str, float]]:
        """Its parents' late spans that a table in between still lacks, each with the tables that hold it."""
        new = {key: route for key, route in self.routes.items() if key not in known.heard}
        holders = {key: route.holders(known.passing.get(key, {})) for key, route in new.items()}
        return {key: holders[key] for key, route in new.items() if len(holders[key]) < len(route.tables)}

    def _arrived(self, known: Batches) -> set[str]:
        return self.late_above.keys() - known.heard - self._passing(known).keys()

    def _passed_over(self, window: Sequence[Batch]) -> set[Batch]:
        """Those of a period in which it did not run, and which its lookback still reaches."""
        latest = self.state.table.batches and self.state.table.batches.latest
        return {batch for batch in window if latest and batch > latest and not self._is_apart}

    def _made_up(self, due: set[Batch]) -> set[Batch]:
        """Those of such a period that a backfill loads. The models below may not be in it."""
        latest = self.state.table.batches and self.state.table.batches.latest
        return due.intersection(self.following(latest)) if latest and self._fills else set()

    def skipped(self, window: Sequence[Batch]) -> TableRecord:
        if self._is_apart:
            return self.state.table
        known = self._debts(window, is_backfill=False)
        return replace(self.state.table, batches=replace(known, window=[], owed=sorted({*known.owed, *window})))

    def decide(self, seen: Observation, compiled: Compiled) -> Decision:
        table, request, decision = self.state.table, self.state.request, self.judge(seen)
        if table.is_damaged and not (compiled.replaces or compiled.backfill or self.state.order.force):
            return Decision(Action.FAIL, Explanation(Why.BATCHES_IN_DOUBT))
        known = self._debts(compiled.window, bool(compiled.backfill))
        self._kept = sorted({*known.owed} - {*known.one_off, *compiled.window}) if self._is_apart else []
        owed = {*known.owed} - {*self._kept}
        if decision.reuses and (not owed or decision.reason.why is Why.MAY_LAG):
            return self._renewing(decision, seen)
        begun, window = table.built, set(compiled.window)
        if compiled.replaces and window and known.latest and not compiled.backfill:
            # Its request may be older than the batches that other runs have loaded since.
            window.update(self.within((max(window)[1], known.latest[1])))
        is_same_work = begun and known.window and (begun.request, begun.mode) == (request.id, seen.mode)
        if is_same_work:
            window.update(known.window)
        due = window if compiled.replaces else window | owed
        # A hook or a step may clear the whole window before each attempt.
        was_written = begun and request.suspects.get(loaded(self.state.node.key), 0) > begun.attempt
        is_cleared = was_written or seen.clears_itself
        if begun and is_same_work and owed and not (is_cleared or retry_obstacle(begun, seen, request)):
            due = due if self.state.describe().kind == "missing" else owed
        reason = decision.reason
        if owed and (owed == due or owed - set(compiled.window)):
            reason = Explanation(Why.OWED, detail=count(len(owed), "batch", "batches"))
        is_reload = bool(compiled.backfill) or (compiled.replaces and self._is_apart)
        self._is_partial, self._fills = not due >= window, is_reload and not self.state.is_sampled
        overdue = (owed | self._passed_over(compiled.window)) & due
        if self.state.is_sampled:
            self._kept = known.owed
        else:
            overdue -= {*(() if compiled.backfill else compiled.window[-1:]), *known.one_off}
            known = _paid_late(known, overdue | self._made_up(due))
        one_off = sorted({*known.one_off, *due - {*known.owed}}) if self._is_apart else []
        known = replace(known, window=sorted(window | due), owed=sorted({*due, *self._kept}), one_off=one_off)
        self._begun = begun if begun and self._is_partial else self.begun(seen)
        self.record = replace(
            self._marked(seen),
            built=self._begun,
            batches=known,
            is_damaged=False,
            is_sample=self.state.leaves_sample,
            is_cleared=table.is_cleared or compiled.replaces,
        )
        # An earlier run has loaded these in part, and their source may have let its rows go since.
        latest = table.batches and table.batches.latest
        loaded_before = [each for each in due - set(compiled.window) if latest and each <= latest]
        return Decision(
            Action.BUILD,
            reason,
            self.record,
            batches=sorted(due),
            keeps_rows=self._is_partial,
            loaded_before=loaded_before if self.empty_batch_erases and not compiled.replaces else (),
        )

    def after_batch(self, batch: Batch) -> None:
        known = self.record.batches
        assert known
        known = replace(known, owed=[each for each in known.owed if each != batch or each in self._kept])
        is_whole = datetime.fromisoformat(batch[1]).timestamp() <= self.state.request.now
        if self._fills and is_whole:
            keys = (key for key in self._arrived(known) if _overlaps(batch, self.late_above[key]))
            taken = known.taken | {key: _joined([*known.taken.get(key, []), batch]) for key in keys}
            known = replace(known, filled=_joined([*known.filled, batch]), taken=taken)
        self.record = replace(self.record, batches=known)
        self.state.keep(self.record, False)

    def completed(self, built: Built) -> TableRecord:
        assert self.record.batches
        if self._is_partial:
            # Its earlier batches read the inputs as they were then.
            built = replace(built, inputs=self._begun.inputs, attempt=self._begun.attempt)
        return replace(super().completed(built), batches=replace(self.record.batches, owed=self._kept, one_off=[]))


def _paid_late(known: Batches, late: Collection[Batch]) -> Batches:
    """With more spans for the microbatch models below to hear of."""
    new, now = {uuid.uuid4().hex[:12]: span for span in _joined(late)}, round(time.time(), 3)
    spans, times = known.late | new, known.paid_at | dict.fromkeys(new, now)
    old = {key for key in list(spans)[:-_MOST_SPANS] if times.get(key, 0) < now - _SECONDS_TO_HEAR}
    spans = {key: span for key, span in spans.items() if key not in old}
    return replace(known, late=spans, paid_at={key: times[key] for key in spans if key in times})


def _is_within(batch: Batch, spans: Sequence[Batch]) -> bool:
    return any(start <= batch[0] and batch[1] <= end for start, end in spans)


def _overlaps(one: Batch, other: Batch) -> bool:
    return one[0] < other[1] and other[0] < one[1]


def _joined(spans: Collection[Batch]) -> list[Batch]:
    joined: list[Batch] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined
