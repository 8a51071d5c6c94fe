"""The datasets that the runner has made for pull requests. Each carries a mark, and no other is ever dropped."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import quote, urlencode

from runner.clock import Clock
from runner.outcome import Refused
from runner.project.pull_request import DATASET_PREFIX, LIFETIME_SECONDS, PullRequest
from runner.protocol import BigQueryTarget
from runner.warehouse.bigquery.client import ApiError, BigQuery
from runner.warehouse.duckdb import literal, quoted

_LABELS = ("dbt_runner_deployment", "dbt_runner_pull_request", "dbt_runner_expires")
_MARK_TABLE = "_dbt_runner"


@dataclass(frozen=True)
class Mark:
    deployment: str
    pull_request: str
    expires: int


class Shelf(Protocol):
    def marks(self) -> dict[str, Mark | None]:
        """Of each dataset that is named like a pull request's."""

    def put(self, name: str, mark: Mark, is_new: bool) -> None: ...

    def drop(self, name: str) -> None: ...


def provide(shelf: Shelf, request: PullRequest, names: Collection[str]) -> None:
    """Make these datasets or renew them, and drop those of any pull request that was left to expire."""
    marks, now = shelf.marks(), int(time.time())
    for name in names:
        if name in marks and not _is_of(marks[name], request):
            raise Refused(
                f"The dataset {name} exists, and was not made for this pull request of this deployment. "
                "Drop it, or give --pr another id."
            )
    for name, mark in marks.items():
        if name not in names and mark and mark.deployment == request.deployment and mark.expires < now:
            shelf.drop(name)
    for name in names:
        shelf.put(name, Mark(request.deployment, request.id, now + LIFETIME_SECONDS), is_new=name not in marks)


def clean(shelf: Shelf, request: PullRequest) -> list[str]:
    own = sorted(name for name, mark in shelf.marks().items() if _is_of(mark, request))
    for name in own:
        shelf.drop(name)
    return own


def _is_of(mark: Mark | None, request: PullRequest) -> bool:
    return mark is not None and (mark.deployment, mark.pull_request) == (request.deployment, request.id)


class BigQueryShelf:
    def __init__(self, target: BigQueryTarget, project: str) -> None:
        self._api = BigQuery(target, Clock())
        self._project, self._location = project, target.get("location")
        self._path = f"projects/{quote(project, safe='')}/datasets"

    def marks(self) -> dict[str, Mark | None]:
        labels = {each["datasetReference"]["datasetId"]: each.get("labels", {}) for each in self._listed()}
        return {name: _from_labels(found) for name, found in labels.items() if name.startswith(DATASET_PREFIX)}

    def _listed(self) -> Iterator[dict[str, Any]]:
        query = {"maxResults": "1000"}
        while True:
            page = self._api.call("GET", f"{self._path}?{urlencode(query)}")
            yield from page.get("datasets", ())
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    def put(self, name: str, mark: Mark, is_new: bool) -> None:
        labels = dict(zip(_LABELS, (mark.deployment, mark.pull_request, str(mark.expires)), strict=True))
        if not is_new:
            self._api.call("PATCH", f"{self._path}/{name}", {"labels": labels})
            return
        dataset: dict[str, Any] = {
            "datasetReference": {"projectId": self._project, "datasetId": name},
            "labels": labels,
        }
        dataset["defaultTableExpirationMs"] = str(LIFETIME_SECONDS * 1000)
        try:
            self._api.call("POST", self._path, dataset | ({"location": self._location} if self._location else {}))
        except ApiError as error:
            # Ours, if the first answer was lost. A listing leaves out the datasets that this account may not see.
            if error.status != 409 or self._api.call("GET", f"{self._path}/{name}").get("labels") != labels:
                raise

    def drop(self, name: str) -> None:
        try:
            self._api.call("DELETE", f"{self._path}/{name}?deleteContents=true")
        except ApiError as error:
            if error.status != 404:
                raise


def _from_labels(labels: dict[str, str]) -> Mark | None:
    deployment, pull_request, expires = (labels.get(name, "") for name in _LABELS)
    return Mark(deployment, pull_request, int(expires)) if expires.isdecimal() else None


class DuckDbShelf:
    """A schema has no labels, so its mark is a table."""

    def __init__(self, execute: Callable[[str], list[Any]], database: str) -> None:
        self._execute = execute
        self._database = database

    def marks(self) -> dict[str, Mark | None]:
        ours = f"database_name = {literal(self._database)} and starts_with(schema_name, '{DATASET_PREFIX}')"
        marks = dict.fromkeys(
            name for (name,) in self._execute(f"select schema_name from duckdb_schemas() where {ours}")
        )
        marked = self._execute(f"select schema_name from duckdb_tables() where {ours} and table_name = '{_MARK_TABLE}'")
        return marks | {
            name: Mark(*row)
            for (name,) in marked
            for row in self._execute(f"from {quoted(self._database, name, _MARK_TABLE)}")
        }

    def put(self, name: str, mark: Mark, is_new: bool) -> None:
        values = f"{literal(mark.deployment)} deployment, {literal(mark.pull_request)} id, {mark.expires} expires"
        self._execute(
            f"begin; create schema if not exists {quoted(self._database, name)}; "
            f"create or replace table {quoted(self._database, name, _MARK_TABLE)} as select {values}; commit"
        )

    def drop(self, name: str) -> None:
        self._execute(f"drop schema if exists {quoted(self._database, name)} cascade")
