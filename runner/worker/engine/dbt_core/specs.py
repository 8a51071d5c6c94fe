"""Reads each node's spec off dbt's manifest, without compiling it."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dbt.adapters.factory import get_adapter_package_names

from runner.outcome import Refused
from runner.project.mentions import MARKED, Mentioned, Mentions, may_read_triggers
from runner.project.names import PER_RUN_VARIABLES, TRIGGERS_VARIABLE
from runner.project.node import NodeSpec, Shape
from runner.project.plan import is_test, kind_of, reachable
from runner.project.reasons import Why
from runner.records import Recipe, digest
from runner.sql import Name
from runner.warehouse.base import Warehouse
from runner.worker.engine.dbt_core.project import DbtProject

_WRITERS = ("model", "seed", "snapshot", "function")
_KNOWN_MATERIALIZATIONS = ("table", "view", "incremental", "seed", "snapshot", "test", "unit")
_KNOWN_STRATEGIES = (None, "default", "append", "merge", "delete+insert", "insert_overwrite", "microbatch")
# These say how a node is selected, shown or scheduled, and change nothing that executes.
_NO_EFFECT = ("tags", "docs", "group", "access", "enabled", "freshness")
_NAMING_MACROS = ("generate_schema_name", "generate_alias_name", "generate_database_name")
_CLOCKS = frozenset({"run_started_at", "now", "utcnow", "today"})
_ABOUT_A_NODE = ("columns", "tests", "data_tests", "description", "tables", "freshness")
_TEMPORARY = ("DBT_TARGET_PATH", "DBT_LOG_PATH")
_PERIODS = {"minute": 60, "hour": 3600, "day": 86400}


@dataclass(frozen=True)
class _Code:
    # Digests of a node's body and of its config, and what the two reach.
    body: str
    config: str
    mentioned: Mentioned


class DbtSpecs:
    """One for each node that writes a table or is a test. Each is made when it is first asked for."""

    def __init__(
        self, project: DbtProject, task: Any, warehouse: Warehouse, starts_from: Mapping[str, Name | None] | None = None
    ) -> None:
        """`starts_from` has the nodes whose every build begins with a copy of another table, or with none."""
        self._starts_from = starts_from or {}
        self._project = project
        self._manifest, self._config, self._args = task.manifest, task.config, task.args
        self._warehouse = warehouse
        self._made: dict[str, NodeSpec] = {}
        self._code = functools.cache(self._code_of)
        self._is_custom = functools.cache(self._is_custom_materialization)
        self.tables = {node: self._name(node) for node in project.nodes if self._writes(node)}
        self.sources = {node: self._name(node) for node in project.nodes if kind_of(node) == "source"}
        self._ids = [*self.tables, *filter(is_test, project.nodes)]

    def values(self) -> list[NodeSpec]:
        return [self[unique_id] for unique_id in self._ids]

    def __contains__(self, unique_id: object) -> bool:
        return unique_id in self.tables or is_test(str(unique_id))

    def __getitem__(self, unique_id: str) -> NodeSpec:
        if unique_id not in self._made:
            self._made[unique_id] = self._make(unique_id)
        return self._made[unique_id]

    def may_read_triggers(self, unique_id: str) -> bool:
        return may_read_triggers(self._code(unique_id).mentioned)

    def code_behind(self, unique_id: str) -> str:
        project = self._project
        inlined = reachable([unique_id], lambda node: filter(self._is_ephemeral, project.nodes[node].parents))
        sources = {parent for node in inlined for parent in project.nodes[node].parents if kind_of(parent) == "source"}
        nodes = [project.resources[node] for node in (*inlined, *sources)]
        written = [(_own_code(node), getattr(node, "unrendered_config", ""), self._yaml_of(node)) for node in nodes]
        config, read = project.resources[unique_id].config, [project.resources[each].relation_name for each in sources]
        text = f"{written} {config.to_dict()} {read} {self.implied_by(config)} {self._replacing}"
        # An escaped tab or line break would run into the word after it.
        return self.mentions.code_reached_by(re.sub(r"\\+[nrt]", " ", text))

    def _yaml_of(self, node: Any) -> list[object]:
        """Its entries, less what describes or tests it."""
        file = self._manifest.files.get(getattr(node, "patch_path", None) or node.file_id)
        kind, name = str(node.resource_type), getattr(node, "source_name", node.name)
        entries = [each for each in getattr(file, "dfy", {}).get(f"{kind}s") or () if each.get("name") == name]
        entries += [table for each in entries for table in each.get("tables") or () if table.get("name") == node.name]
        return [value for each in entries for key, value in each.items() if key not in _ABOUT_A_NODE]

    def holds_triggers(self, unique_id: str) -> bool:
        project, first = self._project, self._first_trigger
        sources = [project.resources[each] for each in project.nodes[unique_id].parents if kind_of(each) == "source"]
        written = repr([self._yaml_of(node) for node in (project.resources[unique_id], *sources)])
        is_marked = MARKED in self._code(unique_id).mentioned.signals
        return is_marked or TRIGGERS_VARIABLE in written or bool(first and first in repr(sources))

    def spelled_table(self, unique_id: str) -> str:
        return str(self._project.resources[unique_id].relation_name)

    def _writes(self, unique_id: str) -> bool:
        return kind_of(unique_id) in _WRITERS and not (
            self._is_ephemeral(unique_id) or self._project.nodes[unique_id].is_empty
        )

    def _is_ephemeral(self, unique_id: str) -> bool:
        return self._project.nodes[unique_id].is_ephemeral

    def _name(self, unique_id: str) -> Name:
        node = self._project.resources[unique_id]
        return self._warehouse.resolve(tuple(filter(None, (node.database, node.schema, node.identifier))))

    def _make(self, unique_id: str) -> NodeSpec:
        project, node, kind = self._project, self._project.resources[unique_id], kind_of(unique_id)
        # A unit test runs its model's code on fixtures, and reads only the columns of that model's inputs.
        holders = [unique_id, *node.depends_on.nodes[:1]] if kind == "unit_test" else [unique_id]
        inlined = sorted(reachable(holders, lambda n: filter(self._is_ephemeral, project.nodes[n].parents)))
        read = sorted({parent for holder in inlined for parent in project.nodes[holder].parents} - set(inlined))
        declared = [self._name(parent) for parent in read if kind_of(parent) in ("source", "model", "seed", "snapshot")]
        hosts = [self.tables[each] for each in (*holders, *read) if each in self.tables] or declared or [(unique_id,)]
        codes = [self._code(each) for each in inlined]
        mentioned = [code.mentioned for code in codes]
        signals = frozenset().union(*(each.signals for each in mentioned))
        columns = getattr(node, "columns", {}).values()
        persisted = node.config.get("persist_docs")
        is_enforced = getattr(getattr(node, "contract", None), "enforced", False)
        recipe = Recipe(
            body=digest([code.body for code in codes]),
            configs=digest([self._code(each).config for each in holders]),
            relation=digest([self.tables.get(unique_id), declared]),
            macros=digest([self._overrides, [each.macros for each in mentioned]]),
            persisted_descriptions=digest(persisted and [node.description, [column.to_dict() for column in columns]]),
            contract=digest(is_enforced and [node.all_constraints, [(c.name, c.data_type, c.quote) for c in columns]]),
            values=digest([self._sample, [each.own_vars for each in mentioned], self._seen_of_project(signals)]),
            given=digest([[each.vars for each in (*mentioned, self._overriding)], self._variables(mentioned, signals)]),
        )
        # These are not compiled before the decision, so their recipes must stand for their SQL.
        whole = recipe.spelled if kind in ("seed", "unit_test") else None
        fixed = [
            recipe.configs,
            recipe.persisted_descriptions,
            recipe.contract,
            self._overrides,
            self._overriding.vars,
            self._sample,
        ]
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
            recipe=recipe,
            setting=digest([self._engine, whole, *fixed]),
            never=Why.PYTHON if is_python else self._never(kind, node),
            is_opaque=is_python or (kind == "model" and self._is_custom(node.config.materialized)),
            reads_clock=is_python or bool(signals & _CLOCKS),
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
        return _Code(digest(body), digest(config), self.mentions.of(f"{body} {config} {self.implied_by(node.config)}"))

    def implied_by(self, config: Any) -> str:
        """The macros that dbt calls for a node's config."""
        adapters = "default", self._config.credentials.type
        implied = [f"materialization_{config.get('materialized')}_{adapter}" for adapter in adapters]
        implied.append(f"get_incremental_{config.get('incremental_strategy')}_sql")
        return " ".join(implied)

    def _variables(self, mentioned: list[Mentioned], signals: frozenset[str]) -> object:
        strings = frozenset().union(*(each.strings for each in mentioned))
        names = set(strings)
        if "env_var" in signals:
            # A computed name is most likely made of a string that the code has.
            pieces = tuple(piece.upper() for piece in strings)
            names.update(name for name in self._env if name.upper().startswith(pieces) or name.upper().endswith(pieces))
        return {name: self._env[name] for name in names if name in self._env}

    def _seen_of_project(self, signals: frozenset[str]) -> object:
        target = self._config.target_name, self._config.credentials.database, self._config.credentials.schema
        return [
            target if "target" in signals else None,
            self._whole_project if "graph" in signals else None,
        ]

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
    def mentions(self) -> Mentions:
        config = self._config
        projects = config.load_dependencies()
        blocks = [projects[name].vars.to_dict() for name in sorted(projects) if hasattr(projects[name].vars, "to_dict")]
        blocks += [
            inner for block in blocks for name, inner in block.items() if name in projects and isinstance(inner, dict)
        ]
        variables = (
            (str(name), repr(value)) for block in blocks for name, value in block.items() if name not in projects
        )
        given = ((str(name), repr(value)) for name, value in config.cli_vars.items())
        return Mentions(
            ((macro.name, macro.macro_sql) for macro in self._own_macros), variables, self._first_trigger, given
        )

    @functools.cached_property
    def _overrides(self) -> list[str]:
        return [self._overriding.macros, self._overriding.own_vars, digest(self._config.dispatch)]

    @functools.cached_property
    def _overriding(self) -> Mentioned:
        return self.mentions.of(self._replacing)

    @functools.cached_property
    def _replacing(self) -> str:
        """The names of the macros that replace one of dbt's own, which any materialization may call."""
        own = {macro.unique_id for macro in self._own_macros}
        dbts = {_undispatched(macro.name) for key, macro in self._manifest.macros.items() if key not in own}
        names = sorted({_undispatched(macro.name) for macro in self._own_macros} & dbts - set(_NAMING_MACROS))
        return " ".join(name for name in names if not name.startswith(("materialization_", "test_")))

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


def _own_code(node: Any) -> str:
    metadata = getattr(node, "test_metadata", None)
    return getattr(node, "raw_code", "") + (f" test_{metadata.name} {metadata.kwargs}" if metadata else "")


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


def _undispatched(name: str) -> str:
    return name.partition("__")[2] or name


def _shape(kind: str, node: Any) -> Shape:
    shapes: dict[str, Shape] = {
        "test": "test",
        "unit_test": "unit_test",
        "function": "routine",
        "snapshot": "incremental",
    }
    by_materialization: dict[str, Shape] = {"view": "view", "incremental": "incremental"}
    return shapes.get(kind) or by_materialization.get(node.config.get("materialized"), "table")
