"""dbt's manifest and node selector, behind the `Project` that planning uses."""

import copy
import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from dbt.compilation import Linker
from dbt.config.project import read_project_flags
from dbt.graph import Graph, SelectionCriteria
from dbt.graph.cli import DEFAULT_INCLUDES, parse_union
from dbt.graph.selector import can_select_indirectly
from dbt.graph.selector_spec import IndirectSelection
from dbt_common.exceptions import DbtBaseException
from dbt_common.invocation import get_invocation_id, get_invocation_started_at

from runner.outcome import Refused
from runner.project.graph import Comparison, Expression, Group, Node, Term
from runner.project.node import Compiled, Loading, Repeat
from runner.project.plan import kind_of, reachable
from runner.sql import default_schema
from runner.worker.engine.dbt_core.patches import patch
from runner.worker.engine.dbt_core.rehearsal import as_list, rehearse, templates_of
from runner.worker.engine.dbt_core.tracer import untraced

if TYPE_CHECKING:
    from runner.reuse.repeats import Repetition

_COLLECTIONS = "nodes sources exposures metrics semantic_models saved_queries unit_tests functions"
_OVERWRITING = ("insert_overwrite", "microbatch")
_OPERATORS: dict[str, Any] = {
    "SelectionUnion": "union",
    "SelectionIntersection": "intersection",
    "SelectionDifference": "difference",
}


