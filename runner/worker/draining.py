"""What in a run takes the rows above a node for loaded, by emptying or marking the table that they come from.

Where anything does, leaving that node out, or running it for only some of its triggers, would lose rows.
"""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence, Set

from runner.project.node import AFTER, BEFORE, END, START, Relation, key_of
from runner.project.plan import Plan, children_of, reachable
from runner.sql import Name
from runner.worker.engine.base import Engine
from runner.worker.foresight import Foresight, Writes
from runner.worker.ledger import LedgerCache

_THIS = re.compile(r"\{[{%][^{}]*\bthis\b(\.(?:name|identifier|table|schema|database)\b)?")
_EMPTIES = re.compile(r"(?i)\btruncate|\bdrop_relation")


class Draining:
    def __init__(self, engine: Engine, plan: Plan, foresight: Foresight, ledger: LedgerCache) -> None:
        self._engine = engine
        self._selected = plan.parents.keys()
        self._foresight = foresight
        self._ledger = ledger
        self.is_emptied = functools.cache(self._is_emptied)
        self.feeding = functools.cache(self._find_feeding)

    def cleared_by(self, holder: str, templates: Iterable[str], in_part: bool = False) -> set[Name]:
        """The tables from which these delete every row or, `in_part`, any."""
        sent = (each for template in templates for each in self._foresight.sent_by(holder, template).statements)
        return self._foresight.targets(each for each in sent if (each.deletes if in_part else each.empties))

    def _is_emptied(self, unique_id: str) -> bool:
        """A hook takes its rows out, so it holds only the latest. Deleting what is about to be added does not count."""
        specs, nodes = self._engine.specs, self._engine.project.nodes
        table, foresight = specs.tables[unique_id], self._foresight
        own = list(filter(foresight.has_write_word, foresight.templates(unique_id).around))
        unsure = (hook for hook in own if not foresight.sent_by(unique_id, hook).is_exact)
        if any(_EMPTIES.search(specs.mentions.code_reached_by(hook)) for hook in unsure):
            return True
        others = (holder for holder, writes in self._writing.items() if Relation(table) in writes.rewritten)

        def cleared_by(holder: str) -> set[Name]:
            is_child = holder in nodes and unique_id in nodes[holder].parents
            return self.cleared_by(holder, foresight.templates(holder).all, in_part=is_child)

        return table in self.cleared_by(unique_id, own) or any(table in cleared_by(each) for each in others)

    def may_read(self, unique_id: str, tables: set[Name]) -> bool:
        """By its code, or through a view outside the project at its last build."""
        specs = self._engine.specs
        built, apart = self._ledger.last_build(specs[unique_id]), tables - self._foresight.writes_of(unique_id).tables
        if (built and built.inputs.keys() & map(key_of, apart)) or not tables.isdisjoint(specs[unique_id].declared):
            return True
        # A package's models have everyday words for names, and its readers `ref` them.
        return specs.may_read(unique_id, {name for name in tables if name not in self._foresight.of_packages})

    def _find_feeding(self, unique_id: str) -> set[str]:
        """The node, and the tables above it that do not keep their rows for later."""
        specs, nodes = self._engine.specs, self._engine.project.nodes

        def passes_rows_on(node: str) -> bool:
            return node not in specs.tables or specs[node].shape != "incremental" or self.is_emptied(node)

        above = reachable([unique_id], lambda each: filter(passes_rows_on, nodes[each].parents)) & specs.tables.keys()
        self._ledger.fetch(specs[each].key for each in above)
        return above

    def _is_fed_by(self, unique_id: str, tables: set[Name]) -> bool:
        return bool(tables) and any(self.may_read(each, tables) for each in self.feeding(unique_id))

    def sent_reading(self, holder: str, templates: Iterable[str]) -> set[Name]:
        """The tables that these read, by their whole names."""
        readings = (each for template in templates for each in self._foresight.sent_by(holder, template).readings)
        return {self._engine.warehouse.resolve(name) for each in readings for name in each.tables}

    @functools.cached_property
    def at_end(self) -> list[tuple[set[Name], set[Name]]]:
        """What each end hook or step reads, and what it writes."""
        foresight, words = self._foresight, self._engine.specs.own_mentions.table_words
        found = []
        for hook in foresight.hooks_in(END, AFTER):
            writes = foresight.writes_of(hook.unique_id)
            named = () if writes.is_whole else foresight.tables_called(words(hook.code).read)
            found.append((self.sent_reading(hook.unique_id, [hook.code]).union(named), writes.tables | writes.words))
        return found

    @functools.cached_property
    def _read_by_hooks(self) -> set[Name]:
        first = (self.sent_reading(hook.unique_id, [hook.code]) for hook in self._foresight.hooks_in(BEFORE, START))
        return set[Name]().union(*first, *(read for read, _ in self.at_end))

    def hands_on(
        self, nodes: Collection[str], tables: Set[Name], behind: Callable[[set[Name]], set[Name]] = lambda read: read
    ) -> bool:
        """One of these, or the project's hooks and steps, may keep rows of these tables, in a table or in a file."""
        foresight, read = self._foresight, set(self._read_by_hooks)
        for node in nodes:
            templates = foresight.templates(node)
            if not foresight.writes_of(node).is_foreseen or self.reads_itself(node):
                return True
            read |= self.sent_reading(
                node, templates.all if foresight.has_write_word(templates.for_rows) else templates.around
            )
        return not tables.isdisjoint(behind(read))

    def reads_itself(self, unique_id: str) -> bool:
        specs, templates = self._engine.specs, self._foresight.templates(unique_id)
        node, code = specs[unique_id], specs.mentions.code_reached_by(templates.for_rows)
        if node.shape != "table":
            return False
        looks_up = specs.mentions.table_words(templates.for_rows).looks_up
        is_named = specs.may_read(unique_id, [node.table]) and node.table in self.sent_reading(
            unique_id, [templates.sql]
        )
        return is_named or any(looks_up or not part for part in _THIS.findall(code))

    def logs_itself(self, unique_id: str) -> bool:
        """Each build may add its rows to a history, in its own table or by a hook in another."""
        foresight, table = self._foresight, self._engine.specs.tables[unique_id]
        writes, hooks = foresight.writes_of(unique_id), foresight.templates(unique_id).around
        is_copied = (writes.tables | writes.words) - {table} and table in self.sent_reading(unique_id, hooks)
        return bool(is_copied) or self.reads_itself(unique_id)

    def is_drained_by_node(self, unique_id: str) -> bool:
        """Another node's post-hook takes all the rows out of a table that its rows come from."""
        others = self._writing.keys() - self._foresight.hooks.keys() - {unique_id}
        emptied = {
            name for each in others for name in self.cleared_by(each, self._foresight.templates(each).post_hooks)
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
        specs, above = self._engine.specs, self.feeding(unique_id)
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
        return any(self.read_back(each) - {unique_id} or (written and self.may_read(each, written)) for each in above)

    def read_back(self, unique_id: str) -> set[str]:
        """The models that it goes by and that are built after it, such as a list of the ids that have been loaded."""
        node = self._engine.specs[unique_id]
        built = self._ledger.last_build(node)
        read = {self.owners[key] for key in (built.inputs if built else ()) if key in self.owners}
        others = read - {unique_id, *node.parents}
        return others and others & self.below(unique_id)

    def below(self, unique_id: str) -> set[str]:
        """In the whole project, and through a source that names a model's table."""
        return reachable(self.children[unique_id], self.children.__getitem__)

    @functools.cached_property
    def children(self) -> dict[str, list[str]]:
        return children_of(self.parents)

    @functools.cached_property
    def parents(self) -> dict[str, Sequence[str]]:
        parents = {unique_id: node.parents for unique_id, node in self._engine.project.nodes.items()}
        keys = {source: key_of(name) for source, name in self._engine.specs.sources.items()}
        return parents | {source: [self.owners[key]] for source, key in keys.items() if key in self.owners}

    @functools.cached_property
    def owners(self) -> dict[str, str]:
        return {key_of(name): node for node, name in self._engine.specs.tables.items()}

    @functools.cached_property
    def _writing(self) -> dict[str, Writes]:
        """The nodes, and what comes after them."""
        holders = [*self._selected, *(hook.unique_id for hook in self._foresight.hooks_in(END, AFTER))]
        return {holder: writes for holder in holders if (writes := self._foresight.writes_of(holder)) != Writes()}
