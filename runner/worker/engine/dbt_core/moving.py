"""Moves nodes to a pull request's datasets, in a manifest that was parsed with production's settings."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from dbt.adapters.factory import get_adapter
from dbt.materializations.incremental.microbatch import MicrobatchBuilder

from runner.project.plan import display_name, kind_of
from runner.project.pull_request import PullRequest
from runner.worker.engine.dbt_core.patches import require
from runner.worker.engine.dbt_core.project import DbtProject

# These give access, or put the table's files where production's are.
_GRANTS = ("grants", "grant_access_to")
_CATALOGS = ("catalog_name", "catalog", "table_format", "storage_uri", "base_location_root", "base_location_subpath")


@dataclass(frozen=True)
class Move:
    """The two places of one node, as dbt's relations."""

    production: Any
    own: Any
    # Production's table is of a kind that can be cloned.
    is_native: bool


def move_nodes(
    task: Any, project: DbtProject, nodes: Collection[str], request: PullRequest, skipped: dict[str, list[str]]
) -> dict[str, Move]:
    config, manifest = task.config, task.manifest
    home, create = config.credentials.database, get_adapter(config).Relation.create_from

    def move(node: Any) -> Move:
        production = create(config, node)
        place = [node.schema] if node.database in (None, home) else [node.database, node.schema]
        node.database, node.schema = home, request.dataset_for(*place)
        if node.relation_name:
            node.relation_name = str(create(config, node))
        return Move(production, create(config, node), not any(map(node.config.get, _CATALOGS)))

    moves = {}
    for unique_id in nodes:
        node = project.resources[unique_id]
        if kind_of(unique_id) == "unit_test":
            continue
        moves[unique_id] = move(node)
        if any(map(node.config.get, _GRANTS)):
            skipped.setdefault(display_name(unique_id), []).append("grants")
        _confine(node)
    for test in (project.resources[node] for node in nodes if kind_of(node) == "unit_test"):
        test.schema = manifest.nodes[test.depends_on.nodes[0]].schema
    for source, writer in project.writer_behind.items():
        if writer in moves:
            move(manifest.sources[source])
    for hook in project.hooks:
        skipped[display_name(manifest.nodes.pop(hook).unique_id)] = ["a hook of the project"]
    manifest.build_flat_graph()
    return moves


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
