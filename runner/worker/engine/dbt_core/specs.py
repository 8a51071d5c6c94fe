"""Reads each node's spec off dbt's manifest, without compiling it."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
from dbt.adapters.factory import get_adapter_package_names
from msgspec.structs import replace

from runner.migrate.recipes import WordRecipes
from runner.outcome import Refused
from runner.project.mentions import STRING, Macro, Mentions, may_read_triggers
from runner.project.names import PER_RUN_VARIABLES, TRIGGERS_VARIABLE
from runner.project.node import NodeSpec, Shape
from runner.project.plan import is_test, kind_of, reachable
from runner.project.reasons import Why
from runner.project.trace import OF_THE_PROJECT, Definitions, Use
from runner.records import Recipe, Trace, digest
from runner.sql import Name
from runner.sql.templates import may_rewrite
from runner.warehouse.base import Warehouse
from runner.worker.engine.dbt_core.patches import require
from runner.worker.engine.dbt_core.project import DbtProject
from runner.worker.engine.dbt_core.rehearsal import templates_in, templates_of

_WRITERS = ("model", "seed", "snapshot", "function")
_KNOWN_MATERIALIZATIONS = ("table", "view", "incremental", "seed", "snapshot", "test", "unit")
_KNOWN_STRATEGIES = (None, "default", "append", "merge", "delete+insert", "insert_overwrite", "microbatch")
# These say how a node is selected, shown or scheduled, and change nothing that executes.
_NO_EFFECT = ("tags", "docs", "group", "access", "enabled", "freshness")
_ABOUT_A_NODE = ("columns", "tests", "data_tests", "description", "tables", "freshness")
_IMPORT = re.compile(r"(?m)^\s*(?:from|import)\s.*")
_TEMPORARY = ("DBT_TARGET_PATH", "DBT_LOG_PATH")
_NAMING = "generate_database_name generate_schema_name generate_alias_name ref source"
_LEXER = jinja2.Environment()
_PERIODS = {"minute": 60, "hour": 3600, "day": 86400}


@dataclass(frozen=True)
class _Code:
    # Digests of a node's body and of its config, and the text of the two.
    body: str
    config: str
    text: str


class DbtSpecs:
    """One for each node that writes a table or is a test. Each is made when it is first asked for."""

    def __init__(
        self, project: DbtProject, task: Any, warehouse: Warehouse, starts_from: Mapping[str, Name | None] | None = None
    ) -> None:
        """`starts_from` has the nodes whose every build begins with a copy of another table, or with none."""
        self._starts_from = starts_from or {}
        self._project = project
        self._manifest, self._config, self._args = task.manifest, task.config, task.args
        self._deferred_manifest = require(task, "_get_deferred_manifest")
        self.project_name: str = task.config.project_name
        self._warehouse = warehouse
        self._made: dict[str, NodeSpec] = {}
        self._recipes: dict[str, Recipe] = {}
        self._code = functools.cache(self._code_of)
        self._words = functools.cache(self._words_for_rows)
        # Compiling adds to these.
        self._parsed = {
            key: list(getattr(getattr(node, "depends_on", None), "macros", ()))
            for key, node in project.resources.items()
        }
        self._called_by = functools.cache(self._macros_behind)
        self._is_custom = functools.cache(self._is_custom_materialization)
        self.tables = {node: self._name(node) for node in project.nodes if self._writes(node)}
        self.sources = {node: self._name(node) for node in project.nodes if kind_of(node) == "source"}
        self.tests = list(filter(is_test, project.nodes))

    def values(self) -> list[NodeSpec]:
        return [self[unique_id] for unique_id in (*self.tables, *self.tests)]

    def __contains__(self, unique_id: object) -> bool:
        return unique_id in self.tables or is_test(str(unique_id))

    def __getitem__(self, unique_id: str) -> NodeSpec:
        if unique_id not in self._made:
            self._made[unique_id] = self._make(unique_id)
        return self._made[unique_id]

    def may_read_triggers(self, unique_id: str) -> bool:
        code = self.mentions.code_reached_by(self._code(unique_id).text)
        return may_read_triggers(code) or bool(self._first_trigger and self._first_trigger in code)

    def recipe(self, unique_id: str, trace: Trace | None) -> Recipe:
        own, inlined = self._recipes[self[unique_id].unique_id], self._inlined_in(unique_id)
        if trace is None:
            return self._by_words.complete(own, [self._code(each).text for each in inlined])
        # The parse may have taken another branch than the build.
        parsed = (self._called_by(macro) for each in inlined for macro in self._parsed[each])
        keys = trace.keys.union(self.untraced_variables(unique_id), *parsed)
        return replace(
            own,
            macros=digest([self._defined.of(Use.MACRO.among(keys)), self._config.dispatch]),
            values=digest([self._sample, self._defined.of(Use.VAR.among(keys)), self._contexts(unique_id, keys)]),
            given=digest(self._given.of(keys)),
        )

    def given(self, keys: Collection[str]) -> dict[str, str]:
        return self._given.of(keys)

    def definitions_of(self, unique_id: str, keys: Collection[str]) -> dict[str, str]:
        return self._defined.of(keys) | self._given.of(keys) | self._contexts(unique_id, keys)

    def _contexts(self, unique_id: str, keys: Collection[str]) -> dict[str, str]:
        used = {key: name for name in OF_THE_PROJECT if (key := Use.CONTEXT.key(name)) in keys}
        node = self._project.resources[unique_id]
        return {
            key: digest(_documented(node) if name == "model" else self._context(name)) for key, name in used.items()
        }

    def untraced_variables(self, unique_id: str) -> list[str]:
        is_python = self._project.nodes[unique_id].is_python
        own = STRING.findall(self._code(unique_id).text) if is_python else []
        sources = self._sources_of(unique_id)
        read = (
            self._manifest.files[each.file_id].env_vars.get("sources", {}).get(each.source_name, ()) for each in sources
        )
        return [Use.VARIABLE.key(name) for names in (own, *read) for name in names]

    def _macros_behind(self, macro: str) -> list[str]:
        macros = self._manifest.macros
        called = reachable([macro], lambda each: macros[each].depends_on.macros if each in macros else ())
        return [Use.MACRO.key(each.rpartition(".")[2]) for each in called]

    def _inlined_in(self, unique_id: str) -> list[str]:
        """A unit test runs its model's code on fixtures, and reads only the columns of that model's inputs."""
        nodes = self._project.nodes
        return sorted(reachable(self._holders(unique_id), lambda node: filter(self._is_ephemeral, nodes[node].parents)))

    def _holders(self, unique_id: str) -> list[str]:
        is_unit_test = kind_of(unique_id) == "unit_test"
        return [unique_id, *(self._project.resources[unique_id].depends_on.nodes[:1] if is_unit_test else ())]

    def code_behind(self, unique_id: str) -> str:
        resources, sources = self._project.resources, self._sources_of(unique_id)
        nodes = [*(resources[node] for node in self._inlined_in(unique_id)), *sources]
        configs = self._configs_as_written(nodes)
        config, read = resources[unique_id].config, [each.relation_name for each in sources]
        written = [
            *(_jinja_of(node, self.mentions.macros) for node in nodes),
            *templates_in([configs, config.to_dict()]),
        ]
        text = f"{written} {read} {self.implied_by(config)}"
        # An escaped tab or line break would run into the word after it.
        return self.mentions.code_reached_by(re.sub(r"\\+[nrt]", " ", text))

    def may_read(self, unique_id: str, tables: Collection[Name]) -> bool:
        return any(name in self[unique_id].declared or name[-1].lower() in self._words(unique_id) for name in tables)

    def naming(self, table: Name) -> Collection[str]:
        return self._by_word.get(table[-1].lower(), ())

    @functools.cached_property
    def _by_word(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {name[-1].lower(): [] for name in self.tables.values()}
        for unique_id in self.tables:
            for word in self._words(unique_id) & found.keys():
                found[word].append(unique_id)
        return found

    def may_clear_first(self, unique_id: str) -> bool:
        templates = templates_of(self._project.resources[unique_id])
        first = self.mentions.code_reached_by(" ".join([*templates.pre_hooks, templates.for_rows]))
        return may_rewrite(first, self.tables[unique_id][-1])

    def _words_for_rows(self, unique_id: str) -> set[str]:
        templates = [templates_of(self._project.resources[each]) for each in self._inlined_in(unique_id)]
        rows = " ".join(text for each in templates for text in (each.for_rows, each.header))
        hooks = " ".join(hook for each in templates for hook in each.pre_hooks)
        # Many write a log in every pre-hook, and `config()` may hold the hook too.
        logs = self.mentions.table_words(hooks).inserted - self.mentions.table_words(rows).named
        return set(re.findall(r"[\w-]+", self.mentions.code_reached_by(f"{rows} {hooks}").lower())) - logs

    @functools.cached_property
    def project_settings(self) -> str:
        projects = [each.unrendered.project_dict for each in self._config.load_dependencies().values()]
        configs = templates_in([each.get(kind) for each in projects for kind in ("models", "seeds", "snapshots")])
        return self.mentions.code_reached_by(" ".join([*configs, _NAMING]))

    @functools.cached_property
    def overriding_code(self) -> str:
        own = {each.unique_id for each in self._own_macros}
        dbts = {Use.MACRO.key(each.name) for key, each in self._manifest.macros.items() if key not in own}
        running = dbts - set(map(Use.MACRO.key, _NAMING.split()))
        macros = (each for each in self._own_macros if each.package_name == self.project_name)
        code = " ".join(each.macro_sql for each in macros if Use.MACRO.key(each.name) in running)
        return self.own_mentions.code_reached_by(code)

    @functools.cached_property
    def target(self) -> str:
        return digest(self._context("target"))[:8]

    def _yaml_of(self, node: Any) -> list[object]:
        """Its entries, less what describes or tests it."""
        file = self._manifest.files.get(getattr(node, "patch_path", None) or node.file_id)
        kind, name = str(node.resource_type), getattr(node, "source_name", node.name)
        if tested := getattr(node, "file_key_name", None):
            # dbt keeps a generic test's config only as rendered.
            section, _, name = tested.partition(".")
            entries = [each for each in getattr(file, "dfy", {}).get(section) or () if each.get("name") == name]
            return [each for each in _tests_in(entries) if node.test_metadata.name in repr(each)]
        entries = [each for each in getattr(file, "dfy", {}).get(f"{kind}s") or () if each.get("name") == name]
        entries += [table for each in entries for table in each.get("tables") or () if table.get("name") == node.name]
        entries += [column for each in entries for column in each.get("columns") or ()]
        return [value for each in entries for key, value in each.items() if key not in _ABOUT_A_NODE]

    def holds_triggers(self, unique_id: str) -> bool:
        project, first = self._project, self._first_trigger
        sources = [project.resources[each] for each in project.nodes[unique_id].parents if kind_of(each) == "source"]
        written = repr([self._yaml_of(node) for node in (project.resources[unique_id], *sources)])
        rendered = self.mentions.code_reached_by(self._code(unique_id).text) + repr(sources)
        return TRIGGERS_VARIABLE in written or bool(first and first in rendered)

    def jinja_in_yaml(self, unique_id: str) -> str:
        written = self._configs_as_written([self._project.resources[unique_id], *self._sources_of(unique_id)])
        return " ".join(templates_in(written, but=("hook",)))

    def _sources_of(self, unique_id: str) -> list[Any]:
        """Its own, and those of the ephemeral models that become part of it."""
        parents = {parent for node in self._inlined_in(unique_id) for parent in self._project.nodes[node].parents}
        return [self._project.resources[each] for each in sorted(parents) if kind_of(each) == "source"]

    def _configs_as_written(self, nodes: Collection[Any]) -> list[object]:
        return [*(getattr(node, "unrendered_config", {}) for node in nodes), *map(self._yaml_of, nodes)]

    def spelled_table(self, unique_id: str) -> str:
        return str(self._project.resources[unique_id].relation_name)

    def _writes(self, unique_id: str) -> bool:
        return kind_of(unique_id) in _WRITERS and not (
            self._is_ephemeral(unique_id) or self._project.nodes[unique_id].is_empty
        )

    def _is_ephemeral(self, unique_id: str) -> bool:
        return self._project.nodes[unique_id].is_ephemeral

    def deferred_table(self, unique_id: str) -> Name | None:
        state = self._deferred_manifest()
        node = state.nodes.get(unique_id) if state else None
        return self._name_of(node) if node and node.is_relational else None

    def _name(self, unique_id: str) -> Name:
        return self._name_of(self._project.resources[unique_id])

    def _name_of(self, node: Any) -> Name:
        return self._warehouse.resolve(tuple(filter(None, (node.database, node.schema, node.identifier))))

    def _make(self, unique_id: str) -> NodeSpec:
        project, node, kind = self._project, self._project.resources[unique_id], kind_of(unique_id)
        holders, inlined = self._holders(unique_id), self._inlined_in(unique_id)
        read = sorted({parent for holder in inlined for parent in project.nodes[holder].parents} - set(inlined))
        declared = [self._name(parent) for parent in read if kind_of(parent) in ("source", "model", "seed", "snapshot")]
        hosts = [self.tables[each] for each in (*holders, *read) if each in self.tables] or declared or [(unique_id,)]
        columns = getattr(node, "columns", {}).values()
        persisted = node.config.get("persist_docs")
        is_enforced = getattr(getattr(node, "contract", None), "enforced", False)
        recipe = self._recipes[unique_id] = Recipe(
            body=digest([self._code(each).body for each in inlined]),
            configs=digest([self._code(each).config for each in holders]),
            relation=digest([self.tables.get(unique_id), declared]),
            macros="",
            persisted_descriptions=digest(persisted and _documented(node)),
            contract=digest(is_enforced and [node.all_constraints, [(c.name, c.data_type, c.quote) for c in columns]]),
            values="",
        )
        # These are not compiled before the decision, so their code must stand for their SQL.
        code = [recipe.body, recipe.relation] if kind in ("seed", "unit_test") else None
        fixed = [recipe.configs, recipe.persisted_descriptions, recipe.contract, self._sample, self._config.dispatch]
        is_python = getattr(node, "language", None) == "python"
        return NodeSpec(
            unique_id=unique_id,
            shape=_shape(kind, node),
            table=self.tables.get(unique_id) or hosts[0],
            declared=[*declared, *filter(None, [self._starts_from.get(unique_id)])],
            failures_table=self._name(unique_id)
            if is_test(unique_id) and getattr(node, "is_relational", False)
            else None,
            starts_afresh=unique_id in self._starts_from,
            parents=[parent for parent in read if parent in self.tables],
            setting=digest([self._engine, code, *fixed]),
            never=Why.PYTHON if is_python else self._never(kind, node),
            is_opaque=is_python or (kind == "model" and self._is_custom(node.config.materialized)),
            has_fittings=any(map(node.config.get, ("persist_docs", "labels", "indexes", "pre_hook", "post_hook"))),
            has_fixed_dataset=bool(node.config.get("target_schema")),
            forbids_refresh=node.config.get("full_refresh") is False,
            stands_for=_may_lag_for(node),
        )

    def _code_of(self, unique_id: str) -> _Code:
        node = self._project.resources[unique_id]
        config = {name: value for name, value in node.config.to_dict().items() if name not in _NO_EFFECT}
        body = _own_code(node)
        if kind_of(unique_id) == "unit_test":
            body = repr([node.given, node.expect, node.overrides])
        elif kind_of(unique_id) == "seed":
            # dbt's own checksum of a large seed is only its path.
            with Path(node.root_path, node.original_file_path).open("rb") as file:
                body = hashlib.file_digest(file, "sha256").hexdigest()
        elif kind_of(unique_id) == "function":
            body += repr([node.arguments, node.returns])
        helpers = self._helpers_of(body) if self._project.nodes[unique_id].is_python else ""
        return _Code(digest(body), digest(config), f"{body}{helpers} {config} {self.implied_by(node.config)}")

    def _helpers_of(self, python: str) -> str:
        """The modules that it imports from DuckDB's `module_paths`. They may read the run's variables too."""
        folders = list(map(Path, getattr(self._config.credentials, "module_paths", None) or ()))

        def imported_by(code: str) -> Iterator[str]:
            places = (
                folder / name for name in re.findall(r"\w+", " ".join(_IMPORT.findall(code))) for folder in folders
            )
            files = (file for place in places for file in (place.with_suffix(".py"), *place.rglob("*.py")))
            return (file.read_text(errors="replace") for file in files if file.is_file())

        return "".join(sorted(reachable(list(imported_by(python)), imported_by)))

    def implied_by(self, config: Any) -> str:
        """The macros that dbt calls for a node's config."""
        adapters = "default", self._config.credentials.type
        implied = [f"materialization_{config.get('materialized')}_{adapter}" for adapter in adapters]
        implied.append(f"get_incremental_{config.get('incremental_strategy')}_sql")
        return " ".join(implied)

    def _context(self, name: str) -> object:
        config = self._config
        return (
            self._whole_project
            if name == "graph"
            else (config.target_name, config.credentials.database, config.credentials.schema)
        )

    @functools.cached_property
    def _defined(self) -> Definitions:
        """By the project's files."""
        macros = ((Use.MACRO.key(each.name), [each.unique_id, each.macro_sql]) for each in self._own_macros)
        return Definitions([*macros, *((Use.VAR.key(name), [scope, value]) for scope, name, value in self._own_vars)])

    @functools.cached_property
    def _given(self) -> Definitions:
        variables = ((Use.VARIABLE.key(name), value) for name, value in self._env.items())
        return Definitions([*variables, *((Use.VAR.key(name), value) for name, value in self._given_vars)])

    @functools.cached_property
    def _by_words(self) -> WordRecipes:
        own = {macro.unique_id for macro in self._own_macros}
        internal = [macro.name for key, macro in self._manifest.macros.items() if key not in own]
        mentions = self._mentions_among(Macro(each.name, each.macro_sql) for each in self._own_macros)
        return WordRecipes(mentions, internal, self._config.dispatch, self._sample, self._context, self._env)

    @functools.cached_property
    def _env(self) -> dict[str, str]:
        return {
            name: value
            for name, value in os.environ.items()
            if name not in PER_RUN_VARIABLES - {TRIGGERS_VARIABLE} and name not in _TEMPORARY
        }

    @functools.cached_property
    def _whole_project(self) -> str:
        """For code that reads `graph`. It can see any node, but mostly asks which there are and how they are tagged."""
        return digest(
            {key: [getattr(node, "tags", ()), node.config.get("meta")] for key, node in self._project.resources.items()}
        )

    @functools.cached_property
    def _sample(self) -> str:
        return repr([getattr(self._args, "EMPTY", False), getattr(self._args, "SAMPLE", None)])

    @functools.cached_property
    def _engine(self) -> list[object]:
        warehouse = self._warehouse
        return [version("dbt-core"), version("dbt-adapters"), warehouse.adapter_version, warehouse.local_settings]

    @functools.cached_property
    def _first_trigger(self) -> str | None:
        return next(iter(json.loads(os.environ.get(TRIGGERS_VARIABLE, "[]"))), None)

    @functools.cached_property
    def _own_macros(self) -> list[Any]:
        """The project's and its packages'. dbt's own change only with its version."""
        internal = get_adapter_package_names(self._config.credentials.type)
        macros = self._manifest.macros
        return [macros[key] for key in sorted(macros) if macros[key].package_name not in internal]

    @functools.cached_property
    def _own_vars(self) -> list[tuple[str, str, str]]:
        """The project or package that each is set for, its name and its value."""
        projects = self._config.load_dependencies()
        blocks = [
            (name, projects[name].vars.to_dict())
            for name in sorted(projects)
            if hasattr(projects[name].vars, "to_dict")
        ]
        blocks += [
            (name, inner)
            for _, block in blocks
            for name, inner in block.items()
            if name in projects and isinstance(inner, dict)
        ]
        return [
            (scope, str(name), repr(value))
            for scope, block in blocks
            for name, value in block.items()
            if name not in projects
        ]

    @property
    def _given_vars(self) -> list[tuple[str, str]]:
        return [(str(name), repr(value)) for name, value in self._config.cli_vars.items()]

    def _mentions_among(self, macros: Iterable[Macro]) -> Mentions:
        return Mentions(macros, ((name, value) for _, name, value in self._own_vars), self._given_vars)

    @functools.cached_property
    def mentions(self) -> Mentions:
        # `dispatch` can send any call to these.
        anyones = {self.project_name, *(name for each in self._config.dispatch for name in each["search_order"])}
        return self._mentions_among(
            Macro(each.name, each.macro_sql, "" if each.package_name in anyones else each.package_name)
            for each in self._own_macros
        )

    @functools.cached_property
    def own_mentions(self) -> Mentions:
        macros = (each for each in self._own_macros if each.package_name == self.project_name)
        return self._mentions_among(Macro(each.name, each.macro_sql) for each in macros)

    @functools.cached_property
    def own_tables(self) -> set[Name]:
        names, resources = self.tables | self.sources, self._project.resources
        return {name for node, name in names.items() if resources[node].package_name == self.project_name}

    def _never(self, kind: str, node: Any) -> Why | None:
        config = node.config
        if kind == "function":
            return Why.FUNCTION
        if self._is_custom(config.get("materialized") or "unit"):
            return Why.UNKNOWN_MATERIALIZATION
        if config.get("incremental_strategy") not in _KNOWN_STRATEGIES:
            return Why.UNKNOWN_STRATEGY
        if config.get("hours_to_expiration") or config.get("partition_expiration_days"):
            return Why.EXPIRES
        stores = config.get("store_failures")
        if kind == "test" and (getattr(self._args, "STORE_FAILURES", False) if stores is None else stores):
            return Why.STORES_FAILURES
        return None

    def _is_custom_materialization(self, name: str) -> bool:
        config = self._config
        macro = self._manifest.find_materialization_macro_by_name(config.project_name, name, config.credentials.type)
        internal = get_adapter_package_names(config.credentials.type)
        return name not in _KNOWN_MATERIALIZATIONS or macro is None or macro.package_name not in internal


