"""Access to BigQuery, asked with dry runs: they check permissions, change nothing and bill nothing."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

from runner.cli.doctor import Finding, binding, check_bucket, member_of, problem
from runner.clock import Clock
from runner.project.node import Relation
from runner.protocol import BigQueryTarget, SourceTable, Survey
from runner.sql import Name, effects
from runner.warehouse.base import unchecked
from runner.warehouse.bigquery.client import ApiError, BigQuery, quoted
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


class WarehouseChecks:
    def __init__(self, connection: BigQueryTarget, clock: Clock) -> None:
        self.api = BigQuery(connection, clock)
        self._metadata = _Metadata(self.api)
        self._warehouse = BigQueryWarehouse(connection, self._metadata, self._rehearse_count)
        self._project: str = connection["project"]
        self._location: str | None = connection["location"]
        self._can_query = True
        self._buckets_checked: set[str] = set()

    @property
    def _member(self) -> str:
        return member_of(self.api.credentials)

    def _error_in(self, sql: str) -> ApiError | None:
        return self._dry_run(sql)[1]

    def _dry_run(self, sql: str) -> tuple[dict[str, Any], ApiError | None]:
        job = {
            "jobReference": {"projectId": self._project, "location": self._location},
            "configuration": {"dryRun": True, "query": {"query": sql, "useLegacySql": False}},
        }
        return self._ask("POST", f"projects/{quote(self._project)}/jobs", job)

    def _ask(self, method: str, path: str, body: object = None) -> tuple[dict[str, Any], ApiError | None]:
        try:
            return self.api.call(method, path, body), None
        except ApiError as error:
            return {}, error

    def _grant(self, role: str, *name: str) -> tuple[str, ...]:
        place = f"{'SCHEMA' if len(name) == 2 else 'TABLE'} {quoted(name)}"
        sql = f'GRANT `roles/bigquery.{role}` ON {place} TO "{self._member}"'
        return "bq", "query", f"--project_id={name[0]}", "--nouse_legacy_sql", sql

    def jobs(self) -> Finding:
        if not (error := self._error_in("select 1")):
            return Finding("BigQuery jobs", f"Can run queries in {self._project}.")
        self._can_query = False
        message = f"Cannot run queries in {self._project}, so table access is only partly checked: {error}"
        if "has not been used" in str(error) or "is disabled" in str(error):
            enable = ("gcloud", "services", "enable", "bigquery.googleapis.com", f"--project={self._project}")
            return problem("BigQuery jobs", message, *enable)
        flags = binding(self._member, "roles/bigquery.jobUser")
        grant = ("gcloud", "projects", "add-iam-policy-binding", self._project, *flags)
        return problem("BigQuery jobs", message, *(grant if error.status == 403 else ()))

    def dataset(self, project: str, dataset: str) -> Iterator[Finding]:
        check, name = "dataset", f"{project}.{dataset}"
        found, error = self._ask("GET", f"projects/{quote(project)}/datasets/{quote(dataset)}")
        if error and error.status in (403, 404):
            yield self._unseen_dataset(project, dataset, error)
            return
        location = found.get("location")
        if location and self._location and location.lower() != self._location.lower():
            yield problem(
                check,
                f"{name} is in {location}, but the profile's location is {self._location}. "
                f"Set DBT_BIGQUERY_LOCATION={location}, or change the profile.",
            )
            return
        if not error and self._can_query:
            error = self._error_in(f"create table {quoted((project, dataset, '_dbt_runner_doctor'))} (x int64)")
        if error:
            fix = self._grant("dataOwner", project, dataset) if error.status == 403 else ()
            yield problem(check, f"Cannot create tables in {name}: {error}", *fix)
        else:
            yield Finding(check, f"{name} is in {location}" + (", and can be written." if self._can_query else "."))

    def _unseen_dataset(self, project: str, dataset: str, error: ApiError) -> Finding:
        name = f"{project}.{dataset}"
        # BigQuery tells only those who may read all of a project's datasets that one does not exist.
        if error.status == 403:
            return problem(
                "dataset",
                f"{name} is missing or not granted to {self._member}. With Terraform, add it to extra_datasets, and "
                "to existing_datasets too if it exists. Otherwise create it if need be, and grant it.",
                *self._grant("dataOwner", project, dataset),
            )
        if self._can_query and not self._error_in(f"create schema {quoted((project, dataset))}"):
            return Finding("dataset", f"{name} does not exist yet; dbt can create it.")
        make = ("bq", "mk", "--dataset", f"--location={self._location or 'US'}", f"{project}:{dataset}")
        advice = "With Terraform, add it to extra_datasets."
        return problem("dataset", f"{name} does not exist, and dbt may not create it. {advice}", *make)

    def source(self, source: SourceTable, built: Sequence[Sequence[str]]) -> Iterator[Finding]:
        project, dataset, table = source["project"], source["dataset"], source["table"]
        name, path = f"{project}.{dataset}.{table}", f"projects/{quote(project)}/datasets/{quote(dataset)}"
        found, error = ({}, None) if "*" in table else self._ask("GET", f"{path}/tables/{quote(table, safe='')}")
        if not error and self._can_query:
            error = self._error_in(f"select 1 from {quoted((project, dataset, table))}")
        # A 400 comes after the access check, as when a table requires a partition filter.
        if error is None or error.status == 400:
            yield Finding("source", f"{name} " + ("can be read." if self._can_query else "is there."))
        elif error.status == 404 and source["files"]:
            yield Finding("source", f"{name} is an external table that does not exist yet.")
        elif error.status == 404 and (project, dataset, table) in map(tuple, built):
            yield Finding("source", f"{name} does not exist yet, and the project builds it.")
        elif error.status == 404:
            yield problem("source", f"{name} is missing, or in another location. Correct {source['file']}: {error}")
        else:
            fix = self._grant("dataViewer", project, dataset) if error.status == 403 else ()
            yield problem("source", f"Cannot read {name}: {error}", *fix)

        external = found.get("externalDataConfiguration", {})
        # Through a connection, it is the connection's account that reads the files.
        uris = [] if external.get("connectionId") else external.get("sourceUris") or source["files"]
        for bucket in sorted(_buckets_in(uris) - self._buckets_checked):
            self._buckets_checked.add(bucket)
            yield check_bucket(f"files of {table}", bucket, ("list", "get"), self.api.credentials)

    def stamps(self, survey: Survey, audit_columns: Sequence[str]) -> Iterator[Finding]:
        """The sources whose readers cannot be reused, found by taking their stamps as a build would."""
        warehouse = self._warehouse
        owned = set(map(warehouse.resolve, survey.tables))
        stamps = StampCache(warehouse, owned, lambda sql: effects(sql, warehouse.dialect, tuple(audit_columns)))
        sources = [warehouse.resolve((each["project"], each["dataset"], each["table"])) for each in survey.sources]
        stamps.ask_for(map(Relation, sources))
        for source in sources:
            itself = stamps.of(Relation(source))
            if itself.kind == "missing" or permission_in(itself.doubt or "") in _READ_TABLE:
                # The check of its access tells of that.
                continue
            for name, cause in _causes(stamps.reach([Relation(source)]), owned, self._metadata.unseen):
                subject = "it" if name == source else f"it reads {'.'.join(name)}, which"
                message = f"Builds work, but whatever reads {'.'.join(source)} is rebuilt each time: {subject} {cause}."
                permission = permission_in(cause)
                if permission == _LIST_POLICIES:
                    message += (
                        " The role in the fix can also write the table; a custom role with that permission cannot."
                    )
                for fix in self._fixes(permission, name) or [None]:
                    yield Finding("reuse", message, fix=fix)

    def _rehearse_count(self, sql: str, _most_bytes: int | None) -> tuple[int, dict[str, Any]]:
        """Only the job's statistics matter here, and a dry run has them for nothing."""
        job, error = self._dry_run(sql) if self._can_query else ({}, None)
        if error:
            raise doubt_about(str(error), _READ_TABLE[1]) if error.status == 403 else Doubt(unchecked(error))
        return 0, job.get("statistics", {})

    def _fixes(self, permission: str | None, name: Name) -> Sequence[str | None]:
        if permission in _ROLES:
            return [shlex.join(self._grant(_ROLES[permission], *(name if permission == _LIST_POLICIES else name[:2])))]
        if permission != "storage.objects.list":
            return []
        table = None
        with contextlib.suppress(Doubt):
            table = self._metadata.in_dataset(_READ_TABLE[0], *name[:2], "tables", name[2])
        buckets = _buckets_in((table or {}).get("externalDataConfiguration", {}).get("sourceUris", []))
        accesses = (check_bucket("reuse", bucket, ("list",), self.api.credentials) for bucket in sorted(buckets))
        return [access.fix for access in accesses if access.fix]


def _buckets_in(uris: Sequence[str]) -> set[str]:
    return {uri.split("/")[2] for uri in uris if uri.startswith("gs://")}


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
