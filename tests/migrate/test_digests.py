"""Digests that are made from the `repr` or JSON of a class keep the values that a release stored.

If one changed, an upgrade would build every table again, or forget a half-done request and repeat its appends.
"""

import json
import sys
from types import SimpleNamespace

import pytest

from runner.records import digest
from runner.warehouse.bigquery.warehouse import BigQueryWarehouse
from tests.migrate.digests import FILE, JOBS, digests_of
from tests.migrate.fixtures import engine_of
from tests.rig.processes import short

RELEASED = json.loads(FILE.read_text())


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.thorough
def test_a_job_stores_the_digests_that_the_release_did(job, gcs, name):
    found, released = digests_of(name, job, gcs), RELEASED["jobs"][name]
    assert found["request"] == released["request"]
    if engine_of(sys.executable) != RELEASED["versions"]:
        pytest.skip("A build's digests hold dbt's version. Remake digests.json with the release on this dbt.")
    for part in ("inputs", "stamp", "mode"):
        ours, theirs = ({key: built.get(part) for key, built in each["builds"].items()} for each in (found, released))
        assert ours == theirs

    # With the release's recipes and no traces, only what failed, reads the triggers or is edited is modified.
    for path in gcs.names("store/ledger/"):
        record = json.loads(gcs.get(path))
        for key, built in {"table": record["table"].get("built"), **record["tests"]}.items():
            if built:
                recipe = released["builds"][f"{path.removeprefix('store/')} {key}"]["recipe"]
                built.update(trace=None, origin="", recipe=recipe)
        del record["checksum"]
        gcs.put(path, json.dumps(record | {"checksum": digest(record)}).encode())
    if name == "every kind of node":
        assert modified(job) == {"gated", "loads"}
        job.write({"macros/cents.sql": "{% macro cents(column) %}{{ column }}{% endmacro %}"})
        assert {"gated", "orders"} <= modified(job) and "typed" not in modified(job)


def modified(job):
    plan = json.loads(
        job.run("plan", "--json", "--select", "state:modified", "--no-upstream", DBT_RUNNER_TRIGGER="").stdout
    )
    return {short(node["unique_id"]) for node in plan["nodes"] if node["reason"] == "selected"}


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
    warehouse = BigQueryWarehouse({"project": "p"}, api, lambda *_: (3, {}))
    found = warehouse.routine(("p", "d", name)) if name == "routine" else warehouse.table(("p", "d", name), True)
    assert (found.stamp, found.doubt) == (stamp, None)
