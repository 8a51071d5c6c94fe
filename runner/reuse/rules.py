"""What each kind of node makes of an observation, and what its record becomes when it has run."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from dataclasses import replace as amend
from enum import Enum, auto
from functools import cached_property

from msgspec.structs import replace

from runner.phrases import count
from runner.project.node import Compiled, NodeSpec
from runner.project.reasons import Explanation, Why
from runner.protocol import BuildOrder
from runner.records import CALLERS, Appends, Batch, Batches, Built, TableRecord, Tokens
from runner.reuse import appends
from runner.reuse.currency import Action, Decision, Observation, RequestState, decide, retry_obstacle
from runner.warehouse.base import Description


class Leaves(Enum):
    """What a build makes. All but a table are replaced by their own job's first build."""

    TABLE = auto()
    # Made for a job that stops at it, which goes on reading it.
    STAND_IN = auto()
    SAMPLE = auto()


@dataclass(frozen=True)
class NodeState:
    """What is known of a node before it is compiled."""

    node: NodeSpec
    order: BuildOrder
    request: RequestState
    table: TableRecord
    # Its last build or pass, if that is complete.
    earlier: Built | None
    must_build: Why | None
    parent_revisions: str
    # A `state:` term found that something else has written its table.
    is_modified: bool
    leaves: Leaves
    # It gets one-off vars or a backfill's window.
    is_one_off: bool
    # Its table as it is at the time of the call: by its stamp, and with all of its rows counted.
    describe: Callable[[], Description]
    count: Callable[[], Description]

    @property
    def leaves_sample(self) -> bool:
        return self.leaves is not Leaves.TABLE


class Rule:
    """For a table, a view or a test."""

    def __init__(self, state: NodeState) -> None:
        self.state = state
        self._can_be_made_again = False

    def unserved_triggers(self) -> list[str]:
        """If there are any, it sees only these in DBT_RUN_TRIGGERS."""
        return []

    def needs_own_stamp(self, seen: Observation) -> bool:
        """That costs a call, and can only add a reason to build."""
        earlier = self.state.earlier
        may_reuse = earlier and (not self.state.must_build or earlier.request == self.state.request.id)
        return seen.reads_itself or bool(may_reuse and (seen.input_columns or self.judge(seen).reuses))

    def judge(self, seen: Observation) -> Decision:
        # A hook may have moved a watermark that is kept in another table.
        self._can_be_made_again = not self.state.node.forbids_refresh and seen.writes == frozenset()
        return decide(self.state.earlier, seen, self.state.request, self.state.must_build)

    def decide(self, seen: Observation, compiled: Compiled) -> Decision:
        state, decision = self.state, self.judge(seen)
        if decision.reuses:
            return self._renewing(decision)
        if state.leaves_sample:
            # Until it is whole, no one may take it for a table that its own job has built.
            return amend(decision, mark=TableRecord(is_dirty=True, is_sample=True))
        # A record that is missing or dirty already says to build.
        if state.node.is_test or not state.earlier:
            return decision
        return amend(decision, mark=replace(state.table, is_dirty=True))

    def _renewing(self, decision: Decision) -> Decision:
        """A table can be current under a new recipe, and must then no longer count as modified."""
        state, earlier = self.state, decision.reused
        assert earlier
        follows = replace(earlier, recipe=state.node.recipe, parent_revisions=state.parent_revisions)
        if decision.reason.why is Why.CURRENT and not (state.is_one_off or state.leaves_sample):
            follows = replace(follows, is_one_off=False, is_behind=False)
        if follows != earlier and (decision.reason.why is Why.CURRENT or earlier.request == state.request.id):
            return amend(decision, renewed=replace(follows, revision=uuid.uuid4().hex))
        return decision

    def begun(self, seen: Observation) -> Built:
        state, earlier = self.state, self.state.earlier
        is_same = earlier and (earlier.recipe, earlier.parent_revisions) == (seen.recipe, state.parent_revisions)
        inputs = {key: found.stamp for key, found in seen.inputs.items()}
        is_one_off = state.is_one_off or state.leaves_sample
        was_current = earlier and not earlier.is_behind and earlier.inputs == inputs
        return Built(
            recipe=seen.recipe,
            inputs=inputs,
            loads={key: found.load for key, found in seen.inputs.items() if found.load},
            input_columns=seen.input_columns,
            mode=seen.mode,
            day=seen.day,
            revision=earlier.revision if earlier and is_same and not state.is_modified else uuid.uuid4().hex,
            parent_revisions=state.parent_revisions,
            request=state.order.request,
            attempt=state.order.attempt,
            run_id=state.order.run_id,
            at=round(time.time(), 3),
            is_one_off=is_one_off,
            is_behind=is_one_off and not (was_current and earlier and earlier.recipe.has_code_of(seen.recipe)),
        )

    def paid(self, batch: Batch) -> TableRecord:
        raise NotImplementedError

    def failed(self, table: TableRecord, seen: Observation) -> TableRecord:
        if not self.state.leaves_sample:
            return table
        # Its table may be there all the same, and only its stamp can show later that it is still the sample.
        return replace(table, built=replace(self.begun(seen), stamp=self.state.describe().stamp))

    def completed(self, table: TableRecord, built: Built) -> TableRecord:
        is_stand_in = self.state.leaves is Leaves.STAND_IN and self._can_be_made_again
        return TableRecord(built, is_sample=is_stand_in or self.state.leaves is Leaves.SAMPLE, is_stand_in=is_stand_in)


