"""What a node makes of an observation, and what its record becomes when it has run."""

import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from dataclasses import replace as amend

from msgspec.structs import replace

from runner.project.node import Compiled, NodeSpec
from runner.project.reasons import Explanation, Why
from runner.project.trace import PER_RUN
from runner.protocol import BuildOrder
from runner.records import Batch, Built, Recipe, TableRecord, Trace
from runner.reuse.currency import Action, Decision, Observation, RequestState, decide
from runner.sql import Name
from runner.warehouse.base import Description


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
    revisions_above: str
    has_failed: bool
    # A `state:` term found that something else has written its table.
    is_modified: bool
    # The first real build of what it makes must start from nothing.
    leaves_sample: bool
    is_stand_in: bool
    is_sampled: bool
    job: str
    target: str
    paths: tuple[str, ...]
    tests_due: list[str]
    is_named: bool
    # By the words of its code, or of an ancestor's.
    reads_one_off_vars: bool
    # It gets one-off vars, a backfill's window, --empty or --sample.
    is_one_off: bool
    # Its table, as the run last saw it and as it is at this moment.
    describe: Callable[[], Description]
    look: Callable[[], Description]
    recipe_by: Callable[[Trace], Recipe]
    # A node below it that is still to run, and that reads the id or the time of the run: at all, or to choose rows.
    reader_of_run_value: Callable[[bool], str | None]
    # One that is still to run, and may read one of these tables.
    reader_by_name: Callable[[Collection[Name]], str | None]
    # One of these that this attempt's start hooks or steps have rewritten. Empty if they may have rewritten any.
    rewritten_at_start: Callable[[Collection[Name]], str | None]
    # Saves its record, and waits for the store if told to.
    keep: Callable[[TableRecord, bool], None]


