"""From a node's SQL and the warehouse to what a build of it would be now."""

import functools
import re
from collections.abc import Collection
from datetime import UTC, date, datetime

from runner.project.node import Compiled, NodeSpec, Relation, covers, key_of, label_of
from runner.project.reasons import Explanation, Why
from runner.project.trace import CLOCKS, FLAGS, PER_RUN
from runner.records import Recipe, digest
from runner.reuse.currency import HookEffects, Input, Observation
from runner.sql import Action, Effects, Name, effects
from runner.sql.templates import compares_with
from runner.warehouse.base import Description, Warehouse
from runner.warehouse.stamps import Reach, StampCache
from runner.worker.engine.base import Execution
from runner.worker.ledger import LedgerCache

_FOR_THE_SESSION = (Action.NOTHING, Action.MAKES_TEMPORARY)


class Observer:
    def __init__(
        self,
        warehouse: Warehouse,
        ledger: LedgerCache,
        owners: Collection[Name],
        audit: Collection[str],
        run_values: list[str],
    ) -> None:
        self.warehouse = warehouse
        self._ledger = ledger
        self._owners = owners
        self._options = tuple(audit), tuple(run_values)
        self._hidden_functions = functools.cache(warehouse.hidden_functions)
        self.stamps = StampCache(warehouse, owners, self.read)

    def read(self, sql: str) -> Effects:
        return effects(sql, self.warehouse.dialect, *self._options)

    def observe(self, node: NodeSpec, compiled: Compiled, recipe: Recipe) -> Observation:
        """It leaves out the node's own stamp, which most builds have no need of."""
        body = self.read(compiled.sql) if compiled.sql else Effects("")
        hooks, expressions = {sql: self.read(sql) for sql in compiled.hooks}, list(map(self.read, compiled.expressions))
        around = [*hooks.values(), *expressions]
        # Their answers are in the compiled SQL, so only what they read and write counts.
        queries = [self.read(sql) for sql in compiled.queries]
        own = None if node.is_test else node.relation
        for_rows = [relation for reading in (body, *expressions) for relation in self.stamps.relations_in(reading)]
        is_made_from_itself = node.shape == "table" and own in self.stamps.reach(for_rows).relations
        for_rows += filter(_holds_data, (relation for query in queries for relation in self.stamps.relations_in(query)))
        for_rows += map(Relation, node.declared)
        named = [*for_rows, *(relation for hook in hooks.values() for relation in self.stamps.relations_in(hook))]
        writes = {self.warehouse.resolve(name) for reading in (body, *around, *queries) for name in reading.writes}
        others = writes - {node.table}
        sent = (each for reading in (*around, *queries) for each in reading.statements or ())
        cleared = {self.warehouse.resolve(each.target) for each in sent if each.action is Action.CLEARS}
        direct = [relation for relation in named if relation != own]
        # A table of the project that a hook writes is an input too: if it is built again, the hook must run again.
        reach = self.stamps.reach([*direct, *(Relation(name) for name in sorted(others) if name in self._owners)])
        is_read = own in named or own in reach.relations
        is_read |= bool(own) and any(covers(relation.name, node.table) for relation in reach.relations)
        row_keys = {relation.key for relation in self.stamps.reach(each for each in for_rows if each != own).relations}
        inputs = {
            relation.key: self.input(relation, found) for relation, found in reach.relations.items() if relation != own
        }

        # A view's own list of columns stays as it was when the view was made.
        columns = [found.columns or found.sql for _, found in sorted(reach.relations.items())]
        needs_only_columns = node.shape in ("view", "unit_test") and all(columns) and not (body.is_opaque or around)
        if needs_only_columns and node.shape == "view":
            # Its clock and its randomness are its readers'.
            body, reach = Effects(body.text), Reach()
        readings = [body, *around]
        hooks_are_opaque = not compiled.are_hooks_known or any(reading.is_opaque for reading in around)
        hooks_are_opaque |= any(query.may_write_any for query in queries)
        if node.is_opaque or body.is_opaque or reach.is_opaque:
            inputs[key_of((node.unique_id,))] = Input("it", "", "reads what cannot be checked", True, is_vague=True)
            row_keys.add(key_of((node.unique_id,)))
        dates = {zone: self.stamps.today(zone) for zone in sorted(reach.zones.union(*(r.zones for r in readings)))}
        reads_clock = node.never is Why.PYTHON or reach.reads_clock or any(each.reads_clock for each in readings)
        reads_clock |= not CLOCKS.isdisjoint(compiled.used)
        impurities = [Explanation(Why.IMPURE, detail=each.impurity) for each in readings if each.impurity]
        if reach.impurity:
            impurities.append(Explanation(Why.IN_DOUBT, label_of(reach.impurity[0]), reach.impurity[1]))
        if hidden := self._hidden_functions():
            texts = [*(each.text for each in readings), *(each.sql or "" for each in reach.relations.values())]
            called = sorted(hidden.intersection(re.findall(r"\w+", " ".join(texts).lower())))
            impurities += [Explanation(Why.IMPURE, detail=f"may call a macro that hides {name}") for name in called]
        reasons_for_never = [
            node.never and Explanation(node.never),
            compiled.is_refresh and Explanation(Why.REFRESH),
            hooks_are_opaque and Explanation(Why.UNKNOWN_HOOKS),
            others and Explanation(Why.WRITES_ELSEWHERE, label_of(min(others))),
            is_made_from_itself and Explanation(Why.MADE_FROM_ITSELF),
            not compiled.is_whole and Explanation(Why.NOTHING_TO_COMPARE),
            None in dates.values() and Explanation(Why.NO_DATE),
            body.is_opaque and impurities[0],
        ]
        is_incremental = node.shape == "incremental" and not node.starts_afresh
        reads_itself = is_incremental and (is_read or node.table in writes or compiled.reads_itself)
        first = [each for sql in compiled.pre_hooks for each in hooks[sql].statements or ()]
        read_first = (relation for sql in compiled.pre_hooks for relation in self.stamps.relations_in(hooks[sql]))
        prepared = {
            relation.key for relation in self.stamps.reach(each for each in read_first if each != own).relations
        }
        preparing = {each.action for each in first}
        asked = (each for query in queries for each in query.statements or ())
        emptied = (self.warehouse.resolve(each.target) for each in (*asked, *first) if each.action is Action.CLEARS)
        ranked = body.ranked.union(
            *(each.ranked for each in (*expressions, *map(hooks.__getitem__, compiled.pre_hooks)))
        )
        return Observation(
            recipe=recipe,
            sql=digest([compiled.config, [reading.text for reading in (body, *expressions)]]),
            row_inputs={key: found for key, found in inputs.items() if key in row_keys},
            used=compiled.used,
            may_vary=bool(queries or compiled.window) or not PER_RUN.isdisjoint(compiled.used),
            prepares_tables=not (compiled.are_hooks_known and preparing.issubset(_FOR_THE_SESSION)),
            pre_hook_inputs=frozenset(inputs if compiled.pre_hooks and hooks_are_opaque else inputs.keys() & prepared),
            clears_itself=node.table in emptied or bool(compiled.pre_hooks and hooks_are_opaque),
            is_anew=compiled.replaces,
            statement=digest([node.setting, [reading.text for reading in readings], dates, compiled.window]),
            inputs=inputs,
            input_columns=digest(columns) if needs_only_columns else "",
            never=next((reason for reason in reasons_for_never if isinstance(reason, Explanation)), None),
            impurity=next(iter(impurities), None),
            reads_itself=reads_itself,
            is_made_from_itself=is_made_from_itself,
            mode="refresh" + compiled.backfill if compiled.is_refresh else compiled.backfill,
            day=digest([dates, _calendar_days() if reads_clock else None]) if dates or reads_clock else "",
            reads_date=bool(dates),
            ranks_input=reach.ranks or any(self.warehouse.resolve(name) != node.table for name in ranked),
            stands_for=0 if node.stands_for and self._ledger.has_failed(node.key) else node.stands_for,
            writes=None if node.is_opaque or hooks_are_opaque else frozenset(others),
            scratch=frozenset(name for name in cleared & others if key_of(name) not in row_keys),
            audit_candidates=sorted(body.audit_candidates) if len(impurities) == 1 else [],
            post_hooks={
                hook: self._of_hook([hooks[sql] for sql in sent]) for hook, sent in compiled.post_hooks.items()
            },
        )

    def _of_hook(self, readings: list[Effects]) -> HookEffects:
        return HookEffects(
            reads={relation.key for each in readings for relation in self.stamps.relations_in(each)},
            writes={key_of(self.warehouse.resolve(name)) for each in readings for name in each.writes},
            picks_this_run=any(compares_with(each.text, self._options[1]) for each in readings),
        )

    def read_by(self, query: Effects) -> list[Relation]:
        """Through views too."""
        return list(self.stamps.reach(filter(_holds_data, self.stamps.relations_in(query))).relations)

    def has_seen_all(self, node: NodeSpec, seen: Observation, execution: Execution) -> bool:
        """By what the warehouse says that it read, and by what the project's macros made its materialization send."""
        sent = [self.read(sql) for sql in execution.sent]
        if sent and (execution.used & (PER_RUN | FLAGS) or any(each.is_opaque or each.zones for each in sent)):
            return False
        if any(each.impurity or each.routines for each in sent if each.writes or node.is_test):
            return False
        names = {*execution.referenced, *(name for each in sent for name in each.tables | each.writes)}
        wildcards = [name for name in self.stamps.wildcards if key_of(name) in seen.inputs]
        return all(
            _is_dbts(node, name)
            or key_of(name) in seen.inputs
            or any(covers(each, name) for each in (node.table, *wildcards))
            for name in map(self.warehouse.resolve, names)
        )

    def input(self, relation: Relation, found: Description) -> Input:
        name, stamp = relation.name, found.stamp
        if found.doubt and name in self._owners and self._ledger.has_table(key := relation.key):
            # A retry can still tell whether the runner itself has built it again.
            built = self._ledger.table(key).built
            stamp = digest([stamp, built and (built.run_id, built.at)])
        # If the SQL runs all the same, it has read something else by that name.
        doubt = "was not found" if found.kind == "missing" else found.doubt
        return Input(label_of(name), stamp, doubt, name not in self._owners, not stamp or name[-1].endswith("*"))

    def own(self, node: NodeSpec) -> Description:
        """A custom materialization may make a table function."""
        found = self.stamps.of(node.relation)
        if node.is_custom and found.kind == "missing":
            routine = self.stamps.of(Relation(node.table, is_routine=True))
            return routine if routine.kind != "missing" and routine.stamp else found
        return found

    def look_at(self, node: NodeSpec) -> Description:
        """As it is at this moment, with its rows counted if that takes a query."""
        self.stamps.forget([node.table])
        found = self.own(node)
        return (
            self.warehouse.table(node.table, count_rows=True) if found.kind == "table" and found.rows is None else found
        )


def _is_dbts(node: NodeSpec, name: Name) -> bool:
    """dbt's own temporary tables, a script's, and the lookups that it makes."""
    return "__dbt_" in name[-1] or "".join(name[-2:-1]).startswith("_") or not _holds_data(Relation(name))


def _holds_data(relation: Relation) -> bool:
    name, is_routine = relation
    return not is_routine and not any(part.lower() == "information_schema" for part in name)


@functools.cache
def _calendar_days() -> tuple[date, date]:
    return date.today(), datetime.now(UTC).date()
