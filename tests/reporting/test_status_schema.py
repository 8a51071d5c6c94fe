"""docs/status.schema.json describes the files that runs write."""

import json
import subprocess
import sys

import jsonschema
import pytest

from tests.migrate.format1 import NAMES, restore
from tests.rig.processes import ROOT

SCHEMA = json.loads((ROOT / "docs/status.schema.json").read_text())


def statuses(job):
    found = [json.loads(path.read_bytes()) for path in job.store.glob("runs/*/status.json")]
    assert found
    return found


def test_the_schema_is_current():
    made = subprocess.check_output([sys.executable, "-m", "runner.reporting.status"], cwd=ROOT)
    assert json.loads(made) == SCHEMA, "Run: python -m runner.reporting.status > docs/status.schema.json"


def test_a_real_status_is_valid_and_a_wrong_one_is_not(job):
    job.new_project({"models/good.sql": "select 1 as id", "models/bad.sql": "select nothing"}).run().expect("failed", 1)
    (status,) = statuses(job)
    jsonschema.validate(status, SCHEMA)
    for wrong in ({"outcome": "fine"}, {"nodes": {"model.tiny.good": {}}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(status | wrong, SCHEMA)


@pytest.mark.parametrize("name", NAMES)
def test_a_released_status_is_valid(job, gcs, name):
    restore(name, job, gcs)
    for status in statuses(job):
        jsonschema.validate(status, SCHEMA)
