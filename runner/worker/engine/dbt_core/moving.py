"""Moves nodes to a pull request's datasets, in a manifest that was parsed with production's settings."""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from dbt.adapters.factory import get_adapter
from dbt.materializations.incremental.microbatch import MicrobatchBuilder
from dbt_common.events.contextvars import get_node_info, log_contextvars

from runner.project.plan import kind_of, reachable
from runner.project.pull_request import PullRequest
from runner.sql import Name
from runner.warehouse.base import Sandbox
from runner.worker.engine.base import Move, Place
from runner.worker.engine.dbt_core.events import as_failure
from runner.worker.engine.dbt_core.patches import require
from runner.worker.engine.dbt_core.project import DbtProject, place_of

# These give access, or put the table's files where production's are.
_GRANTS = ("grants", "grant_access_to")
_CATALOGS = ("catalog_name", "catalog", "table_format", "storage_uri", "base_location_root", "base_location_subpath")


class DbtRelocation:
    """`read_again` links the project anew, with the node behind each of some sources, and where some nodes start."""

    def __init__(
        self,
        task: Any,
        project: DbtProject,
        sandbox: Sandbox,
        read_again: Callable[[Mapping[str, str], Mapping[str, Name | None]], DbtProject],
    ) -> None:
        self._config, self._manifest, self._adapter = task.config, task.manifest, get_adapter(task.config)
        self._project = project
        self._sandbox = sandbox
        self._read_again = read_again
        self._relations: dict[Place, Any] = {}

    @property
    def disabled_tables(self) -> dict[str, Name]:
        nodes = (node for same in self._manifest.disabled.values() for node in same)
        writers = (node for node in nodes if kind_of(node.unique_id) in ("model", "seed", "snapshot"))
        return {node.unique_id: (node.database, node.schema, node.identifier) for node in writers}

    def follow_sources(self) -> None:
        """Not one that is among that model's own ancestors."""
        nodes, found = self._manifest.nodes.items(), dict[str, str]()
        writers = {
            place_of(node): key for key, node in nodes if kind_of(key) in ("model", "snapshot") and node.relation_name
        }
        for key, source in sorted(self._manifest.sources.items()):
            if writer := writers.get(place_of(source)):
                above = reachable([writer], lambda n: [found[n]] if n in found else self._project.nodes[n].parents)
                if key not in above:
                    found[key] = writer
        self._project = self._read_again(found, {})

    def move(
        self, nodes: Collection[str], request: PullRequest, starts_from: Mapping[str, Name | None]
    ) -> dict[str, Move]:
        project, manifest, moves = self._project, self._manifest, {}
        for unique_id in (node for node in nodes if kind_of(node) != "unit_test"):
            moves[unique_id] = self._move(project.resources[unique_id], request)
            _confine(project.resources[unique_id])
        for test in (project.resources[node] for node in nodes if kind_of(node) == "unit_test"):
            test.schema = manifest.nodes[test.depends_on.nodes[0]].schema
        for source in (source for source, writer in project.writer_behind.items() if writer in moves):
            self._move(manifest.sources[source], request)
        for hook in project.hooks:
            del manifest.nodes[hook]
        manifest.build_flat_graph()
        self._project = self._read_again(project.writer_behind, starts_from)
        return moves

    def _move(self, node: Any, request: PullRequest) -> Move:
        home, production = self._config.credentials.database, self._place(node)
        place = [node.schema] if node.database in (None, home) else [node.database, node.schema]
        node.database, node.schema = home, request.dataset_for(*place)
        own = self._place(node)
        node.relation_name = node.relation_name and own.quoted
        has_table = getattr(node, "is_relational", False) or kind_of(node.unique_id) == "function"
        return Move(
            production, own, not any(map(node.config.get, _CATALOGS)), has_table, any(map(node.config.get, _GRANTS))
        )

    def _place(self, node: Any) -> Place:
        relation = self._adapter.Relation.create_from(self._config, node)
        place = Place((relation.database, relation.schema, relation.identifier), str(relation))
        self._relations[place] = relation
        return place

    def current_node(self) -> str:
        return str(get_node_info().get("unique_id", "the project"))

    @contextlib.contextmanager
    def querying_for(self, unique_id: str) -> Iterator[None]:
        with (
            log_contextvars(node_info={"unique_id": unique_id}),
            self._adapter.connection_named(f"compare {unique_id}"),
        ):
            yield

    def columns(self, place: Place) -> dict[str, str]:
        with as_failure():
            columns = self._adapter.get_columns_in_relation(self._relations[place])
        return {each.name: self._sandbox.column_type(each.data_type, each.dtype) for each in columns}

    def row(self, sql: str) -> Sequence[int]:
        with as_failure():
            return [int(value or 0) for value in self._adapter.execute(sql, fetch=True)[1][0]]

    def keys_of(self, unique_id: str) -> list[list[str]]:
        config = self._project.resources[unique_id].config
        key = config.get("unique_key")
        if names := config.get("snapshot_meta_column_names"):
            key = names.dbt_scd_id or "dbt_scd_id"
        return [_columns(each) for each in (key, *self._tested_keys.get(unique_id, ())) if each]

    @functools.cached_property
    def _tested_keys(self) -> Mapping[str, list[Any]]:
        keys: dict[str, list[Any]] = {}
        for _, test in sorted(self._project.resources.items()):
            if (metadata := getattr(test, "test_metadata", None)) and not test.config.get("where"):
                argument = {"unique": "column_name", "unique_combination_of_columns": "combination_of_columns"}
                keys.setdefault(test.attached_node, []).append(metadata.kwargs.get(argument.get(metadata.name)))
        return keys


def _columns(key: Any) -> list[str]:
    """A key that is an expression names no column, and so is passed over."""
    return [re.sub(r"[`\"]", "", name).strip().lower() for name in (key.split(",") if isinstance(key, str) else key)]


def _confine(node: Any) -> None:
    config = node.config
    for name in (*_GRANTS, *_CATALOGS):
        require(config, "_extra").pop(name, None)
    if hasattr(config, "grants"):
        config.grants = {}
    if getattr(config, "target_schema", None):
        config.target_database, config.target_schema = node.database, node.schema
    if config.get("materialized") == "external":
        # On DuckDB it would write production's file.
        config.materialized = "table"
    if config.get("incremental_strategy") == "microbatch" and config.begin:
        # With no table to start from, dbt would go back to the beginning.
        usual = MicrobatchBuilder.offset_timestamp(datetime.now(UTC), config.batch_size, -config.lookback)
        config.begin = max(config.begin.replace(tzinfo=None), usual.replace(tzinfo=None))