def _documented(node: Any) -> object:
    return [getattr(node, "description", ""), [column.to_dict() for column in getattr(node, "columns", {}).values()]]


def _own_code(node: Any) -> str:
    metadata = getattr(node, "test_metadata", None)
    return getattr(node, "raw_code", "") + (f" test_{metadata.name} {metadata.kwargs}" if metadata else "")


def _jinja_of(node: Any, macros: Container[str]) -> str:
    """Its code without the plain SQL and the lists of columns, in which a column may have the name of a macro."""
    if getattr(node, "language", None) != "sql" or getattr(node, "test_metadata", None):
        return _own_code(node)
    parts = [""]
    for _, kind, text in _LEXER.lex(node.raw_code):
        is_column = kind == "string" and text[1:-1] in macros and not "".join(parts[-2:]).rstrip().endswith("(")
        parts.append("''" if is_column else text if kind != "data" or "{" in text else " ")
    return "".join(parts)


def _may_lag_for(node: Any) -> float:
    """A snapshot's `build_after` is plain YAML, since dbt knows only a model's."""
    freshness = node.config.get("freshness") if str(node.resource_type) in ("model", "snapshot") else None
    after = (freshness if isinstance(freshness, dict) else freshness.to_dict() if freshness else {}).get("build_after")
    if not after or (isinstance(after, dict) and not (after.get("count") and after.get("period"))):
        return 0
    try:
        return float(after["count"]) * _PERIODS[str(after["period"]).lower().removesuffix("s")]
    except (KeyError, TypeError, ValueError):
        raise Refused(
            f"The build_after of {node.name} cannot be read. Write it like {{count: 24, period: hour}}, with minute, "
            "hour or day as the period."
        ) from None


def _tests_in(entries: Iterable[Mapping[str, Any]]) -> Iterator[object]:
    for entry in entries:
        yield from (test for key in ("tests", "data_tests") for test in entry.get(key) or ())
        yield from _tests_in(part for key in ("tables", "versions", "columns") for part in entry.get(key) or ())


def _shape(kind: str, node: Any) -> Shape:
    shapes: dict[str, Shape] = {
        "test": "test",
        "unit_test": "unit_test",
        "function": "routine",
        "snapshot": "incremental",
    }
    by_materialization: dict[str, Shape] = {"view": "view", "incremental": "incremental"}
    return shapes.get(kind) or by_materialization.get(node.config.get("materialized"), "table")
