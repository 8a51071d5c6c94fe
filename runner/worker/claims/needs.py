"""The tables that each planned node may read and write, as far as can be told before it is compiled."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from runner.project.node import Blueprint, key_of
from runner.project.plan import Plan, is_test, kind_of, reachable
from runner.records import Built
from runner.sql import Effects, Name
from runner.sql.templates import called
from runner.warehouse.base import Catalog
from runner.warehouse.stamps import Thing
from runner.worker.claims.gate import Needs
from runner.worker.engine.dbt_core.project import DbtProject
from runner.worker.engine.dbt_core.rehearsal import rehearse
from runner.worker.engine.dbt_core.specs import Blueprints
from runner.worker.ledger import Memory

START, END = "on-run-start", "on-run-end"
# A waiter that is never done, so that its claims last as long as the run.
_WHOLE_RUN = "the run"
_SETTING = re.compile(r"\b(var|env_var|target\.name)\b")
# dbt's own calls, which name no table that the manifest does not.
_DECLARED = re.compile(r"\{\{-?\s*(ref|source|config|test_\w+)\((?:[^{}]|\{[^{}]*\})*\)\s*-?\}\}")
_MAY_NAME_TABLE = re.compile(r"\{[{%]|\.")
_NO_TABLES = frozenset({"this", "set", "values", "row", "schema", "function", "procedure", "temp", "temporary"})


@dataclass
class _Writes:
    """What some hooks, a header or Jinja's own queries write."""

    rewritten: set[Thing] = field(default_factory=set)
    inserted: set[Thing] = field(default_factory=set)

    @property
    def tables(self) -> set[Name]:
        return {name for name, is_routine in self.rewritten | self.inserted if not is_routine}


