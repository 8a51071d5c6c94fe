"""The tables that each planned node may read and write, as far as can be told before it is compiled."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from runner.plan import Plan, is_test, kind_of, reachable
from runner.worker.dbt.blueprints import Blueprints
from runner.worker.dbt.project import DbtProject
from runner.worker.dbt.rehearsal import rehearse
from runner.worker.planning.gate import Needs
from runner.worker.planning.table_words import called
from runner.worker.reuse.blueprint import Blueprint, key_of
from runner.worker.reuse.catalog import Catalog
from runner.worker.reuse.memory import Memory
from runner.worker.reuse.reading import Name

START, END = "on-run-start", "on-run-end"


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
        self.names = {key_of(name): name for name in self._known}

    def of(self, plan: Plan, reuses_named: bool, reuses_added: bool) -> dict[str, Needs] | None:
        """None if a hook or some Jinja writes a planned table, so that the run can share nothing with any other."""
        resources, needs = self._resources, {}
        planned = {self._blueprints.tables.get(node) for node in plan.parents}
        phases = {phase: [hook for hook in plan.hooks if phase in resources[hook].tags] for phase in (START, END)}
        for step in self._steps:
            phases.setdefault(step.tags[0], []).append(step.unique_id)
        # A macro that runs alone is all that the run does, so where its tables cannot be told it waits for all.
        if not plan.nodes and not all(map(self._is_foreseeable, self._steps)):
            return None
        for phase, hooks in phases.items():
            written = {name for hook in hooks for name in self._written_by(resources[hook])}
            if not planned.isdisjoint(written):
                return None
            needs[phase] = self._needs_without_table(hooks, written)
        for each in (each for each in plan.nodes if each.unique_id in self._blueprints):
            node, resource = self._blueprints[each.unique_id], resources[each.unique_id]
            written = self._written_by(resource) - {node.table}
            if not planned.isdisjoint(written):
                return None
            if node.is_test and getattr(resource, "is_relational", False):
                written.add(self._catalog.resolve((resource.database, resource.schema, resource.identifier)))
            writes = frozenset([*map(key_of, written), *([] if node.is_test else [node.key])])
            tested = frozenset(map(key_of, node.declared) if is_test(node.unique_id) else ())
            may_reuse = (reuses_named if each.is_named else reuses_added) and not (node.never or written)
            # A retry may reuse even what is named, but has little to gain by going ahead of a reader.
            must_write = not (may_reuse and self._memory.built(node))
            needs[node.unique_id] = Needs(writes, self._reads(node) - writes, tested, must_write)
        # An ephemeral model is compiled in its own turn, and its Jinja may query its inputs.
        for node_id in filter(self._is_ephemeral, plan.parents):
            if not planned.isdisjoint(written := self._written_by(resources[node_id])):
                return None
            needs[node_id] = self._needs_without_table([node_id], written)
        return needs

    def _is_foreseeable(self, step: Any) -> bool:
        code = step.raw_code
        return (
            not self._blueprints.may_write(code)
            or rehearse(self._task.config, self._task.manifest, step, [code]).is_exact
        )

    def _needs_without_table(self, nodes: list[str], written: set[Name]) -> Needs:
        return Needs(frozenset(map(key_of, written)), frozenset(map(key_of, self._through_views(nodes) - written)))

    def _through_views(self, nodes: list[str]) -> set[Name]:
        def below(name: Name) -> list[Name]:
            view = self._blueprints[owner] if (owner := self._owners.get(name)) else None
            return self._named_by(view.unique_id) if view and view.shape == "view" else []

        return reachable([name for node in nodes for name in self._named_by(node)], below)

    def _reads(self, node: Blueprint) -> frozenset[str]:
        names = self._through_views([node.unique_id])
        routines = (
            self._blueprints[parent].key for parent in node.parents if self._blueprints[parent].shape == "routine"
        )
        # Its last build also knows the views outside the project, and the tables that a macro named.
        built = self._memory.built(node) if node.is_test else self._memory.table(node.key).built
        return frozenset([*map(key_of, names), *routines, *(built.inputs if built else ())])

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

    def _written_by(self, node: Any) -> set[Name]:
        """The project's tables and sources among those that a node's hooks, header and Jinja write."""
        if not (templates := list(filter(self._blueprints.may_write, [*_body(node), *_hooks(node)]))):
            return set()
        from runner.worker.reuse.sql import read_sql

        rehearsal = rehearse(self._task.config, self._task.manifest, node, templates)
        names = (name for sql in rehearsal.statements for name in read_sql(sql, self._catalog.dialect).writes)
        written = self._known.intersection(map(self._catalog.resolve, names))
        is_hook = kind_of(node.unique_id) == "operation"
        # A rehearsal has no answers and no results, so it may not have come to every statement.
        if not rehearsal.is_exact or (is_hook and END in node.tags):
            hooks = _body(node) if is_hook else _hooks(node)
            written.update(self._tables_called(self._blueprints.table_words(" ".join(hooks)).written))
        return written


def _body(node: Any) -> list[str]:
    return [node.raw_code] if getattr(node, "language", None) == "sql" else []


def _hooks(node: Any) -> list[str]:
    hooks = [hook.sql for hook in (*node.config.get("pre_hook", ()), *node.config.get("post_hook", ()))]
    return [*hooks, node.config.get("sql_header") or ""]
