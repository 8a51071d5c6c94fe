"""Access to BigQuery, asked with dry runs: they check permissions, change nothing and bill nothing."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from runner.cli.doctor import Finding, binding, member_of, problem
from runner.cli.doctor.storage import check_bucket
from runner.clock import Clock
from runner.protocol import BigQueryTarget, SourceTable
from runner.warehouse.bigquery.client import ApiError, BigQuery, quoted


def grant_in_sql(role: str, place: str, project: str, member: str) -> tuple[str, ...]:
    sql = f'GRANT `roles/bigquery.{role}` ON {place} TO "{member}"'
    return "bq", "query", f"--project_id={project}", "--nouse_legacy_sql", sql


def _sql_name(*parts: str) -> str:
    return quoted((".".join(parts),))


class WarehouseChecks:
    def __init__(self, connection: BigQueryTarget, clock: Clock) -> None:
        self.api = BigQuery(connection, clock)
        self._project: str = connection["project"]
        self._location: str | None = connection["location"]
        self.can_query = True
        self._buckets_checked: set[str] = set()

    @property
    def _member(self) -> str:
        return member_of(self.api.credentials)

    def _dry_run(self, sql: str) -> ApiError | None:
        return self.dry_run(sql)[1]

    def dry_run(self, sql: str) -> tuple[dict[str, Any], ApiError | None]:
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

    def _grant(self, role: str, project: str, dataset: str) -> tuple[str, ...]:
        return grant_in_sql(role, f"SCHEMA {_sql_name(project, dataset)}", project, self._member)

    def jobs(self) -> Finding:
        if not (error := self._dry_run("select 1")):
            return Finding("BigQuery jobs", f"Can run queries in {self._project}.")
        self.can_query = False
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
        if not error and self.can_query:
            error = self._dry_run(f"create table {_sql_name(project, dataset, '_dbt_runner_doctor')} (x int64)")
        if error:
            fix = self._grant("dataOwner", project, dataset) if error.status == 403 else ()
            yield problem(check, f"Cannot create tables in {name}: {error}", *fix)
        else:
            yield Finding(check, f"{name} is in {location}" + (", and can be written." if self.can_query else "."))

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
        if self.can_query and not self._dry_run(f"create schema {_sql_name(project, dataset)}"):
            return Finding("dataset", f"{name} does not exist yet; dbt can create it.")
        make = ("bq", "mk", "--dataset", f"--location={self._location or 'US'}", f"{project}:{dataset}")
        advice = "With Terraform, add it to extra_datasets."
        return problem("dataset", f"{name} does not exist, and dbt may not create it. {advice}", *make)

    def source(self, source: SourceTable) -> Iterator[Finding]:
        project, dataset, table = source["project"], source["dataset"], source["table"]
        name, path = f"{project}.{dataset}.{table}", f"projects/{quote(project)}/datasets/{quote(dataset)}"
        found, error = ({}, None) if "*" in table else self._ask("GET", f"{path}/tables/{quote(table, safe='')}")
        if not error and self.can_query:
            error = self._dry_run(f"select 1 from {_sql_name(project, dataset, table)}")
        # A 400 comes after the access check, as when a table requires a partition filter.
        if error is None or error.status == 400:
            yield Finding("source", f"{name} " + ("can be read." if self.can_query else "is there."))
        elif error.status == 404 and source["files"]:
            yield Finding("source", f"{name} is an external table that does not exist yet.")
        elif error.status == 404:
            yield problem("source", f"{name} is missing, or in another location. Correct {source['file']}: {error}")
        else:
            fix = self._grant("dataViewer", project, dataset) if error.status == 403 else ()
            yield problem("source", f"Cannot read {name}: {error}", *fix)

        external = found.get("externalDataConfiguration", {})
        # Through a connection, it is the connection's account that reads the files.
        uris = [] if external.get("connectionId") else external.get("sourceUris") or source["files"]
        for bucket in sorted({uri.split("/")[2] for uri in uris if uri.startswith("gs://")} - self._buckets_checked):
            self._buckets_checked.add(bucket)
            yield check_bucket(f"files of {table}", bucket, ("list", "get"), self.api.credentials)
