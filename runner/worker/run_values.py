"""Which nodes pass the id or the time of a run to one another, so that a retry must not mix two attempts."""

import functools
import re
from collections.abc import Collection

from runner.project.plan import display_name, is_around_build, reachable
from runner.sql import effects
from runner.sql.templates import compares_with
from runner.worker.engine.base import Engine, Scene

_NAMES = re.compile(r"\b(invocation_id|run_started_at)\b")
_VALUE = re.compile(r"[\w:.+-]+")


class RunValues:
    def __init__(self, engine: Engine, audit_columns: Collection[str]) -> None:
        self._engine = engine
        self._audit_columns = tuple(audit_columns)
        self._holding = functools.cache(self._statements_holding)

    def reader_of(self, unique_id: str, among: Collection[str], to_choose_rows: bool) -> str | None:
        """A hook or one of these that reads such a value outside its audit columns, if the given node holds one."""
        if not self._holding(unique_id, ()):
            return None
        # Many hooks log the run's id, and do no more with it.
        readers = (
            node for node in (*sorted(among), *self._engine.project.hooks) if self._holding(node, self._audit_columns)
        )
        for node in readers:
            if not (to_choose_rows or is_around_build(node)) or any(self._holding(node, self._audit_columns)):
                return display_name(node)
        return None

    def _statements_holding(self, unique_id: str, audit_columns: Collection[str]) -> list[bool]:
        """For each, whether it compares with the value: what comes out otherwise when rendered as for another run."""
        engine, nodes, found = self._engine, self._engine.project.nodes, []
        dialect = engine.warehouse.dialect
        if not _NAMES.search(engine.specs.code_behind(unique_id)):
            return []
        for node in reachable([unique_id], lambda each: (n for n in nodes[each].parents if nodes[n].is_ephemeral)):
            own, other = (
                engine.rehearse(node, engine.templates(node).all or [""], Scene(is_another_run=is_other))
                for is_other in (False, True)
            )
            values = set(_VALUE.findall(" ".join(own.statements))) - set(_VALUE.findall(" ".join(other.statements)))
            holding = (sql for sql in own.statements if effects(sql, dialect, audit_columns, values).holds_run_value)
            found += [compares_with(sql, values) for sql in holding]
            # With no answers from the warehouse, it may not have come to the place.
            found += [] if own.is_exact else [False]
        return found
