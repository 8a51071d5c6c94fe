"""Answers `state:` and `source_status:` terms from the ledger, or else from the user's `--state`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from msgspec.structs import replace

from runner.phrases import some
from runner.planning.one_off import vars_named
from runner.project.fingerprint import env_names_in
from runner.project.node import NodeSpec, Relation, key_of
from runner.project.plan import Step, kind_of
from runner.project.trace import STEPS, Use, values_among
from runner.protocol import BuildOrder, WantBaseline
from runner.records import Built, Recipe, Uptake, Values, digest
from runner.sql import Name
from runner.warehouse.stamps import StampCache
from runner.worker.engine.base import Engine, Freshness, Specs
from runner.worker.ledger import LedgerCache
from runner.worker.observe import Observer
from runner.worker.one_off import lacks_uploads_of
from runner.worker.set_up import SetUp

_PARTS = {f"modified.{part}": part for part in Recipe.__struct_fields__ if part not in ("values", "given")}
_MOST_JOBS = 100


@dataclass(frozen=True)
class JobValues:
    """What this run is given, as far as it reaches a table. Jobs may share a table and each give it other values."""

    specs: Specs
    ledger: LedgerCache
    steps: Sequence[Step]
    # None for a command that runs no hook or step.
    set_up: Callable[[], SetUp] | None

    def has_taken_up(self, built: Built) -> bool:
        """What was new to that build. A backfill takes up nothing."""
        if not (uptake := built.uptake):
            return not built.is_one_off
        return any(map(self._has, uptake.taken_with))

    def has_only_other_values(self, node: NodeSpec, built: Built, reader: Built) -> bool:
        """Another job has replaced it since the reader's build. With this job's values it would be as it was then."""
        uptake, read = built.uptake, reader.uptake.news_above if reader.uptake else {}
        if node.accumulates or not uptake or read.get(node.key) != uptake.news or not self.has_taken_up(built):
            return False
        return built.is_one_off or not self._has(uptake.taken_with[-1])

    def loads_otherwise(self, built: Built) -> bool:
        return bool(built.uptake and built.uptake.loaded_with and not self._has(built.uptake.loaded_with))

    def _has(self, values: Values) -> bool:
        """A job with no steps reads what any other's have left, so its digest is the beginning of theirs."""
        return values.digest.startswith(self._values(values.keys).digest)

    def _values(self, keys: frozenset[str]) -> Values:
        used = self.set_up().used_by_steps if self.set_up and STEPS in keys else None
        steps = "" if used is None else digest([[(s.name, s.args) for s in self.steps], self.specs.given(used)])
        return Values(keys, digest(self.specs.given(keys))[:8] + steps[:8])

    def noted_in(self, built: Built, node: NodeSpec, earlier: Built | None, stamps: StampCache) -> Built:
        assert self.set_up
        set_up, ledger, inputs = self.set_up(), self.ledger, built.inputs
        builds = {key: last for key in inputs if ledger.has_table(key) and (last := ledger.table(key).built)}
        above = {key: last.uptake for key, last in builds.items() if last.uptake and last.stamp == inputs[key]}
        undeclared = self._undeclared(inputs, stamps)
        rows = {key: inputs[key] for key in inputs.keys() - undeclared - set_up.rewritten_by_hooks}
        news = digest([rows | {key: each.news for key, each in above.items()}, built.origin and built.request])[:12]
        known = earlier.uptake if earlier and earlier.uptake else Uptake(news="")
        loaded_by, by_steps = set_up.values_behind(inputs), set_up.values_behind(undeclared) & {STEPS}
        if earlier and known.loaded_with and not loaded_by and earlier.inputs.keys() == inputs.keys():
            # This run lacks the step, or the value that a hook waits for.
            by_steps = known.loaded_with.keys & known.reached_by & {STEPS} if undeclared else by_steps
            loaded_by = by_steps | known.loaded_with.keys - {STEPS}
        # Steps come before the plan, so what they do to a source shows in its stamp.
        reached_by = by_steps.union(
            loaded_by - {STEPS}, self._read_by(node, built), *(each.reached_by for each in above.values())
        )
        taken = known.taken_with if earlier and known.news == news and _goes_on_from(earlier, built, node) else ()
        own = [] if built.is_one_off else [self._values(reached_by)]
        uptake = Uptake(
            news=news,
            news_above={key: each.news for key, each in above.items() if each.reached_by},
            reached_by=reached_by,
            taken_with=(*(each for each in taken if each not in own), *own)[-_MOST_JOBS:],
            loaded_with=self._values(loaded_by) if loaded_by and not built.input_columns else None,
        )
        return replace(built, uptake=uptake)

    def _read_by(self, node: NodeSpec, built: Built) -> set[str]:
        jinja = self.specs.jinja_in_yaml(node.unique_id)
        parsed = [*map(Use.VAR.key, vars_named(jinja)), *map(Use.VARIABLE.key, env_names_in(jinja.encode()))]
        traced = built.trace.keys if built.trace else ()
        return values_among([*traced, *parsed, *self.specs.untraced_variables(node.unique_id)])

    def _undeclared(self, inputs: Collection[str], stamps: StampCache) -> set[str]:
        """No term looks at these, so a change of one is no news. They may hold a job's parameters."""
        if others := set(inputs) - self._own_tables - self._sources.keys():
            sources = (Relation(self._sources[key]) for key in inputs if key in self._sources)
            others -= {each.key for each in stamps.reach(sources).relations}
        return others

    @cached_property
    def _own_tables(self) -> set[str]:
        return set(map(key_of, self.specs.tables.values()))

    @cached_property
    def _sources(self) -> dict[str, Name]:
        return {key_of(name): name for name in self.specs.sources.values()}


