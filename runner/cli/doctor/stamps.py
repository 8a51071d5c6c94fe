"""The sources whose readers cannot be reused, found by taking their stamps as a build would. That costs a rebuild."""

import contextlib
import functools
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from runner.cli.doctor import Finding, member_of
from runner.cli.doctor.storage import check_bucket
from runner.cli.doctor.warehouse import WarehouseChecks, grant_in_sql
from runner.project.node import Relation
from runner.protocol import Survey
from runner.sql import Name, effects
from runner.warehouse.base import unchecked
from runner.warehouse.bigquery.client import BigQuery, quoted
from runner.warehouse.bigquery.metadata import Doubt, GoogleMetadata, doubt_about, permission_in
from runner.warehouse.bigquery.warehouse import BigQueryWarehouse
from runner.warehouse.stamps import Reach, StampCache

_SEE_DATASET, _LIST_POLICIES = "bigquery.datasets.get", "bigquery.rowAccessPolicies.list"
_READ_TABLE = ("bigquery.tables.get", "bigquery.tables.getData")
_ROLES = {
    **dict.fromkeys(_READ_TABLE, "dataViewer"),
    **dict.fromkeys([_SEE_DATASET, "bigquery.routines.get"], "metadataViewer"),
    _LIST_POLICIES: "dataOwner",
}


class _Metadata(GoogleMetadata):
    """It goes on past a dataset that it may not see, so that one pass also finds what a grant would then show."""

    def __init__(self, client: BigQuery) -> None:
        super().__init__(client)
        self.unseen: dict[Name, str] = {}

    def in_dataset(self, permission: str, project: str, dataset: str, *path: str) -> dict[str, Any] | None:
        try:
            return super().in_dataset(permission, project, dataset, *path)
        except Doubt as doubt:
            if permission_in(str(doubt)) != _SEE_DATASET:
                raise
            self.unseen[project, dataset] = str(doubt)
            return {}


def check_stamps(checks: WarehouseChecks, survey: Survey, audit_columns: Sequence[str]) -> Iterator[Finding]:
    assert survey.bigquery
    credentials = checks.api.credentials
    metadata = _Metadata(checks.api)
    warehouse = BigQueryWarehouse(survey.bigquery, metadata, functools.partial(_rehearse_count, checks))
    owned = set(map(warehouse.resolve, survey.tables))
    stamps = StampCache(warehouse, owned, lambda sql: effects(sql, warehouse.dialect, tuple(audit_columns)))
    sources = [warehouse.resolve((source["project"], source["dataset"], source["table"])) for source in survey.sources]
    stamps.ask_for(map(Relation, sources))
    for source in sources:
        itself = stamps.of(Relation(source))
        if itself.kind == "missing" or permission_in(itself.doubt or "") in _READ_TABLE:
            # The check of its access tells of that.
            continue
        for name, cause in _causes(stamps.reach([Relation(source)]), owned, metadata.unseen):
            subject = "it" if name == source else f"it reads {'.'.join(name)}, which"
            message = f"Builds work, but whatever reads {'.'.join(source)} is rebuilt each time: {subject} {cause}."
            permission = permission_in(cause)
            if permission == _LIST_POLICIES:
                message += " The role in the fix can also write the table; a custom role with that permission cannot."
            for fix in _grants(permission, name, metadata, credentials) or [None]:
                yield Finding("reuse", message, fix=fix)


def _rehearse_count(checks: WarehouseChecks, sql: str) -> tuple[int, dict[str, Any]]:
    """Only the job's statistics matter here, and a dry run has them for nothing."""
    if not checks.can_query:
        return 0, {}
    job, error = checks.dry_run(sql)
    if error:
        raise doubt_about(str(error), _READ_TABLE[1]) if error.status == 403 else Doubt(unchecked(error))
    return 0, job.get("statistics", {})


def _causes(reach: Reach, owned: set[Name], unseen: dict[Name, str]) -> Iterator[tuple[Name, str]]:
    for (name, is_routine), found in reach.relations.items():
        if found.kind == "missing" and name in owned:
            continue  # A build makes it.
        if cause := "was not found" if found.kind == "missing" else found.doubt:
            yield name, cause
        if name[:2] in unseen and (is_routine or name not in owned):
            yield name, unseen[name[:2]]
    if reach.impurity:
        yield reach.impurity


def _grants(permission: str | None, name: Name, metadata: GoogleMetadata, credentials: Any) -> Sequence[str | None]:
    if permission == "storage.objects.list":
        accesses = (check_bucket("reuse", bucket, ("list",), credentials) for bucket in _buckets_of(name, metadata))
        return [access.fix for access in accesses if access.fix]
    if permission not in _ROLES:
        return []
    place = f"TABLE {quoted(name)}" if permission == _LIST_POLICIES else f"SCHEMA {quoted(name[:2])}"
    return [shlex.join(grant_in_sql(_ROLES[permission], place, name[0], member_of(credentials)))]


def _buckets_of(name: Name, metadata: GoogleMetadata) -> list[str]:
    table = None
    with contextlib.suppress(Doubt):
        table = metadata.in_dataset(_READ_TABLE[0], *name[:2], "tables", name[2])
    return sorted(
        {uri.split("/")[2] for uri in (table or {}).get("externalDataConfiguration", {}).get("sourceUris", [])}
    )
