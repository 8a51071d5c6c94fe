"""The tables that each planned node may read and write, as far as can be told before it is compiled."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from runner.project.node import AFTER, BEFORE, END, START, Relation, covers, key_of
from runner.project.plan import Plan, is_test, reachable
from runner.sql import Name
from runner.warehouse.stamps import StampCache
from runner.worker.claims.gate import Needs
from runner.worker.engine.base import Engine
from runner.worker.foresight import Foresight
from runner.worker.ledger import LedgerCache

# A waiter that is never done, so that its claims last as long as the run.
_WHOLE_RUN = "the run"
# dbt's own calls, which name no table that the manifest does not.
_DECLARED = re.compile(r"\{\{-?\s*(ref|source|config|test_\w+)\((?:[^{}]|\{[^{}]*\})*\)\s*-?\}\}")
_VIEW = re.compile(r"(?i)\bcreate\s+(or\s+replace\s+)?view\b")
_LISTS_TABLES = re.compile(r"(?i)\blist_relations|\binformation_schema\b|\b__tables__\b")
_MAY_NAME_TABLE = re.compile(r"\{[{%]|\.")


class NeedsFinder:
    def __init__(self, engine: Engine, ledger: LedgerCache, foresight: Foresight, done: Collection[str]) -> None:
        """The steps that are `done` ran while the run had the warehouse to itself."""
        specs = self._specs = engine.specs
        self._engine = engine
        self._nodes = engine.project.nodes
        self._done = done
        self._foresight = foresight
        self._hooks, self._templates, self._written_by = foresight.hooks, foresight.templates, foresight.writes_of
        self._ledger = ledger
        self._owners = {name: node for node, name in specs.tables.items()}
        self._known = {*self._owners, *specs.sources.values()}
        self._wildcards = [name for name in specs.sources.values() if name[-1].endswith("*")]
        # The tables that the run's hooks write, and those of them that the project does not know.
        self._written: set[Name] = set()
        self._others: set[Name] = set()
        # What the views that its hooks make will read.
        self._views: dict[Name, list[Relation]] = {}
        self._named_by = functools.cache(self._names_in)
        self._rendered_by = functools.cache(self._rendered_relations_in)
        self._is_new = functools.cache(self._lacks_build)
        self._outside = StampCache(engine.warehouse, (), foresight.effects, counts_rows=False)
        self.names = {key_of(name): name for name in self._known}

    def of(self, plan: Plan, reuses_named: bool, reuses_added: bool) -> dict[str, Needs] | None:
        """None if the run can share nothing with another: a hook or some Jinja may write a planned table, or any."""
        tables, phases = self._specs.tables, defaultdict[str, list[str]](list)
        self._plan = plan
        self._planned = [tables[node] for node in plan.parents if node in tables]
        for hook in self._hooks.values():
            if hook.unique_id in plan.hooks or (hook.phase in (BEFORE, AFTER) and hook.unique_id not in self._done):
                phases[hook.phase].append(hook.unique_id)
        # An ephemeral model is compiled in its own turn, and its Jinja may query its inputs.
        holders = dict(phases) | {node: [node] for node in plan.parents if self._is_ephemeral(node)}
        holders |= {node: [node] for node in plan.parents if node in self._specs}
        found = [self._written_by(node) for nodes in holders.values() for node in nodes]
        written = {name for each in found for name in each.tables}
        if not (all(each.is_foreseen for each in found) and written.isdisjoint(self._planned)):
            return None
        self._written, self._others = written, written - self._known
        writers = (node for nodes in holders.values() for node in nodes if self._written_by(node).rewritten)
        self._views = {name: read for node in writers for name, read in self._views_made_by(node)}
        new = (name for node in plan.parents if self._is_new(node) for name in self._named_by(node))
        self._outside.ask_for(filter(self._may_hide_tables, map(Relation, new)))
        needs = {holder: self._needs_of(nodes) for holder, nodes in holders.items()}
        for each in (each for each in plan.nodes if each.unique_id in self._specs):
            may_reuse = reuses_named if each.is_named else reuses_added
            needs[each.unique_id] = self._with_own_table(each.unique_id, needs[each.unique_id], may_reuse)
        # A hook may hold a table's name in a variable, and write any that it names and that the nodes read.
        of_nodes = frozenset().union(*(needs[node].reads for node in plan.parents if node in needs))
        of_nodes -= set(map(key_of, self._owners))
        unsure = [
            phase for phase, hooks in phases.items() if not all(self._written_by(each).is_whole for each in hooks)
        ]
        held = {phase: needs[phase].reads & of_nodes for phase in unsure if phase in needs}
        for phase, keys in held.items():
            needs[phase] = replace(needs[phase], writes=needs[phase].writes | keys, reads=needs[phase].reads - keys)
        # A run that reads a log would notice if an earlier run's rows came after its own.
        read = frozenset().union(*(each.reads for each in needs.values()))
        for holder, own in needs.items():
            needs[holder] = replace(own, writes=own.writes | (own.inserts & read), inserts=own.inserts - read)
        # A view outside the project can hide who reads what a run has set up for itself.
        first = [self._written_by(hook) for hook in (*phases[START], *phases[BEFORE], *self._done)]
        logs = self._keys(relation for each in first for relation in each.inserted) & read
        set_up = self._keys(relation for each in first for relation in each.rewritten)
        return needs | {_WHOLE_RUN: Needs(reads=set_up.union(logs, held.get(START, ()), held.get(BEFORE, ())))}

    def _views_made_by(self, holder: str) -> Iterator[tuple[Name, list[Relation]]]:
        foresight = self._foresight
        templates = self._templates(holder)
        writing = (
            templates.all if holder in self._hooks or foresight.has_write_word(templates.for_rows) else templates.around
        )
        sent = (each for template in writing for each in foresight.sent_by(holder, template).statements)
        for each in (each for each in sent if each.target and _VIEW.search(each.text)):
            yield (
                self._engine.warehouse.resolve(each.target),
                foresight.in_datasets(foresight.effects(each.text).tables),
            )

    def _keys(self, relations: Iterable[Relation]) -> frozenset[str]:
        names = {relation.key: relation.name for relation in relations}
        self.names.update(names)
        return frozenset(names)

    def _needs_of(self, nodes: list[str]) -> Needs:
        rewritten = self._keys(relation for node in nodes for relation in self._written_by(node).rewritten)
        inserts = self._keys(relation for node in nodes for relation in self._written_by(node).inserted) - rewritten
        shards = {name for node in nodes for name in self._written_by(node).tables}
        rewritten |= self._keys(Relation(each) for each in self._wildcards for name in shards if covers(each, name))
        return Needs(rewritten, self._keys(self._read_by(nodes)) - rewritten, inserts=inserts)

    def _with_own_table(self, unique_id: str, needs: Needs, may_reuse: bool) -> Needs:
        node = self._specs[unique_id]
        writes = needs.writes | self._keys(map(Relation, filter(None, [node.failures_table])))
        # A retry may reuse even what is named, but has little to gain by going ahead of a reader.
        may_reuse = may_reuse and not (node.never or writes or needs.inserts) and bool(self._ledger.built(node))
        writes |= frozenset(() if node.is_test else [node.key])
        # Its last build also knows the views outside the project, and the tables that a macro named.
        built = self._ledger.last_build(node)
        reads = needs.reads.union(set(built.inputs if built else ()) - needs.inserts)
        tested = frozenset(map(key_of, node.declared) if is_test(unique_id) else ())
        return replace(needs, writes=writes, reads=reads - writes, tests=tested, must_write=not may_reuse)

    def _read_by(self, nodes: list[str]) -> set[Relation]:
        """Through the project's views and functions, and through wildcards."""
        needs_rendering = not all(map(self._is_on_record, nodes)) or any(map(self._may_find_written, nodes))
        # A record does not tell a log that was read from one that was only added to.
        looks_behind = any(self._is_new(node) or self._written_by(node).inserted for node in nodes)

        def relations_in(unique_id: str) -> list[Relation]:
            # Whether it also reads a table that it adds rows to is for its rendering to show.
            inserted = self._written_by(unique_id).inserted
            named = set(map(Relation, self._named_by(unique_id))) - inserted
            parents = self._specs[unique_id].parents if unique_id in self._specs else ()
            named.update(self._specs[each].relation for each in parents if self._specs[each].shape == "routine")
            unplanned = (each for each in parents if each not in self._plan.parents)
            named.update(map(Relation, filter(None, map(self._specs.deferred_table, unplanned))))
            return [*named, *(self._rendered_by(unique_id) if needs_rendering or inserted else ())]

        def below(relation: Relation) -> list[Relation]:
            if relation.name[-1].endswith("*"):
                return [Relation(name) for name in (*self._owners, *self._written) if covers(relation.name, name)]
            if relation.name in self._views:
                return self._views[relation.name]
            if owner := self._owners.get(relation.name):
                return relations_in(owner) if self._specs[owner].may_pass_reads_on else []
            sql = self._outside.of(relation).sql if looks_behind and self._may_hide_tables(relation) else None
            return self._outside.relations_in(self._foresight.effects(sql), relation.name) if sql else []

        return reachable([relation for node in nodes for relation in relations_in(node)], below)

    def _may_find_written(self, unique_id: str) -> bool:
        """A record lacks the shards of a wildcard, and a table that its Jinja looked for in vain."""
        built, code = self._ledger.last_build(self._specs[unique_id]), " ".join(self._templates(unique_id).all)
        looks_up = bool(self._written) and self._specs.mentions.table_words(code).looks_up
        return looks_up or not self._wildcards_of_written.isdisjoint(built.inputs if built else ())

    @functools.cached_property
    def _wildcards_of_written(self) -> set[str]:
        return {
            key_of((*name[:-1], name[-1][:end] + "*")) for name in self._written for end in range(len(name[-1]) + 1)
        }

    def _lacks_build(self, unique_id: str) -> bool:
        """No build has shown what lies behind the views and routines outside the project that it reads."""
        if unique_id not in self._specs:
            return unique_id in self._hooks
        built = self._ledger.last_build(self._specs[unique_id])
        return not (
            built and not built.is_anew and built.recipe.has_code_of(self._specs.recipe(unique_id, built.trace))
        )

    def _may_hide_tables(self, relation: Relation) -> bool:
        return len(relation.name) == 3 and relation.name not in self._owners and not relation.name[-1].endswith("*")

    def _is_on_record(self, unique_id: str) -> bool:
        """Its last build has read all that this one will. An incremental model's may have taken the other branch."""
        if unique_id not in self._specs or (node := self._specs[unique_id]).shape == "incremental":
            return False
        built = self._ledger.last_build(node)
        return bool(built and built.request and built.recipe == self._specs.recipe(unique_id, built.trace))

    def _rendered_relations_in(self, unique_id: str) -> list[Relation]:
        """The tables and routines that it reads by name, whether or not the project knows them."""
        code = self._specs.mentions.code_reached_by(" ".join(self._templates(unique_id).all))
        templates = self._templates(unique_id).all if _MAY_NAME_TABLE.search(_DECLARED.sub(" x ", code)) else []
        sent = [self._foresight.sent_by(unique_id, template) for template in templates]
        readings = [reading for each in sent for reading in each.readings]
        named = self._foresight.in_datasets(name for each in readings for name in each.tables)
        named += self._foresight.in_datasets((name for each in readings for name in each.routines), is_routine=True)
        is_exact = all(each.is_exact for each in sent)
        is_customised = self._specs.mentions.reached_by(self._templates(unique_id).materialization)
        if unique_id in self._nodes and (is_customised or not is_exact):
            # It may compute a table's name, and dbt builds only its ancestors before it for sure.
            above = reachable(self._nodes[unique_id].parents, lambda node: self._nodes[node].parents)
            named += [Relation(self._specs.tables[node]) for node in above if node in self._specs.tables]
            found = [self._written_by(node) for node in above if node in self._specs]
            named += [each for writes in found for each in writes.rewritten]
            named += [each for writes in found if _LISTS_TABLES.search(code) for each in writes.inserted]
        hook = self._hooks.get(unique_id)
        if hook and hook.phase in (END, AFTER) and not is_exact:
            # It may take the name of any table of this run from a query.
            reads_any = self._specs.own_mentions.table_words(hook.code).reads_any
            named += [Relation(name) for name in self._planned if reads_any]
        inlined = self._inlined_in(unique_id)
        return [*named, *(relation for parent in inlined for relation in self._rendered_by(parent))]

    def _names_in(self, unique_id: str) -> list[Name]:
        """What its code and its macros name, with those of the ephemeral models that become part of it."""
        words = self._specs.mentions.table_words(" ".join(self._templates(unique_id).all)).read
        return [
            *(self._specs[unique_id].declared if unique_id in self._specs else ()),
            *self._foresight.tables_called(words),
            *(name for name in self._others if name[-1].lower() in words),
            *(name for parent in self._inlined_in(unique_id) for name in self._named_by(parent)),
        ]

    def _inlined_in(self, unique_id: str) -> list[str]:
        return list(filter(self._is_ephemeral, self._nodes[unique_id].parents if unique_id in self._nodes else ()))

    def _is_ephemeral(self, unique_id: str) -> bool:
        return self._nodes[unique_id].is_ephemeral
