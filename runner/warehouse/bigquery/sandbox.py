"""A pull request's datasets on BigQuery."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

from runner.project.pull_request import DATASET_PREFIX, LIFETIME_SECONDS
from runner.sql import Name
from runner.warehouse.base import Connection, DatasetLabel, Forbidden, Sieve
from runner.warehouse.bigquery.client import ApiError, BigQuery, quoted

_LABELS = ("dbt_runner_deployment", "dbt_runner_pull_request", "dbt_runner_expires")
_MEMBER = re.compile(r"/projects/([^/]+)/datasets/([^/]+)/(tables|routines)(/[^/:]+)?$")
_JOB = re.compile(r"/projects/[^/]+/(jobs(/[^/]+/cancel)?|queries)$")
_DESTINATION = re.compile(rb'(?<!\\)"destinationTable": ?(\{[^{}]*\})')


class BigQuerySandbox:
    has_sessions = False

    def __init__(self, client: BigQuery, connection: Connection, location: str | None) -> None:
        self._client = client
        self._connection = connection
        self._project, self._location = connection.home[0], location
        self._path = f"projects/{quote(self._project, safe='')}/datasets"

    def labels(self) -> dict[str, DatasetLabel | None]:
        labels = {each["datasetReference"]["datasetId"]: each.get("labels", {}) for each in self._listed()}
        return {name: _from_labels(found) for name, found in labels.items() if name.startswith(DATASET_PREFIX)}

    def _listed(self) -> Iterator[dict[str, Any]]:
        query = {"maxResults": "1000"}
        while True:
            page = self._client.call("GET", f"{self._path}?{urlencode(query)}")
            yield from page.get("datasets", ())
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    def put(self, dataset: str, label: DatasetLabel, is_new: bool) -> None:
        labels = dict(zip(_LABELS, (label.deployment, label.pull_request, str(label.expires)), strict=True))
        if not is_new:
            self._client.call("PATCH", f"{self._path}/{dataset}", {"labels": labels})
            return
        body: dict[str, Any] = {
            "datasetReference": {"projectId": self._project, "datasetId": dataset},
            "labels": labels,
        }
        body["defaultTableExpirationMs"] = str(LIFETIME_SECONDS * 1000)
        try:
            self._client.call("POST", self._path, body | ({"location": self._location} if self._location else {}))
        except ApiError as error:
            # Ours, if the first answer was lost. A listing leaves out the datasets that this account may not see.
            if error.status != 409 or self._client.call("GET", f"{self._path}/{dataset}").get("labels") != labels:
                raise

    def drop(self, dataset: str) -> None:
        try:
            self._client.call("DELETE", f"{self._path}/{dataset}?deleteContents=true")
        except ApiError as error:
            if error.status != 404:
                raise

    def guard(self, sieve: Sieve, is_own_dataset: Callable[[Name], bool]) -> None:
        def check(method: str, url: str, data: bytes) -> None:
            """The adapter also writes with no SQL, as `drop_relation` and `copy_table` do."""
            path = unquote(urlsplit(url).path)
            if member := _MEMBER.search(path):
                places = [member.groups()[:2]]
            elif _JOB.search(path) or "upload_id" in url:
                places = [
                    (each["projectId"], each["datasetId"]) for each in map(json.loads, _DESTINATION.findall(data))
                ]
            else:
                places = [()]
            if method != "GET" and not all(map(is_own_dataset, places)):
                raise Forbidden(f"A pull request's check may not write outside its own datasets: {method} {path}")

        self._connection.guard_bigquery(sieve, check)

    def fold(self, name: Name) -> Name:
        return name

    def copying(self, source: Name, quoted_source: str, quoted_copy: str, is_native: bool) -> str:
        return f"create table {quoted_copy} {'clone' if is_native else 'as select * from'} {quoted_source}"

    def column_type(self, data_type: str, dtype: str) -> str:
        return data_type

    def quoted(self, column: str) -> str:
        return quoted((column,))

    def row_as_text(self, columns: Sequence[str]) -> str:
        return f"to_json_string(struct({', '.join(f'{each} as c{at}' for at, each in enumerate(columns))}))"


def _from_labels(labels: dict[str, str]) -> DatasetLabel | None:
    deployment, pull_request, expires = (labels.get(name, "") for name in _LABELS)
    return DatasetLabel(deployment, pull_request, int(expires)) if expires.isdecimal() else None