def _goes_on_from(earlier: Built, built: Built, node: NodeSpec) -> bool:
    """What other jobs have taken up still holds. A backfill or a sample must not use up new code."""
    is_emptied = built.is_anew and node.accumulates
    return not is_emptied and (not built.is_one_off or earlier.recipe.has_code_of(built.recipe))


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

    def answer(self, method: str, value: str, with_children: bool) -> set[str] | None:
        if method == "result":
            raise ValueError("result: needs --state. A failed request resumes without it")
        if not (_is_fresher(method, value) or method == "state"):
            return None
        if value in ("old", "unmodified"):
            return self._engine.project.nodes.keys() - self._match(
                {"old": "new", "unmodified": "modified"}[value], False
            )
        if method == "state" and value not in ("new", "modified", *_PARTS):
            raise ValueError("use state:modified, state:new, state:unmodified or state:old")
        return self._match(value, with_children)

    def _match(self, value: str, with_children: bool) -> set[str]:
        if value == "fresher":
            found = self._fresher.keys() | (self._behind_on_data() if with_children else set())
        else:
            found = self._new() if value == "new" else self._modified(_PARTS.get(value))
            found |= self._behind_on_code() if with_children else set()
        self._asked.add(value)
        term = f"{value}+" if with_children else value
        self.matched[term] = sorted(found.union(self.matched.get(term, ())))
        return set(self.matched[term])

    def recorded_and_changed(self) -> tuple[set[str], set[str]]:
        """If a term has asked: the nodes of which the ledger knows a build, and all that has changed since."""
        if not self._asked:
            return set(), set()
        changed = self._match("modified", True) | (self._match("fresher", True) if "fresher" in self._asked else set())
        return self._builds.keys() - self._new(), changed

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
        return replace(recipe, given=built.recipe.given) if lacks_them else recipe

    def _new(self) -> set[str]:
        return {unique_id for unique_id, built in self._builds.items() if not built}

    def _modified(self, part: str | None) -> set[str]:
        def differs(unique_id: str, built: Built) -> bool:
            recipe = self._recipe(unique_id, built)
            return getattr(recipe, part) != getattr(built.recipe, part) if part else recipe != built.recipe

        return self._moved | {
            node
            for node, built in self._builds.items()
            if not built
            or (built.is_one_off and not (self._specs[node].accumulates and self._values.has_taken_up(built)))
            or self._values.loads_otherwise(built)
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

    def _behind_on_data(self) -> set[str]:
        """What has not been built since a table that it reads was."""
        nodes, observer = self._specs, self._observer and self._observer()
        tables = {nodes[n].key: (nodes[n], built) for n, built in self._builds.items() if not nodes[n].is_test}
        if observer:
            # Plain dbt, or a job on another store, leaves no record.
            stamps = {key: observer.own(node).stamp for key, (node, _) in tables.items()}
        else:
            stamps = {key: built.stamp for key, (_, built) in tables.items() if built}
        readers = {n: built for n, built in self._builds.items() if built and not built.input_columns}

        def has_moved(key: str, reader: Built) -> bool:
            if key not in stamps or stamps[key] == reader.inputs[key]:
                return False
            node, built = tables[key]
            return not (
                built and built.stamp == stamps[key] and self._values.has_only_other_values(node, built, reader)
            )

        return self._new().union(*self._fresher.values()) | {
            n
            for n, b in readers.items()
            if not self._values.has_taken_up(b)
            or self._has_new_triggers(b)
            or any(has_moved(key, b) for key in b.inputs)
        }

    @cached_property
    def _fresher(self) -> dict[str, set[str]]:
        """With the readers that are behind each. Where that cannot be told they are, lest a run skip new data."""
        recorded = dict[str, dict[str, str | None]]()
        for unique_id, built in self._builds.items():
            inputs: dict[str, str | None] = dict.fromkeys(map(key_of, self._specs[unique_id].declared))
            for key, stamp in (inputs | (built.inputs if built else {})).items():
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
