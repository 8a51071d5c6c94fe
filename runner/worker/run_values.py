"""Which nodes pass the id or the time of a run to one another, so that a retry must not mix two attempts."""

import functools
import re
from collections.abc import Collection

from runner.project.plan import display_name, reachable
from runner.sql import Effects, effects
from runner.worker.engine.base import Engine

_NAMES = re.compile(r"\b(invocation_id|run_started_at)\b")
_VALUE = re.compile(r"[\w:.+-]+")


class RunValues:
    def __init__(self, engine: Engine, audit_columns: Collection[str]) -> None:
        self._engine = engine
        self._audit_columns = tuple(audit_columns)
        self._holding = functools.cache(self._statements_holding)

    def reader_of(self, unique_id: str, among: Collection[str], to_choose_rows: bool) -> str | None:
        """One of these nodes that reads such a value outside its audit columns, if the given node holds one."""
        if not (held := self._holding(unique_id, ())):
            return None
        columns = {column for each in held for column in each.audit_candidates}
        for node in sorted(among):
            for reading in self._holding(node, self._audit_columns):
                names_it = not columns.isdisjoint(re.findall(r"\w+", reading.text.lower()))
                if not to_choose_rows or (names_it and not reading.audit_candidates):
                    return display_name(node)
        return None

    def _statements_holding(self, unique_id: str, audit_columns: Collection[str]) -> list[Effects]:
        """In whatever format: it is what comes out otherwise when the node is rendered as for another run."""
        engine, nodes, found = self._engine, self._engine.project.nodes, []
        if not _NAMES.search(engine.specs.code_behind(unique_id)):
            return []
        for node in reachable([unique_id], lambda each: (n for n in nodes[each].parents if nodes[n].is_ephemeral)):
            own, other = (
                engine.rehearse(node, engine.templates(node).all or [""], is_other) for is_other in (False, True)
            )
            values = set(_VALUE.findall(" ".join(own.statements))) - set(_VALUE.findall(" ".join(other.statements)))
            readings = (effects(sql, engine.warehouse.dialect, audit_columns, values) for sql in own.statements)
            found += [reading for reading in readings if reading.holds_run_value]
            # With no answers from the warehouse, it may not have come to the place.
            found += [] if own.is_exact else [Effects("")]
        return found