class DbtProject:
    def __init__(self, task: Any, writer_behind: Mapping[str, str] | None = None) -> None:
        """`writer_behind` has the node that writes each of some sources. By default, only seeds count as that."""
        self._task = task
        manifest, config = task.manifest, task.config
        task.graph = Linker().get_graph(manifest)
        self.graph: Graph = task.graph
        self.resources = {
            unique_id: resource
            for collection in _COLLECTIONS.split()
            for unique_id, resource in getattr(manifest, collection, {}).items()
        }
        full_refresh = bool(task.args.FULL_REFRESH)
        seeds = {place_of(node): key for key, node in manifest.nodes.items() if key.startswith("seed.")}
        # dbt has no edge from a seed to a source that names its table.
        self.writer_behind = {
            key: seeds[place_of(node)] for key, node in manifest.sources.items() if place_of(node) in seeds
        }
        self.writer_behind |= writer_behind or {}
        self.nodes: Mapping[str, Node] = {
            unique_id: _describe(resource, self._parents_of(unique_id), full_refresh)
            for unique_id, resource in self.resources.items()
        }
        # A plugin may inject another project's hooks too, which dbt does not run.
        own = (unique_id for unique_id, node in manifest.nodes.items() if not node.is_external_node)
        self.hooks = sorted(unique_id for unique_id in own if unique_id.startswith("operation."))
        self.disabled_names: Collection[str] = {same[0].name for same in manifest.disabled.values() if same}
        self.selectors: Collection[str] = list(config.selectors)
        self.default_selector: str | None = config.get_default_selector_name()
        self.resource_types: Collection[str] = {str(kind) for kind in task.resource_types()}
        self.buildable_types: Collection[str] = {str(kind) for kind in task.ALL_RESOURCE_VALUES}
        self._selector = task.get_node_selector()
        select_tests_quickly(self._selector)
        self.methods: Collection[str] = [str(method) for method in self._selector.SELECTOR_METHODS]
        # Each term is checked alone and then again within the whole, and a search reads every node.
        self._searches: dict[str, set[str]] = {}
        self._search = patch(self._selector, "select_included", self._search_once)
        self._comparison: Comparison | None = None
        source = click.get_current_context().get_parameter_source("indirect_selection")
        self.project_flags = read_project_flags(config.project_root, task.args.PROFILES_DIR)
        self._mode_was_chosen = source != click.core.ParameterSource.DEFAULT or self.project_flags.indirect_selection
        self.is_sampled = bool(getattr(task.args, "EMPTY", None) or getattr(task.args, "SAMPLE", None))
        self._rehearsed = functools.cache(self._rehearse_model)
        began = get_invocation_started_at()
        self.run_values = [get_invocation_id(), f"{began:%Y-%m-%d %H:%M}", f"{began:%Y-%m-%dT%H:%M}"]

    def _parents_of(self, unique_id: str) -> list[str]:
        writer = self.writer_behind.get(unique_id)
        return [writer] if writer else list(self.graph.graph.predecessors(unique_id))

    def repeat_of(self, unique_id: str, compiled: Compiled | None = None) -> Repeat:
        model, node = self.resources[unique_id], self.nodes[unique_id]
        config = model.config
        if (declared := _declared_safety(model)) is not None:
            return Repeat.SAFE if declared else Repeat.UNSAFE
        if config.get("materialized") not in ("incremental", "snapshot") or config.incremental_strategy in _OVERWRITING:
            return Repeat.SAFE
        if node.is_python:
            # Its code cannot be read for a watermark.
            return Repeat.UNSAFE if node.only_appends else Repeat.SAFE
        repetition = self._repetition(unique_id, compiled or self._rehearsed(unique_id))
        return repetition.verdict(lambda: self._project_hooks, self.run_values)

    def is_trimmed(self, unique_id: str) -> bool:
        return bool(self.hooks) and self._repetition(unique_id, Compiled()).is_trimmed_by(self._project_hooks)

    def _repetition(self, unique_id: str, compiled: Compiled) -> "Repetition":
        # A plan with no incremental ancestor does without sqlglot.
        from runner.reuse.repeats import Repetition

        model, target = self.resources[unique_id], self._task.config.credentials
        schema = default_schema(target.schema, getattr(target, "settings", None) or {}, target.type)
        key = [] if self.nodes[unique_id].only_appends else as_list(model.config.unique_key)
        hooks = " ".join([*templates_of(model).around, *(self.resources[hook].raw_code for hook in self.hooks)])
        table = model.database, model.schema, model.identifier
        return Repetition(
            Loading(table, (target.database, schema), key, re.sub(r"(?s)\{\{.*?\}\}", "", hooks)), compiled, target.type
        )

    def _rehearse_model(self, unique_id: str) -> Compiled:
        model = self.resources[unique_id]
        code, inlined = templates_of(model), reachable([unique_id], self._ephemeral_parents) - {unique_id}
        *queries, sql = self._rehearse(model, [code.sql]) or [""]
        for parent in map(self.resources.__getitem__, sorted(inlined)):
            queries += self._rehearse(parent, [parent.raw_code])
        post_hooks = {hook: self._rehearse(model, [hook]) for hook in code.post_hooks}
        pre_hooks = self._rehearse(model, [code.header, *code.pre_hooks])
        return Compiled(sql, pre_hooks, post_hooks, queries=queries, is_rehearsed=True)

    def _ephemeral_parents(self, unique_id: str) -> list[str]:
        return [parent for parent in self.nodes[unique_id].parents if self.nodes[parent].is_ephemeral]

    @functools.cached_property
    def _project_hooks(self) -> list[str]:
        return [
            sql for hook in map(self.resources.__getitem__, self.hooks) for sql in self._rehearse(hook, [hook.raw_code])
        ]

    def _rehearse(self, node: Any, templates: Sequence[str]) -> list[str]:
        with untraced():
            return rehearse(self._task.config, self._task.manifest, node, filter(None, templates)).statements

    def answer_states_with(self, comparison: Comparison) -> None:
        self._searches.clear()
        self._comparison = comparison

    def _search_once(self, candidates: Any, spec: Any) -> set[str]:
        comparison, with_children = self._comparison, bool(spec.children or spec.childrens_parents)
        if (key := repr((spec.method, spec.method_arguments, spec.value, with_children))) not in self._searches:
            answer = comparison.answer(str(spec.method), str(spec.value), with_children) if comparison else None
            self._searches[key] = self._search(candidates, spec) if answer is None else answer.intersection(candidates)
        return set(self._searches[key])

    def parse(self, terms: Sequence[str]) -> Expression:
        try:
            return self._mirror(parse_union(list(terms or DEFAULT_INCLUDES), expect_exists=False))
        except DbtBaseException as error:
            raise ValueError(getattr(error, "msg", error)) from None

    def selector(self, name: str) -> Expression:
        return self._mirror(self._task.config.get_selector(name))

    def _mirror(self, spec: Any) -> Expression:
        if not isinstance(spec, SelectionCriteria):
            parts = [self._mirror(part) for part in spec.components]
            return Group(_OPERATORS[type(spec).__name__], parts, spec)
        has_operators = spec.parents or spec.children or spec.childrens_parents
        if str(spec.method) == "selector" and spec.value in self.selectors and not has_operators:
            return self.selector(spec.value)
        method = ".".join([str(spec.method), *spec.method_arguments])
        text = spec.raw if isinstance(spec.raw, str) else f"{method}:{spec.value}"
        return Term(text, str(spec.method), str(spec.value), spec.indirect_selection != IndirectSelection.Empty, spec)

    def matches(self, term: Term) -> set[str]:
        try:
            return self._search_once(self._selector.graph.nodes(), term.spec)
        except (DbtBaseException, NotImplementedError) as error:
            # pathlib raises the second for an absolute path.
            raise ValueError(getattr(error, "msg", error)) from None

    def resolve(self, expression: Expression, buildable: bool) -> set[str]:
        spec = self._spec_of(expression, buildable and not self._mode_was_chosen)
        return set(self._selector.select_nodes(spec, warn_on_no_nodes=False)[0])

    def _spec_of(self, expression: Expression, buildable: bool) -> Any:
        spec: Any = copy.copy(expression.spec)
        is_chosen = isinstance(spec.raw, dict) and "indirect_selection" in spec.raw
        if buildable and not is_chosen and spec.indirect_selection == IndirectSelection.Eager:
            spec.indirect_selection = IndirectSelection.Buildable
        if isinstance(expression, Group):
            # An exclusion stays eager: it takes away every test that touches what it names.
            kept = 1 if expression.operator == "difference" else len(expression.parts)
            spec.components = [self._spec_of(part, buildable and at < kept) for at, part in enumerate(expression.parts)]
            modes = {part.indirect_selection for part in spec.components}
            if buildable and IndirectSelection.Buildable not in modes:
                spec.indirect_selection = expression.spec.indirect_selection  # type: ignore[attr-defined]
        return spec

    def known_values(self, method: str) -> Collection[str]:
        resources = self.resources.values()
        paths = {Path(resource.original_file_path) for resource in resources}
        match method:
            case "tag":
                return {tag for resource in resources for tag in getattr(resource, "tags", ())}
            case "path":
                return {place.as_posix() for path in paths for place in (path, *path.parents[:-1])}
            case "file":
                return {path.name for path in paths}
            case "package":
                return {resource.package_name for resource in resources}
            case "source":
                sources = self._task.manifest.sources.values()
                return {name for s in sources for name in (s.source_name, f"{s.source_name}.{s.name}")}
            case "fqn":
                runnable = (r for r in resources if str(r.resource_type) not in ("source", "operation"))
                return {resource.name for resource in runnable}
        return {resource.name for resource in resources if str(resource.resource_type) == method}


