"""Digests that are made from the `repr` or JSON of a class keep the values that a release stored.

If one changed, an upgrade would build every table again, or forget a half-done request and repeat its appends.
"""

import json
import sys
from types import SimpleNamespace

import pytest

from runner.warehouse.bigquery.warehouse import BigQueryWarehouse
from tests.migrate.digests import FILE, JOBS, digests_of
from tests.migrate.fixtures import engine_of

RELEASED = json.loads(FILE.read_text())


@pytest.mark.parametrize("name", JOBS)
def test_a_job_stores_the_digests_that_the_release_did(job, gcs, name):
    found, released = digests_of(name, job, gcs), RELEASED["jobs"][name]
    assert found["request"] == released["request"]
    if engine_of(sys.executable) != RELEASED["versions"]:
        pytest.skip("A build's digests hold dbt's version. Remake digests.json with the release on this dbt.")
    assert found["builds"] == released["builds"]


SCHEMA = {"fields": [{"name": "a", "type": "RECORD", "mode": "REPEATED", "fields": [{"name": "b", "type": "STRING"}]}]}
STORED = {"schema": SCHEMA, "creationTime": "1", "lastModifiedTime": "2", "numRows": "3", "numBytes": "4"}
FILES = {"sourceFormat": "CSV", "sourceUris": ["gs://landing/*.csv"]}
VIEW = {"query": "select 1", "useExplicitColumnNames": True, "useLegacySql": False}
METADATA = {
    "table": {"type": "TABLE", **STORED},
    "view": {"type": "VIEW", "schema": SCHEMA, "view": VIEW},
    "external": {"type": "EXTERNAL", "schema": SCHEMA, "externalDataConfiguration": FILES},
    "routine": {"routineType": "SCALAR_FUNCTION", "language": "SQL", "definitionBody": "x + 1"},
}


@pytest.mark.parametrize(
    ("name", "stamp"),
    [
        ("table", "3955ea12b707596bbd8045a3601c2e53"),
        ("view", "c5b7390a5be26f6fd2dfb57993f67971"),
        ("external", "72b5410444ae3602b9701ca7ec40014b"),
        ("routine", "919b4530c0cfe09915f892c082b891a0"),
    ],
)
def test_a_stamp_on_bigquery_is_the_one_that_the_release_took(name, stamp):
    api = SimpleNamespace(
        in_dataset=lambda _, project, dataset, *path: METADATA[name] if path else {},
        objects=lambda *_: {"items": [{"name": "a.csv", "generation": "5"}]},
    )
    warehouse = BigQueryWarehouse({"project": "p"}, api, lambda _: (3, {}))
    found = warehouse.routine(("p", "d", name)) if name == "routine" else warehouse.table(("p", "d", name), True)
    assert (found.stamp, found.doubt) == (stamp, None)
