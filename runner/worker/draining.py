"""What in a run takes the rows above a node for loaded, by emptying or marking the table that they come from.

Where anything does, leaving that node out, or running it for only some of its triggers, would lose rows.
"""

import functools
import re
from collections.abc import Iterable

from runner.project.node import AFTER, END, Relation, key_of
from runner.project.plan import Plan, reachable
from runner.sql import Name
from runner.worker.engine.base import Engine
from runner.worker.foresight import Foresight, Writes
from runner.worker.ledger import LedgerCache

_CONDITION = re.compile(r"(?i)\bwhere\b(?!\s*(true|1\s*=\s*1)\s*$)")
_EMPTIES = re.compile(r"(?i)\btruncate|\bdrop_relation")


class Draining:
    def __init__(self, engine: Engine, plan: Plan, foresight: Foresight, ledger: LedgerCache) -> None:
        self._engine = engine
        self._selected = tuple(plan.parents)
        self._foresight = foresight
        self._ledger = ledger
        self.is_emptied = functools.cache(self._is_emptied)

    def _cleared_by(self, holder: str, templates: Iterable[str], in_part: bool = False) -> set[Name]:
        """The tables from which these delete every row or, `in_part`, any."""
        sent = (each for template in templates for each in self._foresight.sent_by(holder, template).statements)
        clearing = (each for each in sent if each.verb in ("delete", "truncate"))
        return self._foresight.targets(each for each in clearing if in_part or not _CONDITION.search(each.text))

    def _is_emptied(self, unique_id: str) -> bool:
        """A hook takes its rows out, so it holds only the latest. Deleting what is about to be added does not count."""
        specs, nodes = self._engine.specs, self._engine.project.nodes
        table, own = (
            specs.tables[unique_id],
            list(filter(self._foresight.has_write_word, self._foresight.templates(unique_id).around)),
        )
        unsure = (hook for hook in own if not self._foresight.sent_by(unique_id, hook).is_exact)
        if any(_EMPTIES.search(specs.mentions.code_reached_by(hook)) for hook in unsure):
            return True
        others = (holder for holder, writes in self._writing.items() if Relation(table) in writes.rewritten)
        return table in self._cleared_by(unique_id, own) or any(
            table
            in self._cleared_by(
                each, self._foresight.templates(each).all, each in nodes and unique_id in nodes[each].parents
            )
            for each in others
        )

    def may_read(self, unique_id: str, tables: set[Name]) -> bool:
        """By its code, or through a view outside the project at its last build."""
        specs = self._engine.specs
        built, apart = self._ledger.last_build(specs[unique_id]), tables - self._foresight.writes_of(unique_id).tables
        if (built and built.inputs.keys() & map(key_of, apart)) or not tables.isdisjoint(specs[unique_id].declared):
            return True
        # A package's models have everyday words for names, and its readers `ref` them.
        return specs.may_read(unique_id, {name for name in tables if name not in self._foresight.of_packages})

    def _feeding(self, unique_id: str) -> set[str]:
        """The node, and the tables above it that do not keep their rows for later."""
        specs, nodes = self._engine.specs, self._engine.project.nodes

        def passes_rows_on(node: str) -> bool:
            return node not in specs.tables or specs[node].shape != "incremental" or self.is_emptied(node)

        above = reachable([unique_id], lambda each: filter(passes_rows_on, nodes[each].parents)) & specs.tables.keys()
        self._ledger.fetch(specs[each].key for each in above)
        return above

    def _is_fed_by(self, unique_id: str, tables: set[Name]) -> bool:
        return bool(tables) and any(self.may_read(each, tables) for each in self._feeding(unique_id))

    def passes_rows_once(self, unique_id: str) -> bool:
        """Its own hooks or Jinja empty or mark its input, and its next build replaces what it took."""
        foresight = self._foresight
        writes, first = foresight.writes_of(unique_id), foresight.templates(unique_id).pre_hooks
        if not (written := writes.tables | writes.words):
            return False
        if self._engine.specs[unique_id].accumulates and not self.is_emptied(unique_id):
            return False
        # What it makes anew before each build is only its scratch.
        sent = (each for hook in first for each in foresight.sent_by(unique_id, hook).statements)
        scratch = foresight.targets(each for each in sent if each.verb == "create") | self._cleared_by(unique_id, first)
        return self._is_fed_by(unique_id, written - scratch)

    def is_drained_by_node(self, unique_id: str) -> bool:
        """Another node's post-hook takes all the rows out of a table that its rows come from."""
        others = self._writing.keys() - self._foresight.hooks.keys() - {unique_id}
        emptied = {
            name for each in others for name in self._cleared_by(each, self._foresight.templates(each).post_hooks)
        }
        return self._is_fed_by(unique_id, emptied)

    def marking_at_end(self, unique_id: str, if_unknown: bool) -> list[str]:
        """The end hooks and the steps after the build that empty or mark a table that its rows come from."""
        found = {
            hook.unique_id: self._foresight.writes_of(hook.unique_id) for hook in self._foresight.hooks_in(END, AFTER)
        }
        return [
            hook
            for hook, writes in found.items()
            if (if_unknown and not writes.is_foreseen) or self._is_fed_by(unique_id, writes.tables | writes.words)
        ]

    def takes_rows_for_loaded(self, unique_id: str) -> bool:
        """Something in the run may empty or mark a table above the node, whether or not the node takes its rows."""
        specs, above = self._engine.specs, self._feeding(unique_id)
        # What lies beyond the boundary has run in its own job.
        others = [self._foresight.writes_of(holder) for holder in above.union(self._writing) - {unique_id}]
        if not all(each.is_foreseen for each in others):
            return True
        written = {name for each in others for name in each.tables | each.words}
        # Its own hooks do not run, but it is compiled.
        if self._foresight.has_write_word(sql := self._foresight.templates(unique_id).sql):
            written |= self._foresight.targets(self._foresight.sent_by(unique_id, sql).statements) - {
                specs.tables[unique_id]
            }
        return any(self._reads_back(each, unique_id) or (written and self.may_read(each, written)) for each in above)

    def _reads_back(self, unique_id: str, apart: str) -> bool:
        """It goes by a model that is built after it, as by a list of the ids that have been loaded."""
        specs, nodes = self._engine.specs, self._engine.project.nodes
        built = self._ledger.last_build(specs[unique_id])
        read = (self._owners.get(key) for key in built.inputs) if built else ()
        later = (node for node in read if node and node not in (unique_id, apart, *specs[unique_id].parents))
        return any(unique_id in reachable([node], lambda each: nodes[each].parents) for node in later)

    @functools.cached_property
    def _owners(self) -> dict[str, str]:
        return {key_of(name): node for node, name in self._engine.specs.tables.items()}

    @functools.cached_property
    def _writing(self) -> dict[str, Writes]:
        """The nodes, and what comes after them."""
        holders = [*self._selected, *(hook.unique_id for hook in self._foresight.hooks_in(END, AFTER))]
        return {holder: writes for holder in holders if (writes := self._foresight.writes_of(holder)) != Writes()}
