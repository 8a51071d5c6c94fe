"""Answers `state:` and `source_status:` terms from the ledger."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property

from runner.project.node import Blueprint, key_of
from runner.records import Built
from runner.sql import Name
from runner.worker.ledger import Memory
from runner.worker.observe import Examiner


class LedgerChanges:
    """With no `examiner` the warehouse must not be touched, and only the store is asked."""

    def __init__(
        self,
        blueprints: Mapping[str, Blueprint],
        sources: Mapping[str, Name],
        memory: Memory,
        examiner: Callable[[], Examiner] | None,
        vouched_for: Callable[[], Collection[str]],
    ) -> None:
        self._blueprints = blueprints
        self._sources = sources
        self._memory = memory
        self._examiner = examiner
        self._vouched_for = vouched_for

    @cached_property
    def _builds(self) -> dict[str, Built | None]:
        self._memory.fetch(node.key for node in self._blueprints.values())
        if self._examiner:
            tables = [node for node in self._blueprints.values() if not node.is_test]
            self._examiner().stamps.ask_for((node.table, node.shape == "routine") for node in tables)
        if unknown := [node for node in self._blueprints.values() if self._is_unknown(node)]:
            vouched_for = self._vouched_for()
            self._adopt([node for node in unknown if node.unique_id in vouched_for])
        return {unique_id: self._memory.built(node) for unique_id, node in self._blueprints.items()}

    def _is_unknown(self, node: Blueprint) -> bool:
        table = self._memory.table(node.key)
        is_untouched = not (table.is_dirty or table.is_damaged or (table.built and table.built.request))
        return is_untouched and self._memory.built(node) is None

    def _adopt(self, nodes: list[Blueprint]) -> None:
        """A format 1 store's baseline shows these to be unmodified, though not to be current."""
        examiner = self._examiner and self._examiner()
        own = {node.unique_id: examiner.own(node) for node in nodes if examiner and not node.is_test}
        nodes = [node for node in nodes if node.unique_id not in own or own[node.unique_id].kind != "missing"]
        for node in nodes:
            self._memory.save_built(node, Built(recipe=node.recipe), to_store=False)
        for node in nodes:
            stamp = own[node.unique_id].stamp if node.unique_id in own else ""
            revisions = self._memory.parent_revisions(node, self._blueprints)
            built = Built(recipe=node.recipe, stamp=stamp, parent_revisions=revisions)
            self._memory.save_built(node, built, to_store=bool(examiner))

    def recorded(self) -> set[str]:
        return {unique_id for unique_id, built in self._builds.items() if built}

    def new(self) -> set[str]:
        return self._builds.keys() - self.recorded()

    def modified(self, part: str | None = None) -> set[str]:
        def differs(unique_id: str, built: Built) -> bool:
            recipe = self._blueprints[unique_id].recipe
            return getattr(recipe, part) != getattr(built.recipe, part) if part else recipe != built.recipe

        return self._moved | {node for node, built in self._builds.items() if not built or differs(node, built)}

    @cached_property
    def _moved(self) -> set[str]:
        if not self._examiner:
            return set()
        examiner, nodes = self._examiner(), self._blueprints
        builds = {node: built for node, built in self._builds.items() if built and not nodes[node].is_test}
        return {node for node, built in builds.items() if examiner.own(nodes[node]).stamp != built.stamp}

    @property
    def moved_so_far(self) -> set[str]:
        """The tables whose own stamps have moved, if a term has asked."""
        return self._moved if "_moved" in vars(self) else set()

    def behind_on_code(self) -> set[str]:
        """What has not been built since a parent was built as modified, as when a run failed between the two."""
        nodes, revisions = self._blueprints, self._memory.parent_revisions
        return {
            n for n, built in self._builds.items() if built and built.parent_revisions != revisions(nodes[n], nodes)
        }

    def behind_on_data(self) -> set[str]:
        """What has not been built since a table that it reads was."""
        nodes = self._blueprints
        stamps = {nodes[n].key: built.stamp for n, built in self._builds.items() if built and not nodes[n].is_test}
        readers = {n: built for n, built in self._builds.items() if built and not built.input_columns}
        return self.new() | {n for n, b in readers.items() if any(stamps.get(k, s) != s for k, s in b.inputs.items())}

    @cached_property
    def fresher(self) -> set[str]:
        """Where it cannot be told, a source counts as fresher: a green run must not have skipped new data."""
        if not self._examiner:
            return set(self._sources)
        examiner, recorded = self._examiner(), dict[str, set[str | None]]()
        for unique_id, built in self._builds.items():
            inputs: dict[str, str | None] = dict.fromkeys(map(key_of, self._blueprints[unique_id].declared))
            for key, stamp in (inputs | (built.inputs if built else {})).items():
                recorded.setdefault(key, set()).add(stamp)
        read = {source: name for source, name in self._sources.items() if key_of(name) in recorded}
        examiner.stamps.ask_for((name, False) for name in read.values())

        def has_moved(name: Name) -> bool:
            reach = examiner.stamps.reach([(name, False)])
            stamps = reach.things.items()
            is_equal = all(not now.doubt and recorded.get(key_of(*thing)) == {now.stamp} for thing, now in stamps)
            return bool(not is_equal or reach.impurity or reach.zones)

        return {source for source, name in read.items() if has_moved(name)}