class AppendRule(Rule):
    """For a blind append, which runs once for each trigger."""

    def __init__(self, state: NodeState, reads_triggers: bool, is_refresh: bool, is_reloaded: bool) -> None:
        super().__init__(state)
        self._order = state.order
        self._reads_triggers = reads_triggers
        self._is_refresh = is_refresh
        self._is_reloaded = is_reloaded
        self._is_adding = False

    @property
    def _tokens(self) -> Tokens:
        """A model that does not depend on the list also serves the triggers that were set aside."""
        listed = [token for tokens in self._order.triggers.values() for token in tokens]
        triggers = dict.fromkeys(self._order.pending, listed) if self._reads_triggers else self._order.pending
        return triggers | {CALLERS: self._order.caller}

    @cached_property
    def _now(self) -> Description:
        return self.state.count()

    @cached_property
    def _appends(self) -> Appends:
        known = self.state.table.appends or Appends()
        if self.state.table.is_damaged:
            known = appends.taken_as_served(known, self._tokens, is_sure=False)
        return appends.without_consumed(appends.settle(known, self._now), self._order.pending)

    def unserved_triggers(self) -> list[str]:
        """With none left it is only compiled, and sees them all, since an empty list could trip its SQL."""
        if self._is_refresh or not self._order.pending:
            return []
        return appends.unserved(self._order.triggers, self._appends.served.get(next(iter(self._order.pending)), {}))

    def decide(self, seen: Observation, compiled: Compiled) -> Decision:
        self._reads_triggers |= compiled.has_read_triggers
        table, tokens = self.state.table, self._tokens
        known = replace(self._appends, reads_triggers=self._appends.reads_triggers or self._reads_triggers)
        origin = next(iter(tokens))
        # For each trigger, or else for the caller: None if it is not served, and else whether that is sure.
        states = [known.served.get(origin, {}).get(token) for token in tokens[origin]]
        # A full refresh replaces its rows, so nothing can double.
        decision = self.judge(seen) if self._is_refresh else self._by_states(states)
        if decision.action is Action.FAIL:
            is_news = decision.reason.why is Why.ROWS_IN_DOUBT
            return amend(decision, mark=replace(table, appends=known, is_damaged=False) if is_news else None)
        self._is_adding = decision.action is Action.BUILD
        if not self._is_adding:
            known = appends.taken_as_served(known, tokens)
        elif self._is_refresh:
            known = appends.begun(known, tokens, self._now, replaces=True)
        else:
            served = [token for token, state in zip(tokens[origin], states, strict=True) if state is not None]
            known = appends.taken_as_served(known, {origin: served})
            fresh = {key: [t for t in each if t not in known.served.get(key, {})] for key, each in tokens.items()}
            known = appends.begun(known, fresh, self._now, replaces=False)
        record = replace(table, appends=known, is_dirty=decision.executes, is_damaged=False)
        return amend(decision, mark=record if record != table else None)

    def _by_states(self, states: list[bool | None]) -> Decision:
        if False in states and not self._order.force:
            return Decision(Action.FAIL, Explanation(Why.ROWS_IN_DOUBT))
        if self._is_reloaded and None not in states and not self._order.force:
            return Decision(Action.FAIL, Explanation(Why.RELOADED))
        if not self._order.pending and states == [True, None]:
            return Decision(Action.FAIL, Explanation(Why.OTHER_VARS))
        if None in states:
            return Decision(Action.BUILD, Explanation(Why.APPENDS))
        if self.state.table.is_dirty:
            return Decision(Action.FINISH_HOOKS, Explanation(Why.HOOKS_UNFINISHED))
        return Decision(Action.REUSE, Explanation(Why.HAS_APPENDED), reused=self.state.earlier)

    def failed(self, table: TableRecord, seen: Observation) -> TableRecord:
        assert table.appends
        return replace(table, appends=appends.failed(table.appends, self.state.count())) if self._is_adding else table

    def completed(self, table: TableRecord, built: Built) -> TableRecord:
        assert table.appends
        known = appends.landed(table.appends, self.state.count()) if self._is_adding else table.appends
        return replace(super().completed(table, replace(built, statement="")), appends=known)