@dataclass
class Rule:
    """For a table, a view or a test."""

    state: NodeState
    # As it stands while the node runs.
    record: TableRecord = field(init=False, default=TableRecord())

    def unserved_triggers(self) -> list[str]:
        """If there are any, it sees only these in DBT_RUN_TRIGGERS."""
        return []

    @property
    def has_served(self) -> bool:
        """It will add no row in this run, so its Jinja must not drain or mark its inputs again."""
        return False

    def needs_own_stamp(self, seen: Observation) -> bool:
        """That costs a call, and can only add a reason to build."""
        earlier = self.state.earlier
        may_reuse = earlier and (not self.state.must_build or earlier.request == self.state.request.id)
        if self.state.is_sampled and self.state.node.accumulates:
            # It shows afterwards whether the sample has cost it any rows.
            return True
        return seen.reads_itself or bool(may_reuse and (seen.input_columns or self.judge(seen).reuses))

    def judge(self, seen: Observation) -> Decision:
        state = self.state
        decision = decide(state.earlier, seen, state.request, state.must_build)
        if (
            decision.reason.why is Why.MAY_LAG
            and state.earlier
            and state.earlier.revisions_above != state.revisions_above
        ):
            return Decision(Action.BUILD, Explanation(Why.REVISED_ABOVE))
        is_kept = decision.reason.why is Why.EARLIER_ATTEMPT
        if is_kept and not PER_RUN.isdisjoint(seen.used) and (reader := state.reader_of_run_value(False)):
            return Decision(Action.BUILD, Explanation(Why.RUN_VALUE_NEEDED, reader))
        if is_kept and seen.scratch and (reader := state.reader_by_name(seen.scratch)):
            return Decision(Action.BUILD, Explanation(Why.SCRATCH_NEEDED, reader))
        if is_kept and seen.writes and state.rewritten_at_start(seen.writes) is not None:
            return Decision(Action.BUILD, Explanation(Why.HOOKS_UNDONE))
        return decision

    def decide(self, seen: Observation, compiled: Compiled) -> Decision:
        state, decision = self.state, self.judge(seen)
        if decision.reuses:
            return self._renewing(decision, seen)
        # A record that is missing or dirty already says to build, but not that its table may be unfit to stop at.
        may_be_unfit = (
            (state.is_sampled and not state.node.is_test) or seen.clears_itself or self._is_stand_in(seen.is_reached)
        )
        is_needed = may_be_unfit or (state.earlier and not state.node.is_test)
        self.record = self._marked(seen) if is_needed else state.table
        return amend(decision, mark=self.record if is_needed else None)

    def _is_stand_in(self, is_reached: bool) -> bool:
        state = self.state
        is_unasked = not (state.is_named or state.node.is_test) and (state.is_one_off or is_reached)
        return state.is_stand_in or is_unasked

    def _marked(self, seen: Observation) -> TableRecord:
        """Until it is whole, no one may take a sample or a stand-in for a table that its own job has built."""
        state = self.state
        table = TableRecord(is_sample=True) if state.leaves_sample else state.table
        is_stand_in = table.is_stand_in or state.is_sampled or self._is_stand_in(seen.is_reached)
        return replace(table, is_dirty=True, is_stand_in=is_stand_in and not state.node.is_test)

    def _renewing(self, decision: Decision, seen: Observation) -> Decision:
        """A table can be current under a new recipe, and must then no longer count as modified."""
        state, earlier = self.state, decision.reused
        assert earlier
        if state.is_stand_in and state.tests_due:
            decision = amend(decision, mark=replace(state.table, is_stand_in=True, tests_due=state.tests_due))
        follows = replace(earlier, parent_revisions=state.parent_revisions)
        if earlier.trace and decision.reason.why is Why.CURRENT:
            trace = replace(
                earlier.trace, compiling=seen.used if seen.recipe != earlier.recipe else earlier.trace.compiling
            )
            follows = replace(follows, trace=trace, recipe=state.recipe_by(trace))
            if earlier.is_one_off and not (state.is_one_off or seen.is_reached):
                follows = replace(follows, is_one_off=False)
        if follows != earlier and (decision.reason.why is Why.CURRENT or earlier.request == state.request.id):
            return amend(decision, renewed=replace(follows, revision=uuid.uuid4().hex))
        return decision

    def begun(self, seen: Observation) -> Built:
        state, earlier = self.state, self.state.earlier
        is_same = earlier and (earlier.recipe, earlier.parent_revisions) == (seen.recipe, state.parent_revisions)
        is_one_off = state.is_one_off or seen.is_reached
        is_revised = state.is_modified or state.has_failed or (earlier and earlier.is_one_off and not is_one_off)
        # A table stays its job's when an override builds it.
        origin = state.order.origin or (state.table.built.origin if state.table.built and state.order.override else "")
        return Built(
            recipe=state.recipe_by(trace := Trace(seen.used)),
            trace=trace,
            sql=seen.sql,
            inputs={key: found.stamp for key, found in seen.inputs.items()},
            is_anew=seen.is_anew,
            input_columns=seen.input_columns,
            mode=seen.mode,
            day=seen.day,
            ranks_input=seen.ranks_input,
            revision=earlier.revision if earlier and is_same and not is_revised else uuid.uuid4().hex,
            parent_revisions=state.parent_revisions,
            revisions_above=state.revisions_above,
            request=state.order.request,
            attempt=state.order.attempt,
            run_id=state.order.run_id,
            at=round(time.time(), 3),
            job=state.job,
            target=state.target,
            paths=state.paths if state.node.accumulates else (),
            is_one_off=is_one_off,
            is_sampled=state.is_sampled,
            origin=origin if seen.is_from_triggers else "",
        )

    def before_statement(self, is_sql: bool, used: frozenset[str]) -> str:
        """Its rows are about to be sent. Give the id for that job, if it needs one."""
        return ""

    def after_statement(self, rows_affected: int | None) -> None:
        pass

    def after_commit(self) -> None:
        pass

    def after_hook(self, hook: str) -> None:
        pass

    def after_batch(self, batch: Batch) -> None:
        pass

    def failed(self, seen: Observation) -> TableRecord:
        if not self.state.leaves_sample:
            return self.record
        # Its table may be there all the same, and only its stamp can show later that it is still the sample.
        table = self.state.describe()
        return replace(self.record, built=replace(self.begun(seen), stamp=table.stamp, content=table.content))

    def completed(self, built: Built) -> TableRecord:
        state = self.state
        is_stand_in = self._is_stand_in(built.is_one_off) or bool(state.tests_due)
        return TableRecord(built, is_sample=state.leaves_sample, is_stand_in=is_stand_in, tests_due=state.tests_due)
