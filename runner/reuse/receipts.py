"""The rule for an incremental model or a snapshot: rows that landed for a request are never sent again."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from dataclasses import replace as amend
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from runner.project.node import Compiled, Repeat
from runner.project.reasons import Explanation, Why
from runner.project.trace import PER_RUN, TRIGGERS, Use
from runner.records import CALLERS, MARKERS, Appends, Built, Receipt, TableRecord, Tokens, digest
from runner.reuse import appends
from runner.reuse.currency import Action, Decision, HookEffects, Observation, loaded
from runner.reuse.rules import Rule
from runner.sql import code_of
from runner.sql.templates import may_write

_MOST_UNFINISHED = 10


class Above(NamedTuple):
    """The keys of the tables above a model, and those in the traces of its ancestors."""

    tables: set[str]
    used: set[str]


@dataclass(kw_only=True)
class ReceiptRule(Rule):
    # The settled receipts, which the planner has read too.
    known: Appends
    settle: Callable[[Appends], Appends]
    new_job: Callable[[], str]
    # By what it was compiled to, or else by a rehearsal.
    repeat_of: Callable[[Compiled | None], Repeat]
    above: Callable[[], Above]
    definitions_of: Callable[[Collection[str]], dict[str, str]]
    suspects: Mapping[str, int]
    reads_triggers: bool
    # Other than by the words of a model that it reads.
    is_fed_triggers: Callable[[], bool]
    is_refresh: bool
    is_marked_at_end: Callable[[], bool]

    def __post_init__(self) -> None:
        order, table = self.state.order, self.state.table
        if table.is_damaged:
            self.known = appends.taken_as_served(self.known, self._tokens, is_sure=False)
        self.known = appends.without_consumed(self.known, order.pending)

    @property
    def _tokens(self) -> Tokens:
        """A model that does not depend on the list also serves the triggers that were set aside."""
        order = self.state.order
        listed = [token for tokens in order.triggers.values() for token in tokens]
        triggers = dict.fromkeys(order.pending, listed) if self.reads_triggers else order.pending
        markers = list(appends.by_marker(order.triggers))
        return triggers | {CALLERS: order.caller} | ({MARKERS: markers} if markers else {})

    @cached_property
    def _repeat(self) -> Repeat:
        """A first build does not take the branch that shows it."""
        if self.has_served and any(may_write(code_of(sql)) for sql in self._compiled.queries):
            # Those writes were left out, so its SQL must not run.
            return Repeat.UNSAFE
        return self.repeat_of(None if self._compiled.replaces else self._compiled)

    def unserved_triggers(self) -> list[str]:
        """With none left it is only compiled, and sees them all, since an empty list could trip its SQL."""
        order = self.state.order
        left = appends.unserved(order.triggers, self.known.served.get(order.origin, {}))
        is_partly_served = 0 < len(left) < len(order.triggers) and not self.is_refresh
        is_shortened = is_partly_served and self.repeat_of(None) is Repeat.UNSAFE
        self._sees_served = is_partly_served and not is_shortened
        return left if is_shortened else []

    @cached_property
    def has_served(self) -> bool:
        return not self.is_refresh and None not in self._states and self.repeat_of(None) is Repeat.UNSAFE

    def decide(self, seen: Observation, compiled: Compiled) -> Decision:
        self._seen, self._compiled, state = seen, compiled, self.state
        self.reads_triggers |= seen.has_read_triggers
        decision = self._decision = self._with_hooks_as_sent(self._by_receipts(self.judge(seen)))
        known = replace(self.known, reads_triggers=self.known.reads_triggers or self._has_gone_by_triggers)
        if decision.action is Action.FAIL:
            # Rows that come later must not clear the doubt. An open receipt keeps it by itself.
            is_news = decision.reason.why is Why.ROWS_IN_DOUBT and not known.latest
            return amend(decision, mark=replace(state.table, appends=known, is_damaged=False) if is_news else None)
        if decision.reuses and decision.reason.why is not Why.HAS_APPENDED:
            return self._renewing(decision, seen)
        if self._goes_by_tokens and not self.is_refresh:
            # `--force` has answered any doubt.
            is_done = decision.action is not Action.BUILD
            served = {
                key: [t for t in each if is_done or t in known.served.get(key, ())]
                for key, each in self._tokens.items()
            }
            known = appends.taken_as_served(known, served)
        if decision.action is not Action.BUILD and known.latest and self._owed is known.latest:
            known = replace(known, latest=replace(known.latest, state="landed"))
        self.record = replace(self._marked(seen) if decision.executes else state.table, appends=known, is_damaged=False)
        # Otherwise the receipt is the first thing that it writes.
        is_early = compiled.pre_hooks or decision.action is not Action.BUILD
        return amend(decision, mark=self.record if is_early and self.record != state.table else None)

    @property
    def _has_gone_by_triggers(self) -> bool:
        """After a full refresh it would append again, so a computed name of a variable is no reason to say so."""
        seen = self._seen
        return self.reads_triggers and (
            seen.has_read_triggers or seen.is_from_triggers or TRIGGERS in self.above().used or self.is_fed_triggers()
        )

    def _by_receipts(self, usual: Decision) -> Decision:
        state, seen, latest = self.state, self._seen, self.known.latest
        if self.is_refresh or (usual.reuses and usual.reason.why is not Why.EARLIER_ATTEMPT and not state.is_named):
            # A refresh replaces its rows, so nothing can double.
            return usual
        if self._repeat is Repeat.UNSAFE and not (state.is_named or state.is_sampled or usual.reuses):
            # With no rows to go by, Jinja may have left a watermark out.
            is_empty = self._compiled.queries and self.repeat_of(None) and not appends.rows_of(state.describe())
            return usual if is_empty else _failing(Why.NOT_TO_BE_ADDED)
        if state.table.is_dirty and self._repeat is not Repeat.SAFE:
            if state.table.appends is None and state.order.attempt > 1:
                # An earlier attempt began it and left no receipt.
                self.known = appends.taken_as_served(self.known, self._tokens, is_sure=False)
            elif latest and (decision := self._with_watermark_behind(latest)):
                return decision
        if self._goes_by_tokens:
            return self._by_tokens(usual)
        if not (latest and state.table.is_dirty and latest.request == state.order.request and self._is_as_sent(latest)):
            return usual
        # Its post-hooks may need what a pre-hook makes, and a pre-hook may delete its rows.
        if seen.prepares_tables or self._picks_this_run(latest) or any(each.doubt for each in seen.row_inputs.values()):
            return usual
        moved = self._moved_since(latest)
        outdated = {key for key, hook in seen.post_hooks.items() if moved & hook.reads - hook.writes}
        return self._finishing(replace(latest, hooks=[hook for hook in latest.hooks if hook not in outdated]))

    @property
    def _hook_values(self) -> dict[str, str]:
        used = self._compiled.used_by_hook
        keys = {hook: {*Use.VAR.among(each), *Use.VARIABLE.among(each)} - PER_RUN for hook, each in used.items()}
        return {hook: digest(self.definitions_of(each))[:12] for hook, each in keys.items() if each}

    def _with_hooks_as_sent(self, decision: Decision) -> Decision:
        """A hook that is owed to one day's rows would go by another day's vars."""
        is_finishing = decision.action is Action.FINISH_HOOKS
        owed = (self._owed if is_finishing else None) or self.known.latest
        if not (owed and (is_finishing or decision.hooks_first)) or self.state.order.force:
            return decision
        hooks, now = self._unfinished(owed) if is_finishing else decision.hooks_first, self._hook_values
        differs = any(hook in now and owed.hook_values.get(hook, now[hook]) != now[hook] for hook in hooks)
        if differs and self._repeat is Repeat.SAFE:
            return Decision(Action.BUILD, Explanation(Why.CODE_CHANGED))
        return _failing(Why.HOOK_VALUES) if differs else decision

    def _is_as_sent(self, receipt: Receipt) -> bool:
        """Its rows have landed, and its statement would give no others."""
        seen = self._seen
        # A first build takes another branch, and a watermark that Jinja fetches has moved on.
        is_same_code = receipt.code == self._code and (receipt.replaces or seen.may_vary)
        return (
            receipt.state == "landed"
            and (is_same_code or receipt.sql == digest([seen.sql, seen.day]))
            and receipt.values == digest(self.definitions_of(receipt.used))
            and not self._has_new_rows(receipt)
        )

    def _moved_since(self, receipt: Receipt) -> set[str]:
        """A first build may not have read them all."""
        return {key for key, now in self._seen.inputs.items() if receipt.inputs.get(key, now.stamp) != now.stamp}

    def _has_new_rows(self, receipt: Receipt) -> bool:
        return not self._moved_since(receipt).isdisjoint(self._seen.row_inputs)

    def _unfinished(self, receipt: Receipt) -> dict[str, HookEffects]:
        return {key: hook for key, hook in self._seen.post_hooks.items() if key not in receipt.hooks}

    def _picks_this_run(self, receipt: Receipt) -> bool:
        hooks = self._unfinished(receipt).values()
        return any(hook.picks_this_run and self.state.node.key in hook.reads for hook in hooks)

    def _with_watermark_behind(self, latest: Receipt) -> Decision | None:
        """If a post-hook that writes a table above it did not finish."""
        above = self._feeding
        if not (moving := {key: hook for key, hook in self._unfinished(latest).items() if hook.writes & above}):
            return None
        if self._is_as_sent(latest) and not (self.reads_triggers and None in self._states):
            return self._finishing(latest)
        # A hook that goes by the model's own table passes over nothing. It must come before the watermark is read.
        is_exact = all(self.state.node.key in hook.reads for hook in moving.values())
        if self._repeat is Repeat.AFTER_HOOKS and is_exact and not self._compiled.queries:
            return Decision(Action.BUILD, Explanation(Why.HOOKS_UNFINISHED), hooks_first=list(moving))
        return None if self.state.order.force else _failing(Why.WATERMARK_BEHIND)

    @property
    def _feeding(self) -> set[str]:
        """The keys of the tables that its rows may come from. What only a post-hook reads is not among them."""
        return self.above().tables.union(self._seen.row_inputs, self._seen.pre_hook_inputs)

    @property
    def _goes_by_tokens(self) -> bool:
        """A hook's emptying of a table protects nothing if the retry itself has filled that table again."""
        if self._repeat is Repeat.AFTER_HOOKS:
            return False in self._states or self._is_reloaded
        return self._repeat is Repeat.UNSAFE

    @property
    def _is_reloaded(self) -> bool:
        """Since its rows were sent, a step or a hook of this request has loaded other rows into a table above it."""
        sent = (self.known.latest, self.state.table.built)
        attempt = max((each.attempt for each in sent if each and each.request == self.state.order.request), default=0)
        tables = self._feeding if self.suspects else set()
        if self._repeat is Repeat.AFTER_HOOKS:
            # A watermark keeps out what is loaded again, wherever its hook does not write.
            tables &= {key for hook in self._seen.post_hooks.values() for key in hook.writes}
        return any(self.suspects.get(loaded(key), 0) > attempt for key in tables)

    @property
    def _code(self) -> str:
        dbt_vars = self.definitions_of(Use.VAR.among(self._seen.used))
        return digest([self._seen.recipe.body, self._compiled.config, self._seen.day, dbt_vars])

    @property
    def _owed(self) -> Receipt | None:
        """The receipt for rows of this request whose hooks may not have finished."""
        own = set(next(iter(self._tokens.values())))
        receipts = filter(None, [*self.known.unfinished, self.known.latest if self.state.table.is_dirty else None])
        return next((each for each in receipts if not each.tokens or own.intersection(_all_of(each.tokens))), None)

    @property
    def _states(self) -> list[bool | None]:
        """For each trigger, or else for the caller: None if it is not served, and else whether that is sure."""
        origin, tokens = next(iter(self._tokens.items()))
        return [self.known.served.get(origin, {}).get(token) for token in tokens]

    def _by_tokens(self, usual: Decision) -> Decision:
        state, order, states = self.state, self.state.order, self._states
        latest, built = self.known.latest, state.table.built
        if not any(self.known.served.values()) and (usual.reuses or appends.rows_of(state.describe()) != 0):
            # It was safe to repeat when it last ran, or has added no row, so only its request is on record.
            is_done = (latest.request if latest else built and built.request) == order.request
            is_done &= bool(latest or usual.reuses or not state.table.appends)
            states = [True] * len(states) if is_done else states
        if False in states and not order.force:
            return _failing(Why.ROWS_IN_DOUBT)
        if None not in states and not order.force and self._is_reloaded:
            return _failing(Why.RELOADED)
        is_retry = latest and latest.request == order.request and None not in states and not order.force
        if is_retry and latest and self._has_new_rows(latest) and self.is_marked_at_end():
            return _failing(Why.MARKED_AT_END)
        if is_retry and not self._owed and (table := state.rewritten_at_start(self._seen.writes or ())):
            return Decision(Action.FAIL, Explanation(Why.UNDONE_AT_START, table))
        if not order.pending and states[0] and (None in states or self._has_other_variables):
            return _failing(Why.OTHER_VARS)
        if self._sees_served and self.reads_triggers and not order.force:
            return _failing(Why.ROWS_IN_DOUBT)
        if None in states:
            has_added_nothing = usual.reason.why is Why.EARLIER_ATTEMPT
            return usual if has_added_nothing else Decision(Action.BUILD, Explanation(Why.APPENDS))
        if self._seen.used & PER_RUN and not order.force and (reader := state.reader_of_run_value(True)):
            return Decision(Action.FAIL, Explanation(Why.STALE_RUN_VALUE, reader))
        if self._owed and self._picks_this_run(self._owed) and not order.force:
            return Decision(Action.FAIL, Explanation(Why.STALE_RUN_VALUE, "its post-hook"))
        if self._owed or (state.table.is_dirty and not latest):
            return self._finishing(self._owed)
        return Decision(Action.REUSE, Explanation(Why.HAS_APPENDED), reused=state.table.built)

    @property
    def _variables(self) -> dict[str, str]:
        """A digest of each that it or an ancestor has read, and of a backfill's window."""
        keys = set(Use.VARIABLE.among(self._seen.used | self.above().used)) - PER_RUN
        window = {"window": self._compiled.backfill} if self._compiled.backfill else {}
        return dict.fromkeys(keys, "") | self.definitions_of(keys) | window

    @property
    def _has_other_variables(self) -> bool:
        then = self.known.variables.get(self.state.order.caller[0], {})
        return any(then.get(key, value) != value for key, value in self._variables.items())

    def _finishing(self, receipt: Receipt | None) -> Decision:
        finished, runs_pre_hooks = receipt.hooks if receipt else (), not self._seen.prepares_tables
        reason = Explanation(Why.HOOKS_UNFINISHED)
        return Decision(Action.FINISH_HOOKS, reason, finished_hooks=finished, runs_pre_hooks=runs_pre_hooks)

    def before_statement(self, is_sql: bool, used: frozenset[str]) -> str:
        seen, order, table, known = self._seen, self.state.order, self.state.look(), self._appends
        replaces = self._compiled.replaces
        # A long backlog in every record would be dead weight.
        tokens = self._tokens if self._repeat is not Repeat.SAFE else {}
        fresh = {key: [t for t in each if t not in known.served.get(key, ())] for key, each in tokens.items()}
        receipt = Receipt(
            tokens=tokens if replaces else fresh,
            state="begun",
            rows_before=appends.rows_of(table),
            content_before=table.content or table.stamp,
            replaces=replaces,
            request=order.request,
            attempt=order.attempt,
            sql=digest([seen.sql, seen.day]),
            code=self._code,
            inputs={key: now.stamp for key, now in seen.inputs.items()},
            used=used,
            values=digest(self.definitions_of(used)),
            hook_values=self._hook_values,
            job=self.new_job() if is_sql else "",
        )
        if tokens and not order.pending and (variables := self._variables):
            known = replace(known, variables=known.variables | {order.caller[0]: variables})
        earlier = known.latest if self.state.table.is_dirty else None
        if earlier and earlier.tokens and self._unfinished(earlier).keys() - set(self._decision.hooks_first):
            known = replace(known, unfinished=[*known.unfinished, replace(earlier, inputs={})][-_MOST_UNFINISHED:])
        self._keep(replace(known, latest=receipt, rows=None), is_awaited=True)
        return receipt.job

    def after_statement(self, rows_affected: int | None) -> None:
        self._amend_receipt(state="replied", rows_affected=None if self._compiled.replaces else rows_affected)

    def after_commit(self) -> None:
        if (latest := self._appends.latest) and latest.state == "replied":
            # With no job to ask about, only this shows later that a change to the table was the statement's.
            self._amend_receipt(state="committed")
            self._keep(self._appends, is_awaited=not latest.job)

    def after_hook(self, hook: str) -> None:
        if (latest := self._appends.latest) and not self._is_finishing_earlier:
            self._amend_receipt(hooks=[*latest.hooks, hook])
            self._keep(self._appends, is_awaited=False)

    @property
    def _is_finishing_earlier(self) -> bool:
        return self._decision.action is Action.FINISH_HOOKS and self._owed in self.known.unfinished

    @property
    def _appends(self) -> Appends:
        return self.record.appends or Appends()

    def _amend_receipt(self, **changes: object) -> None:
        assert self._appends.latest
        self.record = replace(
            self.record, appends=replace(self._appends, latest=replace(self._appends.latest, **changes))
        )

    def _keep(self, known: Appends, is_awaited: bool) -> None:
        self.record = replace(self.record, appends=known)
        self.state.keep(self.record, is_awaited)

    def _settled_now(self) -> Appends:
        """Its transaction has ended, one way or the other, and only its own hooks have changed the table since."""
        if (latest := self._appends.latest) and latest.state == "replied":
            self._amend_receipt(state="committed")
        return self.settle(replace(self._appends, rows=None))

    def failed(self, seen: Observation) -> TableRecord:
        known = self._settled_now()
        is_open = known.latest and known.latest.state != "landed"
        known = self._appends if is_open else replace(known, rows=appends.rows_of(self.state.look()))
        return replace(super().failed(seen), appends=known)

    def completed(self, built: Built) -> TableRecord:
        is_comparable = self._decision.action is Action.BUILD and self._repeat is not Repeat.UNSAFE
        record = super().completed(built if is_comparable else replace(built, statement=""))
        if self._repeat is Repeat.SAFE and not any(self._appends.served.values()):
            return record
        known = self._settled_now()
        known = appends.landed(known) if known.latest and known.latest.state == "committed" else known
        if self._is_finishing_earlier:
            # The latest receipt may have hooks of its own to finish.
            known = replace(known, unfinished=[each for each in known.unfinished if each != self._owed])
            record = replace(record, is_dirty=self.state.table.is_dirty)
        return replace(record, appends=replace(known, rows=appends.rows_of(self.state.look())))


def _all_of(tokens: Tokens) -> list[str]:
    return [token for each in tokens.values() for token in each]


def _failing(why: Why) -> Decision:
    return Decision(Action.FAIL, Explanation(why))
