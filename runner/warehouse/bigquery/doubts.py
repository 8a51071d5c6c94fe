"""The ways in which a BigQuery object can give other rows while its metadata stands still."""

import re
from typing import Any

from runner.sql import Name

_KNOWN_TYPES = ("TABLE", "SNAPSHOT", "VIEW", "MATERIALIZED_VIEW", "EXTERNAL")
_MASKS = ("dataPolicies", "dataPolicyList", "dataGovernanceTagsInfo")
_FUNCTIONS = ("SCALAR_FUNCTION", "AGGREGATE_FUNCTION", "TABLE_VALUED_FUNCTION")


def doubt_of_name(name: Name) -> str | None:
    if any(part.upper() == "INFORMATION_SCHEMA" for part in name) or re.fullmatch(r"__[A-Z_]+__", name[-1]):
        return "is BigQuery's own metadata"
    if len(name) != 3 or not all(name) or name[1].upper() == "_SESSION":
        return "is not in a dataset"
    if "*" in name[2].removesuffix("*"):
        return "has a wildcard before the end of its name"
    if "$" in name[2] or "@" in name[2]:
        return "is named with a decorator"
    return None


def doubt_of_table(table: dict[str, Any]) -> str | None:
    if table.get("type") not in _KNOWN_TYPES:
        return "is a kind of table that cannot be checked"
    if "streamingBuffer" in table:
        return "has a streaming buffer"
    if may_be_stale(table):
        return "has max_staleness"
    if "biglakeConfiguration" in table:
        return "is an Iceberg table"
    if table.get("timePartitioning", {}).get("expirationMs"):
        return "has partitions that expire"
    if table.get("expirationTime"):
        return "is set to expire"
    # Legacy SQL is the API's default.
    if table["type"] == "VIEW" and table.get("view", {}).get("useLegacySql", True):
        return "is a view in legacy SQL"
    if table["type"] in ("TABLE", "SNAPSHOT") and not (table.get("creationTime") and table.get("lastModifiedTime")):
        return "has no modification time"
    return None


def doubt_of_source(table: dict[str, Any]) -> str | None:
    """What matters only in a table that others write."""
    if may_take_cdc(table):
        return "has a primary key, so change data capture may write it"
    if _may_be_masked(table.get("schema", {}).get("fields", [])):
        return "has columns that a policy may mask"
    return None


def doubt_of_dataset(dataset: dict[str, Any]) -> str | None:
    if dataset.get("type") == "LINKED" or "linkedDatasetSource" in dataset:
        return "is in a linked dataset"
    if dataset.get("type", "DEFAULT") not in ("DEFAULT", "PUBLIC") or "externalDatasetReference" in dataset:
        return "is in an external dataset"
    return None


def doubt_of_routine(routine: dict[str, Any]) -> str | None:
    if "remoteFunctionOptions" in routine:
        return "is a remote function"
    if routine.get("routineType") not in _FUNCTIONS:
        return "is a procedure"
    if (language := routine.get("language", "SQL")) != "SQL":
        return f"is a {'JavaScript' if language == 'JAVASCRIPT' else language.title()} function"
    return None if routine.get("definitionBody") else "does not show its definition"


def may_be_stale(table: dict[str, Any]) -> bool:
    """The interval is written as `0-0 0 4:0:0`, and one of zero allows no staleness."""
    intervals = table.get("maxStaleness", "") + table.get("materializedView", {}).get("maxStaleness", "")
    return bool(re.search(r"[^0:. -]", intervals))


def may_take_cdc(table: dict[str, Any]) -> bool:
    """Change data capture needs a primary key, and leaves no other lasting sign in the metadata."""
    return bool(table.get("tableConstraints", {}).get("primaryKey"))


def _may_be_masked(fields: list[dict[str, Any]]) -> bool:
    return any(
        field.get("policyTags", {}).get("names")
        or any(map(field.get, _MASKS))
        or _may_be_masked(field.get("fields", []))
        for field in fields
    )
