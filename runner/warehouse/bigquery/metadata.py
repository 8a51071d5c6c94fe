"""Reads metadata from BigQuery and Cloud Storage, as the profile's identity."""

import collections
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote, urlencode

from google.auth.exceptions import GoogleAuthError

from runner.outcome import RunError
from runner.warehouse.base import unchecked
from runner.warehouse.bigquery.client import ApiError, BigQuery

# BigQuery allows 100, and dbt makes calls of its own.
CALLS_A_SECOND = 80
_PATIENCE_SECONDS = 3
_LACKS = "cannot be checked without the permission "
_DENIAL = re.compile(r"denied|permission|does not have", re.IGNORECASE)


class Doubt(Exception):
    """Something could not be shown. The message follows the object's name."""


def doubt_about(message: str, permission: str) -> Doubt:
    """A 403 can also be a quota or a service perimeter, which no grant would mend."""
    if _DENIAL.search(message):
        return Doubt(_LACKS + permission)
    return Doubt(unchecked(message))


def permission_in(doubt: str) -> str | None:
    """The permission whose lack is the doubt, if that is what it is."""
    return doubt.removeprefix(_LACKS) if doubt.startswith(_LACKS) else None


class Pace:
    """Lets so many calls through in any one second."""

    def __init__(
        self, calls: int, now: Callable[[], float] = time.monotonic, sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self._turns = collections.deque([float("-inf")] * calls, maxlen=calls)
        self._lock = threading.Lock()
        self._now, self._sleep = now, sleep

    def wait(self) -> None:
        with self._lock:
            now = self._now()
            self._turns.append(turn := max(now, self._turns[0] + 1))
        self._sleep(turn - now)


class GoogleMetadata:
    """Each call gives None for what does not exist, and raises `Doubt` for any other fault."""

    def __init__(self, client: BigQuery) -> None:
        self._client = client
        self._storage = os.environ.get("STORAGE_EMULATOR_HOST") or "https://storage.googleapis.com"
        self._pace = Pace(CALLS_A_SECOND)

    def in_dataset(self, permission: str, project: str, dataset: str, *path: str) -> dict[str, Any] | None:
        parts = "projects", project, "datasets", dataset, *path
        return self._get(permission, "/".join(quote(part, safe="") for part in parts))

    def tables(self, project: str, dataset: str) -> Iterator[dict[str, Any]]:
        query, path = {"maxResults": "1000"}, f"projects/{quote(project, safe='')}/datasets/{quote(dataset, safe='')}"
        while page := self._get("bigquery.tables.list", f"{path}/tables?{urlencode(query)}"):
            yield from page.get("tables", ())
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    def job(self, project: str, job: str, location: str | None) -> dict[str, Any] | None:
        query = urlencode({"location": location} if location else {})
        return self._get("bigquery.jobs.get", f"projects/{quote(project, safe='')}/jobs/{job}?{query}")

    def objects(self, bucket: str, prefix: str, page: str | None) -> dict[str, Any] | None:
        query = {"prefix": prefix, "fields": "items(name,generation),nextPageToken"}
        query |= {"pageToken": page} if page else {}
        url = f"{self._storage}/storage/v1/b/{quote(bucket, safe='')}/o?{urlencode(query)}"
        return self._get("storage.objects.list", url)

    def _get(self, permission: str, path: str) -> dict[str, Any] | None:
        self._pace.wait()
        try:
            return self._client.call("GET", path, seconds=_PATIENCE_SECONDS)
        except ApiError as error:
            if error.status == 404:
                return None
            raise (doubt_about(str(error), permission) if error.status == 403 else Doubt(unchecked(error))) from None
        except (RunError, GoogleAuthError, OSError, ValueError, RuntimeError) as error:
            raise Doubt(unchecked(error)) from None


# A page holds 1,000 files.
MOST_PAGES = 10
_PLAIN_FORMATS = ("CSV", "NEWLINE_DELIMITED_JSON", "AVRO", "PARQUET", "ORC")
_OTHER_FORMATS = {"GOOGLE_SHEETS": "is a Google Sheet", "ICEBERG": "is an Iceberg table"}


def files_of(external: dict[str, Any], api: GoogleMetadata) -> list[tuple[str, str]]:
    """The address and generation of each. Raises `Doubt` unless they decide what the table holds."""
    kind, uris = external.get("sourceFormat"), external.get("sourceUris", [])
    if kind not in _PLAIN_FORMATS:
        raise Doubt(_OTHER_FORMATS.get(str(kind), "is an external table of a kind that cannot be checked"))
    if not uris or not all(uri.startswith("gs://") for uri in uris):
        raise Doubt("reads files outside Cloud Storage")
    if "MANIFEST" in external.get("fileSetSpecType", ""):
        raise Doubt("reads the files that a manifest names")
    if external.get("metadataCacheMode") in ("AUTOMATIC", "MANUAL"):
        raise Doubt("reads a cached list of its files")
    files, further_pages = [], MOST_PAGES - 1
    for uri in filter(None, [*uris, external.get("referenceFileSchemaUri")]):
        bucket, _, pattern = uri.removeprefix("gs://").partition("/")
        # BigQuery's wildcard also matches a slash.
        wanted = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
        matched, token = [], None
        while True:
            if (page := api.objects(bucket, pattern.partition("*")[0], token)) is None:
                raise Doubt(f"reads from the bucket {bucket}, which does not exist")
            matched += [item for item in page.get("items", []) if wanted.fullmatch(item["name"])]
            if not (token := page.get("nextPageToken")):
                break
            if (further_pages := further_pages - 1) < 0:
                raise Doubt("has too many files to list")
        if not matched:
            raise Doubt(f"has no file at {uri}")
        files += [(f"{bucket}/{item['name']}", item["generation"]) for item in matched]
    return sorted(files)
