"""From a node's SQL and the warehouse to what a build of it would be now."""

import functools
import re
from collections.abc import Collection
from datetime import UTC, date, datetime

from runner.project.node import Compiled, NodeSpec, Relation, key_of, label_of
from runner.project.reasons import Explanation, Why
from runner.records import digest
from runner.reuse.blind_appends import reads_only_watermark
from runner.reuse.currency import Input, Observation
from runner.sql import Effects, Name, effects
from runner.warehouse.base import Description, Warehouse
from runner.warehouse.stamps import Reach, StampCache
from runner.worker.ledger import LedgerCache


class Observer:
    def __init__(
        self,
        warehouse: Warehouse,
        ledger: LedgerCache,
        owners: Collection[Name],
        audit: Collection[str],
        run_values: list[str],
        loaders: str = "",
    ) -> None:
        """`loaders` is a digest of the steps that may load sources, if the run has any."""
        self._loaders = loaders
        self.warehouse = warehouse
        self._ledger = ledger
        self._owners = owners
        self._options = tuple(audit), tuple(run_values)
        self._hidden_functions = functools.cache(warehouse.hidden_functions)
        self.stamps = StampCache(warehouse, owners, self._read)

    def _read(self, sql: str) -> Effects:
        return effects(sql, self.warehouse.dialect, *self._options)

    def observe(self, node: NodeSpec, compiled: Compiled) -> Observation:
        """It leaves out the node's own stamp, which most builds have no need of."""
        body = self._read(compiled.sql) if compiled.sql else Effects("")
        around = [self._read(sql) for sql in (*compiled.hooks, *compiled.expressions)]
        # Their answers are in the compiled SQL, so only what they read and write counts.
        queries = [self._read(sql) for sql in compiled.queries]
        own = None if node.is_test else node.relation
        named = [relation for reading in (body, *around) for relation in self.stamps.relations_in(reading)]
        named += [
            relation for query in queries for relation in self.stamps.relations_in(query) if _holds_data(relation)
        ]
        named += map(Relation, node.declared)
        writes = {self.warehouse.resolve(name) for reading in (body, *around, *queries) for name in reading.writes}
        others = writes - {node.table}
        direct = [relation for relation in named if relation != own]
        # A table of the project that a hook writes is an input too: if it is built again, the hook must run again.
        reach = self.stamps.reach([*direct, *(Relation(name) for name in sorted(others) if name in self._owners)])
        is_read = own in named or own in reach.relations
        inputs = {
            relation.key: self.input(relation, found) for relation, found in reach.relations.items() if relation != own
        }

        columns = [
            reach.relations[relation].columns or reach.relations[relation].sql for relation in sorted(set(direct))
        ]
        needs_only_columns = node.shape in ("view", "unit_test") and all(columns) and not (body.is_opaque or around)
        if needs_only_columns and node.shape == "view":
            # Its clock and its randomness are its readers'.
            body, reach = Effects(body.text), Reach()
        readings = [body, *around]
        hooks_are_opaque = not compiled.are_hooks_known or any(reading.is_opaque for reading in around)
        if node.is_opaque or body.is_opaque or reach.is_opaque:
            inputs[key_of((node.unique_id,))] = Input(
                "it", "", "reads what cannot be checked", is_source=True, load=self._loaders
            )
        dates = {zone: self.stamps.today(zone) for zone in sorted(reach.zones.union(*(r.zones for r in readings)))}
        reads_clock = node.reads_clock or reach.reads_clock or any(reading.reads_clock for reading in readings)
        impurities = [Explanation(Why.IMPURE, detail=each.impurity) for each in readings if each.impurity]
        if reach.impurity:
            impurities.append(Explanation(Why.IN_DOUBT, label_of(reach.impurity[0]), reach.impurity[1]))
        if hidden := self._hidden_functions():
            texts = [*(each.text for each in readings), *(each.sql or "" for each in reach.relations.values())]
            called = sorted(hidden.intersection(re.findall(r"\w+", " ".join(texts).lower())))
            impurities += [Explanation(Why.IMPURE, detail=f"may call a macro that hides {name}") for name in called]
        is_made_from_itself = is_read and node.shape == "table" and own in self.stamps.relations_in(body)
        reasons_for_never = [
            node.never and Explanation(node.never),
            compiled.is_refresh and Explanation(Why.REFRESH),
            hooks_are_opaque and Explanation(Why.UNKNOWN_HOOKS),
            others and Explanation(Why.WRITES_ELSEWHERE, label_of(min(others))),
            is_made_from_itself and Explanation(Why.MADE_FROM_ITSELF),
            None in dates.values() and Explanation(Why.NO_DATE),
            body.is_opaque and impurities[0],
        ]
        is_incremental = node.shape == "incremental" and not node.starts_afresh
        reads_itself = is_incremental and (is_read or node.table in writes or compiled.reads_itself)
        return Observation(
            recipe=node.recipe,
            statement=digest([node.setting, [reading.text for reading in readings], dates, compiled.window]),
            inputs=inputs,
            input_columns=digest(columns) if needs_only_columns else "",
            never=next((reason for reason in reasons_for_never if isinstance(reason, Explanation)), None),
            impurity=next(iter(impurities), None),
            reads_itself=reads_itself,
            mode="refresh" + compiled.backfill if compiled.is_refresh else compiled.backfill,
            day=digest([dates, _calendar_days() if reads_clock else None]) if dates or reads_clock else "",
            stands_for=0 if node.stands_for and self._ledger.has_failed_a_test(node.key) else node.stands_for,
            writes=None if node.is_opaque or hooks_are_opaque else frozenset(others),
            audit_candidates=sorted(body.audit_candidates) if len(impurities) == 1 else [],
            may_churn=reads_itself and not self.warehouse.hashes_rows and not self._has_watermark(node, compiled),
        )

    def read_by(self, query: str) -> list[Relation]:
        """Through views too."""
        return list(self.stamps.reach(filter(_holds_data, self.stamps.relations_in(self._read(query)))).relations)

    def _has_watermark(self, node: NodeSpec, compiled: Compiled) -> bool:
        statements = [compiled.sql, *compiled.queries, *(hook for hook in compiled.hooks if self._read(hook).writes)]
        return reads_only_watermark(node.table, node.table[:-1], statements, self.warehouse.dialect)

    def input(self, relation: Relation, found: Description) -> Input:
        name, stamp = relation.name, found.stamp
        if found.doubt and name in self._owners and self._ledger.has_table(key := relation.key):
            # A retry can still tell whether the runner itself has built it again.
            built = self._ledger.table(key).built
            stamp = digest([stamp, built and (built.run_id, built.at)])
        # If the SQL runs all the same, it has read something else by that name.
        doubt = "was not found" if found.kind == "missing" else found.doubt
        is_source = name not in self._owners
        load = (
            digest([self._loaders, found.content or found.stamp, found.columns]) if is_source and self._loaders else ""
        )
        return Input(label_of(name), stamp, doubt, is_source, load)

    def own(self, node: NodeSpec) -> Description:
        return self.stamps.of(node.relation)


def _holds_data(relation: Relation) -> bool:
    name, is_routine = relation
    return not is_routine and not any(part.lower() == "information_schema" for part in name)


@functools.cache
def _calendar_days() -> tuple[date, date]:
    return date.today(), datetime.now(UTC).date()
