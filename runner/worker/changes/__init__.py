"""Answers `state:` and `source_status:` terms from the ledger, or else from the user's `--state`."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from pathlib import Path

from msgspec.structs import replace

from runner.phrases import some
from runner.project.node import NodeSpec, Relation, key_of
from runner.project.plan import kind_of, reachable
from runner.protocol import BuildOrder, WantBaseline
from runner.records import Built, Recipe
from runner.sql import Name
from runner.worker.changes.values import JobValues
from runner.worker.engine.base import Engine, Freshness, Specs
from runner.worker.ledger import LedgerCache
from runner.worker.observe import Observer
from runner.worker.one_off import lacks_uploads_of

_PARTS = {f"modified.{part}": part for part in Recipe.__struct_fields__ if part not in ("values", "given")}


class StateComparison:
    """dbt answers, except for freshness. `check` is None for a command that must not touch the warehouse."""

    def __init__(self, engine: Engine, check: Callable[[set[str]], Mapping[str, Freshness]] | None) -> None:
        self.matched: dict[str, list[str]] = {}
        self.warnings: list[str] = []
        self.can_stamp = check is not None
        self._engine = engine
        self._check = check

    def answer(self, method: str, value: str, with_children: bool) -> set[str] | None:
        return self._fresher if _is_fresher(method, value) else None

    def failed(self) -> set[str]:
        return set()

    def recorded_and_changed(self) -> tuple[set[str], set[str]]:
        return set(), set()

    def asked_about(self) -> set[str]:
        return set()

    @cached_property
    def _fresher(self) -> set[str]:
        """Where it cannot be told, a source counts as fresher: a green run must not have skipped new data."""
        sources = {node for node in self._engine.project.nodes if kind_of(node) == "source"}
        if not self._check or (earlier := self._engine.load_times_in_state()) is None:
            return sources
        now = {source: found.loaded_at for source, found in self._check(sources).items()}
        if unknown := [source for source, loaded_at in now.items() if not loaded_at]:
            self.warnings.append(f"The freshness of {some(unknown)} could not be checked, so it counts as fresher.")
        return {source for source in sources if not ((a := now.get(source)) and (b := earlier.get(source)) and a <= b)}


def _is_fresher(method: str, value: str) -> bool:
    if method == "source_status" and value != "fresher":
        raise ValueError("the only source status is source_status:fresher")
    return method == "source_status"


class LedgerComparison:
    """With no `observer` the warehouse must not be touched, and only the store is asked."""

    def __init__(
        self,
        engine: Engine,
        ledger: LedgerCache,
        observer: Callable[[], Observer] | None,
        earlier: Mapping[str, list[str]],
        values: JobValues,
        order: BuildOrder | None,
    ) -> None:
        """`earlier` is what the terms matched in earlier attempts, whose plan a retry must not shrink."""
        self.matched = dict(earlier)
        self.warnings: list[str] = []
        self.can_stamp = observer is not None
        self._engine = engine
        self._ledger = ledger
        self._values = values
        self._order = order
        self._observer = observer and cache(observer)
        self._asked: set[str] = set()
        self._modified = cache(self._find_modified)

    def answer(self, method: str, value: str, with_children: bool) -> set[str] | None:
        if method == "result":
            raise ValueError("result: needs --state. A failed request resumes without it")
        if not (_is_fresher(method, value) or method == "state"):
            return None
        self._asked.add(value)
        if value in ("old", "unmodified"):
            return self._engine.project.nodes.keys() - self._match(
                {"old": "new", "unmodified": "modified"}[value], False
            )
        if method == "state" and value not in ("new", "modified", *_PARTS):
            raise ValueError("use state:modified, state:new, state:unmodified or state:old")
        return self._match(value, with_children)

    def _match(self, value: str, with_children: bool) -> set[str]:
        if value == "fresher":
            found = self._fresher.keys() | (self._behind_on_data if with_children else set())
        else:
            found = self._new() if value == "new" else self._modified(_PARTS.get(value))
            found = found | (self._behind_on_code() if with_children else set())
        term = f"{value}+" if with_children else value
        self.matched[term] = sorted(found.union(self.matched.get(term, ())))
        return set(self.matched[term])

    def recorded_and_changed(self) -> tuple[set[str], set[str]]:
        """If a term has asked: the nodes of which the ledger knows a build, and all that has changed since."""
        if not self._asked:
            return set(), set()
        return self._builds.keys() - self._new(), self._match("modified", True) | self.asked_about()

    def asked_about(self) -> set[str]:
        terms = {"fresher" if value == "fresher" else "modified" for value in self._asked}
        return set().union(*(self._match(term, True) for term in terms))

    def failed(self) -> set[str]:
        return {node for node in self._specs.tables if self._asked and self._ledger.has_failed(self._specs[node].key)}

    @property
    def _specs(self) -> Specs:
        return self._engine.specs

    def _revisions_above(self, node: NodeSpec) -> str:
        return self._ledger.parent_revisions(self._specs[parent] for parent in node.parents)

    @cached_property
    def _builds(self) -> dict[str, Built | None]:
        observer, nodes = self._observer and self._observer(), self._specs.values()
        self._ledger.fetch(node.key for node in nodes)
        if observer:
            observer.stamps.ask_for(node.relation for node in nodes if not node.is_test)
        if (unknown := list(filter(self._is_unknown, nodes))) and (
            baseline := self._ledger.line.ask(WantBaseline())
        ).manifest:
            modified = self._engine.modified_since(Path(baseline.manifest))
            vouched_for = set() if modified is None else set(baseline.built) - modified
            self._adopt([node for node in unknown if node.unique_id in vouched_for])
        return {node.unique_id: self._ledger.built(node) for node in nodes}

    def _is_unknown(self, node: NodeSpec) -> bool:
        table = self._ledger.table(node.key)
        is_untouched = not (table.is_dirty or table.is_damaged or (table.built and table.built.request))
        return is_untouched and self._ledger.built(node) is None

    def _adopt(self, nodes: list[NodeSpec]) -> None:
        """A baseline shows these to be unmodified, though not to be current."""
        observer = self._observer and self._observer()
        own = {node.unique_id: observer.own(node) for node in nodes if observer and not node.is_test}
        nodes = [node for node in nodes if node.unique_id not in own or own[node.unique_id].kind != "missing"]
        for node in nodes:
            self._ledger.save_built(node, Built(recipe=self._specs.recipe(node.unique_id, None)), to_store=False)
        for node in nodes:
            stamp = own[node.unique_id].stamp if node.unique_id in own else ""
            revisions = self._revisions_above(node)
            built = Built(recipe=self._specs.recipe(node.unique_id, None), stamp=stamp, parent_revisions=revisions)
            self._ledger.save_built(node, built, to_store=bool(observer))

    def _has_new_triggers(self, built: Built) -> bool:
        """An upload's rows may have come before the last build, and its trigger after it."""
        order = self._order
        is_fed = order and order.origin and built.origin and not lacks_uploads_of(order, built)
        return bool(order and is_fed and built.request != order.request)

    def _recipe(self, unique_id: str, built: Built) -> Recipe:
        """To lack the triggers that a table was built from is no change of it, and a build would only empty it."""
        recipe = self._specs.recipe(unique_id, built.trace)
        lacks_them = built.origin and (not self._order or lacks_uploads_of(self._order, built))
        return (
            replace(recipe, given=built.recipe.given) if lacks_them or self._is_backfilled(unique_id, built) else recipe
        )

    def _is_backfilled(self, unique_id: str, built: Built) -> bool:
        """A one-off run has only added to what this job had built."""
        return built.is_one_off and self._specs[unique_id].accumulates and bool(self._values.uptake_of(built))

    def _new(self) -> set[str]:
        return {unique_id for unique_id, built in self._builds.items() if not built}

    def _find_modified(self, part: str | None) -> set[str]:
        def differs(unique_id: str, built: Built) -> bool:
            recipe = self._recipe(unique_id, built)
            return getattr(recipe, part) != getattr(built.recipe, part) if part else recipe != built.recipe

        return self._moved | {
            node
            for node, built in self._builds.items()
            if not built
            or (not self._is_backfilled(node, built) and (built.is_one_off or not self._values.has(built.loaded_with)))
            or differs(node, built)
        }

    @cached_property
    def _moved(self) -> set[str]:
        if not self._observer:
            return set()
        observer, nodes = self._observer(), self._specs
        builds = {node: built for node, built in self._builds.items() if built and not nodes[node].is_test}
        return {node for node, built in builds.items() if observer.own(nodes[node]).stamp != built.stamp}

    @property
    def moved_so_far(self) -> set[str]:
        """The tables whose own stamps have moved, if a term has asked."""
        return self._moved if "_moved" in vars(self) else set()

    def _behind_on_code(self) -> set[str]:
        """What has not been built since a parent was built as modified, as when a run failed between the two."""
        builds = self._builds.items()
        return {n for n, built in builds if built and built.parent_revisions != self._revisions_above(self._specs[n])}

    @cached_property
    def _behind_on_data(self) -> set[str]:
        """What has not been built since a table that it reads was."""
        nodes, observer = self._specs, self._observer and self._observer()
        tables = {nodes[n].key: (nodes[n], built) for n, built in self._builds.items() if not nodes[n].is_test}
        if observer:
            # Plain dbt, or a job on another store, leaves no record.
            stamps = {key: observer.own(node).stamp for key, (node, _) in tables.items()}
        else:
            stamps = {key: built.stamp for key, (_, built) in tables.items() if built}
        uptakes = {node: built and self._values.uptake_of(built) for node, built in self._builds.items()}
        behind, follows = self._new().union(*self._fresher.values()), defaultdict[str, list[str]](list)
        behind.update(node for node, uptake in uptakes.items() if not uptake)
        for node, built in self._builds.items():
            if not (built and (uptake := uptakes[node])) or built.input_columns:
                continue
            if self._has_new_triggers(built):
                behind.add(node)
            for key in uptake.inputs.keys() & stamps.keys():
                (parent, last), read = tables[key], uptake.inputs[key]
                own = uptakes[parent.unique_id]
                if own and own.stamp == read != stamps[key] and last and self._is_anothers(last, stamps[key]):
                    # With this job's values the parent would be as it was, unless it is behind itself.
                    follows[parent.unique_id].append(node)
                elif read != stamps[key] or (own and own.stamp != read and own.at > uptake.at):
                    behind.add(node)
        return reachable(behind, follows.__getitem__)

    def _is_anothers(self, built: Built, stamp: str) -> bool:
        """The table is as that build left it, and only its values can have made a difference."""
        return built.stamp == stamp and bool(built.statement or not self._values.has(built.values))

    @cached_property
    def _fresher(self) -> dict[str, set[str]]:
        """With the readers that are behind each. Where that cannot be told they are, lest a run skip new data."""
        recorded = dict[str, dict[str, str | None]]()
        for unique_id, built in self._builds.items():
            inputs: dict[str, str | None] = dict.fromkeys(map(key_of, self._specs[unique_id].declared))
            uptake = built and self._values.uptake_of(built)
            for key, stamp in (inputs | (built.inputs if built else {}) | (uptake.inputs if uptake else {})).items():
                recorded.setdefault(key, {})[unique_id] = stamp
        if not self._observer:
            return {source: {*recorded.get(key_of(name), ())} for source, name in self._specs.sources.items()}
        stamps = self._observer().stamps
        read = {source: name for source, name in self._specs.sources.items() if key_of(name) in recorded}
        stamps.ask_for(map(Relation, read.values()))

        def behind(name: Name) -> set[str]:
            reach, readers = stamps.reach([Relation(name)]), recorded[key_of(name)]
            if reach.impurity or reach.zones or any(now.doubt for now in reach.relations.values()):
                return set(readers)
            now = {relation.key: found.stamp for relation, found in reach.relations.items()}
            return {node for node in readers if any(recorded.get(key, {}).get(node) != now[key] for key in now)}

        return {source: readers for source, name in read.items() if (readers := behind(name))}