class NeedsFinder:
    def __init__(
        self, task: Any, project: DbtProject, blueprints: Blueprints, catalog: Catalog, memory: Memory, steps: list[Any]
    ) -> None:
        """`steps` are given as hooks, each tagged with its phase."""
        self._task = task
        self._steps = steps
        self._resources = project.resources | {step.unique_id: step for step in steps}
        self._blueprints = blueprints
        self._catalog = catalog
        self._memory = memory
        self._owners = {name: node for node, name in blueprints.tables.items()}
        self._known = {*self._owners, *blueprints.sources.values()}
        self._by_word: defaultdict[str, list[Name]] = defaultdict(list)
        for function, tables in (("ref", blueprints.tables), ("source", blueprints.sources)):
            for node, name in tables.items():
                self._by_word[name[-1].lower()].append(name)
                self._by_word[called(function, project.resources[node].name)].append(name)
        self._named_by = functools.cache(self._names_in)
        self._rendered_by = functools.cache(self._rendered_things_in)
        self._written_by = functools.cache(self._writes_of)
        self._readings = functools.cache(self._rehearse)
        self.names = {key_of(name): name for name in self._known}

    def of(self, plan: Plan, reuses_named: bool, reuses_added: bool) -> dict[str, Needs] | None:
        """None if a hook or some Jinja writes a planned table, so that the run can share nothing with any other."""
        resources, tables = self._resources, self._blueprints.tables
        phases = {phase: [hook for hook in plan.hooks if phase in resources[hook].tags] for phase in (START, END)}
        for step in self._steps:
            phases.setdefault(step.tags[0], []).append(step.unique_id)
        # A macro that runs alone is all that the run does, so where its tables cannot be told it waits for all.
        if not plan.nodes and not all(map(self._is_foreseeable, self._steps)):
            return None
        # An ephemeral model is compiled in its own turn, and its Jinja may query its inputs.
        holders = phases | {node: [node] for node in plan.parents if self._is_ephemeral(node)}
        holders |= {node: [node] for node in plan.parents if node in self._blueprints}
        written = {name for nodes in holders.values() for node in nodes for name in self._written_by(node).tables}
        if not written.isdisjoint(map(tables.get, plan.parents)):
            return None
        for name in (name for name in written - self._known if len(name) > 1):
            self._by_word[name[-1].lower()].append(name)
        needs = {holder: self._needs_of(nodes) for holder, nodes in holders.items()}
        for each in (each for each in plan.nodes if each.unique_id in self._blueprints):
            may_reuse = reuses_named if each.is_named else reuses_added
            needs[each.unique_id] = self._with_own_table(each.unique_id, needs[each.unique_id], may_reuse)
        # A view outside the project can hide who reads what a run has set up for itself.
        first = [*phases[START], *phases.get("before", ())]
        set_up = [thing for hook in first for thing in self._written_by(hook).rewritten]
        return needs | {_WHOLE_RUN: Needs(reads=self._keys(thing for thing in set_up if thing[0] not in self._known))}

    def _keys(self, things: Iterable[Thing]) -> frozenset[str]:
        names = {key_of(*thing): thing[0] for thing in things}
        self.names.update(names)
        return frozenset(names)

    def _needs_of(self, nodes: list[str]) -> Needs:
        rewritten = self._keys(thing for node in nodes for thing in self._written_by(node).rewritten)
        inserts = self._keys(thing for node in nodes for thing in self._written_by(node).inserted) - rewritten
        return Needs(rewritten, self._keys(self._read_by(nodes)) - rewritten, inserts=inserts)

    def _with_own_table(self, unique_id: str, needs: Needs, may_reuse: bool) -> Needs:
        node, resource, writes = self._blueprints[unique_id], self._resources[unique_id], needs.writes
        if node.is_test and getattr(resource, "is_relational", False):
            writes |= self._keys(
                [(self._catalog.resolve((resource.database, resource.schema, resource.identifier)), False)]
            )
        # A retry may reuse even what is named, but has little to gain by going ahead of a reader.
        may_reuse = may_reuse and not (node.never or writes or needs.inserts) and bool(self._memory.built(node))
        writes |= frozenset(() if node.is_test else [node.key])
        routines = (self._blueprints[each].key for each in node.parents if self._blueprints[each].shape == "routine")
        # Its last build also knows the views outside the project, and the tables that a macro named.
        built = self._last_build(node)
        reads = needs.reads.union(routines, set(built.inputs if built else ()) - needs.inserts)
        tested = frozenset(map(key_of, node.declared) if is_test(unique_id) else ())
        return replace(needs, writes=writes, reads=reads - writes, tests=tested, must_write=not may_reuse)

    def _last_build(self, node: Blueprint) -> Built | None:
        return self._memory.built(node) if node.is_test else self._memory.table(node.key).built

    def _is_foreseeable(self, step: Any) -> bool:
        code = step.raw_code
        return (
            not self._blueprints.may_write(code)
            or rehearse(self._task.config, self._task.manifest, step, [code]).is_exact
        )

    def _read_by(self, nodes: list[str]) -> set[Thing]:
        """Through the project's views."""
        needs_rendering = not all(map(self._is_on_record, nodes))

        def things_in(unique_id: str) -> list[Thing]:
            # Whether it also reads a table that it adds rows to is for its rendering to show.
            inserted = self._written_by(unique_id).inserted
            named = {(name, False) for name in self._named_by(unique_id)} - inserted
            return [*named, *(self._rendered_by(unique_id) if needs_rendering or inserted else ())]

        def below(thing: Thing) -> list[Thing]:
            owner = self._owners.get(thing[0])
            return things_in(owner) if owner and self._blueprints[owner].shape == "view" else []

        return reachable([thing for node in nodes for thing in things_in(node)], below)

    def _is_on_record(self, unique_id: str) -> bool:
        """Its last build has read all that this one will. An incremental model's may have taken the other branch."""
        if unique_id not in self._blueprints or (node := self._blueprints[unique_id]).shape == "incremental":
            return False
        built = self._last_build(node)
        return bool(built and built.request and built.recipe == node.recipe)

    def _rendered_things_in(self, unique_id: str) -> list[Thing]:
        """The tables and routines that it reads by name, whether or not the project knows them."""
        resource = self._resources[unique_id]
        templates = [*_body(resource), *filter(None, _hooks(resource))]
        code = self._blueprints.code_reached_by(" ".join(templates))
        readings = self._readings(unique_id)[0] if _MAY_NAME_TABLE.search(_DECLARED.sub(" x ", code)) else []
        named = [(name, False) for each in readings for name in each.tables]
        named += [(name, True) for each in readings for name in each.routines]
        inlined = filter(self._is_ephemeral, getattr(resource.depends_on, "nodes", ()))
        return [*self._in_datasets(named), *(thing for parent in inlined for thing in self._rendered_by(parent))]

    def _rehearse(self, unique_id: str) -> tuple[list[Effects], bool]:
        """What its SQL, its hooks and its Jinja's queries come to, and whether that is sure."""
        from runner.sql import effects

        node = self._resources[unique_id]
        templates = filter(None, [*_body(node), *_hooks(node)])
        rehearsal = rehearse(self._task.config, self._task.manifest, node, templates)
        return [effects(sql, self._catalog.dialect) for sql in rehearsal.statements], rehearsal.is_exact

    def _in_datasets(self, things: Iterable[Thing]) -> list[Thing]:
        """A temporary table has no dataset, and BigQuery's own metadata is no one's to claim."""
        resolved = ((self._catalog.resolve(name), is_routine) for name, is_routine in things)
        return [(name, is_routine) for name, is_routine in resolved if len(name) == 3 and name[1].upper() != "_SESSION"]

    def _names_in(self, unique_id: str) -> list[Name]:
        """What its code and its macros name, with those of the ephemeral models that become part of it."""
        resource = self._resources[unique_id]
        depends_on = getattr(resource.depends_on, "nodes", ())
        return [
            *(self._blueprints[unique_id].declared if unique_id in self._blueprints else ()),
            *self._tables_called(self._blueprints.table_words(" ".join([*_body(resource), *_hooks(resource)])).read),
            *(name for parent in filter(self._is_ephemeral, depends_on) for name in self._named_by(parent)),
        ]

    def _is_ephemeral(self, unique_id: str) -> bool:
        return bool(getattr(self._resources.get(unique_id), "is_ephemeral_model", False))

    def _tables_called(self, words: Iterable[str]) -> list[Name]:
        return [name for word in words for name in self._by_word.get(word, ())]

    def _writes_of(self, unique_id: str) -> _Writes:
        """Besides its own table."""
        node, found = self._resources[unique_id], _Writes()
        if not any(map(self._blueprints.may_write, [*_body(node), *_hooks(node)])):
            return found
        readings, is_exact = self._readings(unique_id)
        is_hook = kind_of(node.unique_id) == "operation"
        hooks = " ".join(_body(node) if is_hook else _hooks(node))
        for reading in readings:
            found.inserted.update(self._in_datasets((name, False) for name in reading.inserts))
            found.rewritten.update(self._in_datasets((name, False) for name in reading.writes - reading.inserts))
            # Many projects create the same routines in every run, and need not take turns for that.
            if reading.defines and _SETTING.search(self._blueprints.code_reached_by(hooks)):
                found.rewritten.update(self._in_datasets((name, True) for name in reading.defines))
        # A rehearsal has no answers and no results, so it may not have come to every statement.
        if not is_exact or (is_hook and END in node.tags):
            words = self._blueprints.table_words(hooks)
            found.inserted.update((name, False) for name in self._tables_called(words.written))
            found.rewritten.update((name, False) for name in self._tables_called(words.rewritten))
            if END not in node.tags:
                # Of any other table only a word is known, and every run that has this hook claims the same word.
                candidates = words.written if is_hook else words.written & words.named
                unknown = candidates - _NO_TABLES - self._by_word.keys()
                found.inserted.update(((word,), False) for word in unknown)
                found.rewritten.update(((word,), False) for word in unknown & words.rewritten)
        own = {(self._blueprints.tables.get(unique_id, ()), False)}
        return _Writes(found.rewritten - own, found.inserted - own)


def _body(node: Any) -> list[str]:
    return [node.raw_code] if getattr(node, "language", None) == "sql" else []


def _hooks(node: Any) -> list[str]:
    hooks = [hook.sql for hook in (*node.config.get("pre_hook", ()), *node.config.get("post_hook", ()))]
    return [*hooks, node.config.get("sql_header") or ""]
