"""The turn of a blind append, which runs once for each trigger."""

from functools import cached_property
from typing import Any

from msgspec.structs import replace

from runner.records import CALLERS, Appends, Built, TableRecord, Tokens
from runner.worker.reuse import appends
from runner.worker.reuse.blueprint import Rendering
from runner.worker.reuse.catalog import Description
from runner.worker.reuse.currency import Decision
from runner.worker.reuse.visit import Action, CannotSay, Visit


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
