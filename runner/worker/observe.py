"""From a node's SQL and the warehouse to what a build of it would be now."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime

from runner.project.node import Blueprint, Rendering, key_of, label_of
from runner.records import digest
from runner.reuse.blind_appends import reads_only_watermark
from runner.reuse.currency import Input, Present
from runner.sql import Effects, Name
from runner.warehouse.base import Catalog, Description
from runner.warehouse.stamps import Reach, StampCache, Thing
from runner.worker.ledger import Memory


@dataclass(frozen=True)
class Findings:
    present: Present
    # The other tables that its hooks and Jinja write. None if they could write any.
    writes: set[Name] | None
    audit_candidates: list[str]
    # It could change its own rows again and again, in place, which only a stamp of their values would show.
    may_churn: bool = False


class Examiner:
    def __init__(
        self,
        catalog: Catalog,
        memory: Memory,
        owners: Mapping[Name, str],
        audit: Collection[str],
        run_values: list[str],
        loaders: str = "",
    ) -> None:
        """`loaders` is a digest of the steps that may load sources, if the run has any."""
        self._loaders = loaders
        self.catalog = catalog
        self._memory = memory
        self._owners = owners
        self._options = tuple(audit), tuple(run_values)
        self.stamps = StampCache(catalog, owners, self._read)

    def _read(self, sql: str) -> Effects:
        # Imported on first use, so that a plan does without sqlglot.
        from runner.sql import effects

        return effects(sql, self.catalog.dialect, *self._options)

    def examine(self, node: Blueprint, rendering: Rendering) -> Findings:
        """It leaves out the node's own stamp, which most builds have no need of."""
        body = self._read(rendering.sql) if rendering.sql else Effects("")
        around = [self._read(sql) for sql in (*rendering.hooks, *rendering.expressions)]
        # Their answers are in the compiled SQL, so only what they read and write counts.
        queries = [self._read(sql) for sql in rendering.queries]
        own: Thing | None = None if node.is_test else (node.table, node.shape == "routine")
        named = [thing for reading in (body, *around) for thing in self.stamps.things_of(reading)]
        named += [thing for query in queries for thing in self.stamps.things_of(query) if _holds_data(thing)]
        named += [(name, False) for name in node.declared]
        writes = {self.catalog.resolve(name) for reading in (body, *around, *queries) for name in reading.writes}
        others = writes - {node.table}
        direct = [thing for thing in named if thing != own]
        # A table of the project that a hook writes is an input too: if it is built again, the hook must run again.
        reach = self.stamps.reach([*direct, *((name, False) for name in sorted(others) if name in self._owners)])
        is_read = own in named or own in reach.things
        inputs = {key_of(*thing): self.input(thing, found) for thing, found in reach.things.items() if thing != own}

        columns = [reach.things[thing].columns or reach.things[thing].sql for thing in sorted(set(direct))]
        needs_only_columns = node.shape in ("view", "unit_test") and all(columns) and not (body.is_opaque or around)
        if needs_only_columns and node.shape == "view":
            # Its clock and its randomness are its readers'.
            body, reach = Effects(body.text), Reach()
        readings = [body, *around]
        hooks_are_opaque = not rendering.are_hooks_known or any(reading.is_opaque for reading in around)
        if node.is_opaque or body.is_opaque or reach.is_opaque:
            inputs[key_of((node.unique_id,))] = Input(
                "it", "", "reads what cannot be checked", is_source=True, load=self._loaders
            )
        dates = {zone: self.stamps.today(zone) for zone in sorted(reach.zones.union(*(r.zones for r in readings)))}
        reads_clock = node.reads_clock or reach.reads_clock or any(reading.reads_clock for reading in readings)
        impurities = [reading.impurity for reading in readings if reading.impurity]
        impurities += [f"{label_of(reach.impurity[0])} {reach.impurity[1]}"] if reach.impurity else []
        reasons_for_never = {
            node.never: True,
            "a full refresh was asked for": rendering.is_refresh,
            "what its hooks do cannot be told beforehand": hooks_are_opaque,
            f"it also writes {label_of(min(others, default=()))}": bool(others),
            "it is made from its own last version": is_read
            and node.shape == "table"
            and own in self.stamps.things_of(body),
            "the warehouse did not give today's date": None in dates.values(),
            body.impurity: body.is_opaque,
        }
        present = Present(
            recipe=node.recipe,
            statement=digest([node.setting, [reading.text for reading in readings], dates, rendering.window]),
            inputs=inputs,
            input_columns=digest(columns) if needs_only_columns else "",
            never=next((reason for reason, applies in reasons_for_never.items() if reason and applies), None),
            impurity=next(iter(impurities), None),
            reads_itself=node.shape == "incremental"
            and not node.starts_afresh
            and (is_read or node.table in writes or rendering.reads_itself),
            mode="refresh" + rendering.backfill if rendering.is_refresh else rendering.backfill,
            day=digest([dates, _calendar_days() if reads_clock else None]) if dates or reads_clock else "",
            stands_for=0 if node.stands_for and self._memory.has_failed_a_test(node.key) else node.stands_for,
        )
        candidates = sorted(body.audit_candidates) if len(impurities) == 1 else []
        may_churn = (
            present.reads_itself and self.catalog.dialect != "duckdb" and not self._has_watermark(node, rendering)
        )
        return Findings(present, None if node.is_opaque or hooks_are_opaque else others, candidates, may_churn)

    def read_by(self, query: str) -> list[Thing]:
        """Through views too."""
        return list(self.stamps.reach(filter(_holds_data, self.stamps.things_of(self._read(query)))).things)

    def _has_watermark(self, node: Blueprint, rendering: Rendering) -> bool:
        statements = [rendering.sql, *rendering.queries, *(hook for hook in rendering.hooks if self._read(hook).writes)]
        return reads_only_watermark(node.table, node.table[:-1], statements, self.catalog.dialect)

    def input(self, thing: Thing, found: Description) -> Input:
        name, stamp = thing[0], found.stamp
        if found.doubt and name in self._owners and self._memory.has_table(key := key_of(*thing)):
            # A retry can still tell whether the runner itself has built it again.
            built = self._memory.table(key).built
            stamp = digest([stamp, built and (built.run_id, built.at)])
        # If the SQL runs all the same, it has read something else by that name.
        doubt = "was not found" if found.kind == "missing" else found.doubt
        is_source = name not in self._owners
        load = (
            digest([self._loaders, found.content or found.stamp, found.columns]) if is_source and self._loaders else ""
        )
        return Input(label_of(name), stamp, doubt, is_source, load)

    def own(self, node: Blueprint) -> Description:
        return self.stamps.of(node.table, node.shape == "routine")


def _holds_data(thing: Thing) -> bool:
    name, is_routine = thing
    return not is_routine and not any(part.lower() == "information_schema" for part in name)


@functools.cache
def _calendar_days() -> tuple[date, date]:
    return date.today(), datetime.now(UTC).date()