class BatchRule(Rule):
    """For a microbatch model, whose record says which batches its table is still owed."""

    def __init__(self, state: NodeState, is_sampled: bool) -> None:
        super().__init__(state)
        self._is_sampled = is_sampled

    def decide(self, seen: Observation, compiled: Compiled) -> Decision:
        table, request, decision = self.state.table, self.state.request, self.judge(seen)
        if table.is_damaged and not (compiled.replaces or compiled.backfill or self.state.order.force):
            return Decision(Action.FAIL, Explanation(Why.BATCHES_IN_DOUBT))
        owed = set(table.batches.owed if table.batches else ())
        if decision.reuses and not owed:
            return self._renewing(decision)
        begun, window = table.built, set(compiled.window)
        is_same_work = begun and table.batches and (begun.request, begun.mode) == (request.id, seen.mode)
        if is_same_work and table.batches:
            window.update(table.batches.window)
        due = window if compiled.replaces or self._is_sampled else window | owed
        if begun and is_same_work and owed and not retry_obstacle(begun, seen, request):
            due = due if self.state.describe().kind == "missing" else owed
        reason = decision.reason
        if owed and (owed == due or owed - set(compiled.window)):
            reason = Explanation(Why.OWED, detail=count(len(owed), "batch", "batches"))
        self._is_partial = not due >= window
        # A sample pays no debt.
        self._kept = owed if self._is_sampled else set()
        self._owed, self._window = due | self._kept, sorted(window | due)
        self._begun = begun if begun and self._is_partial else self.begun(seen)
        return Decision(Action.BUILD, reason, self._record(), batches=sorted(due), keeps_rows=self._is_partial)

    def _record(self) -> TableRecord:
        batches = Batches(self._window, sorted(self._owed))
        return TableRecord(self._begun, is_dirty=True, batches=batches, is_sample=self.state.leaves_sample)

    def paid(self, batch: Batch) -> TableRecord:
        self._owed -= {batch} - self._kept
        return self._record()

    def completed(self, table: TableRecord, built: Built) -> TableRecord:
        if self._is_partial:
            # Its earlier batches read the inputs as they were then.
            built = replace(built, inputs=self._begun.inputs, loads=self._begun.loads, attempt=self._begun.attempt)
        return replace(super().completed(table, built), batches=Batches(self._window, sorted(self._kept)))