def place_of(node: Any) -> tuple[str, ...]:
    return tuple(str(part).lower() for part in (node.database, node.schema, node.identifier))


def _declared_safety(model: Any) -> bool | None:
    own = (model.config.get("meta") or {}).get("dbt_runner") or {}
    declared = own.get("safe_to_repeat") if isinstance(own, dict) else own
    if declared is not None and str(declared).lower() not in ("true", "false"):
        raise Refused(
            f"The meta of {model.name} cannot be read. Write it like {{dbt_runner: {{safe_to_repeat: true}}}}."
        )
    return None if declared is None else str(declared).lower() == "true"


def _describe(resource: Any, parents: list[str], full_refresh: bool) -> Node:
    node = Node(
        resource.name,
        parents,
        is_empty=bool(getattr(resource, "empty", False)),
        is_external=bool(getattr(resource, "is_external_node", False)),
        is_python=getattr(resource, "language", None) == "python" and kind_of(resource.unique_id) == "model",
        is_batched=getattr(resource.config, "incremental_strategy", None) == "microbatch"
        and resource.config.materialized == "incremental",
        keeps_history=getattr(resource.config, "materialized", None) in ("incremental", "snapshot"),
        has_freshness=bool(getattr(resource, "has_freshness", False))
        if kind_of(resource.unique_id) == "source"
        else False,
        is_ephemeral=bool(getattr(resource, "is_ephemeral_model", False)),
    )
    materialized = getattr(resource.config, "materialized", None)
    if not hasattr(resource.config, "full_refresh") or materialized in (
        "table",
        "view",
        "ephemeral",
        "snapshot",
    ):
        return node
    config = resource.config
    strategy = config.incremental_strategy
    keyless = strategy not in _OVERWRITING and not config.unique_key
    return dataclasses.replace(
        node,
        only_appends=materialized == "incremental" and (strategy == "append" or keyless),
        refreshes_if_named=full_refresh if config.full_refresh is None else config.full_refresh,
        refreshes_anyway=bool(config.full_refresh),
    )


_EAGER, _CAUTIOUS, _BUILDABLE = IndirectSelection.Eager, IndirectSelection.Cautious, IndirectSelection.Buildable


def select_tests_quickly(selector: Any) -> None:
    manifest = selector.manifest

    def within_reach(selected: set[str], mode: Any) -> set[str]:
        return selected.union(selector.graph.select_parents(selected)) if mode == _BUILDABLE else selected

    def expand_selection(selected: set[str], indirect_selection: Any = _EAGER) -> tuple[set[str], set[str]]:
        """The selection with its tests, and the tests that still lack a parent."""
        children = (
            manifest.nodes.get(child) or manifest.unit_tests.get(child)
            for child in selector.graph.select_successors(selected)
        )
        tests = {child.unique_id: child for child in children if child and can_select_indirectly(child)}
        if indirect_selection == _EAGER:
            return selected.union(tests), set()
        sources = manifest.sources if indirect_selection == _BUILDABLE else ()
        present = within_reach(selected, indirect_selection).union(sources)
        complete = {name for name, test in tests.items() if present.issuperset(test.depends_on_nodes)}
        return selected | complete, tests.keys() - complete

    def incorporate_indirect_nodes(direct: set[str], lacking: set[str], mode: Any = _EAGER) -> set[str]:
        """Once terms are combined, a test may have all its parents."""
        tests = (lacking - direct) & manifest.nodes.keys()
        if not tests or mode not in (_CAUTIOUS, _BUILDABLE):
            return set(direct)
        present = within_reach(direct, mode)
        return direct.union(test for test in tests if present.issuperset(manifest.nodes[test].depends_on_nodes))

    patch(selector, "expand_selection", expand_selection)
    patch(selector, "incorporate_indirect_nodes", incorporate_indirect_nodes)
