"""The digests that some fixed jobs leave in their stores. `digests.json` has those of commit e6d246a.

    python -m tests.migrate.digests CHECKOUT

That writes the file again from a checkout of a release. Run `make venv` in the checkout first.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.migrate.fixtures import engine_of, point_at_warehouse, project
from tests.rig.processes import Job
from tests.rig.storage import BUCKET, Blob, FakeStorage
from tests.worker.tables import APPEND, FILES, models, ref, source, sources

FILE = Path(__file__).with_suffix(".json")
# The other fields of a build say when it was, or hold the runner's version.
_OF_A_BUILD = ("recipe", "inputs", "stamp", "mode")
# The store has only one digest of these parts, and it holds the versions.
_SETUP = """
import os, msgspec
from runner import settings
from runner.execution import Execution
from runner.run.services import Services
from runner.settings.options import RawSettings
from runner.state.request import setup_of
given = settings.load(RawSettings({}, dict(os.environ), ("--no-fail-fast",), "build"), Execution("run"))
setup = msgspec.structs.replace(setup_of(given, Services().scan(given.project_dir, given.profiles_dir)), versions="")
print(msgspec.json.encode([setup, setup.id]).decode())
"""
_BASE = models(gated="select v::int as v from gate") | {
    "macros/stage.sql": "{% macro stage(day='') %}{% do run_query('create table if not exists t (a int)') %}"
    "{% endmacro %}",
    "selectors.yml": "selectors: [{name: nightly, definition: 'fqn:*'}]",
}
_EVERY_KIND = sources("raw") | {
    **models(
        staged="{{ config(materialized='view') }} select id, twice(id) as two from " + source("raw"),
        inlined="{{ config(materialized='ephemeral') }} select * from " + ref("staged"),
        orders="{{ config(pre_hook='select 1', persist_docs={'relation': true}) }} -- A comment.\n"
        f"with o as (select id, {{{{ cents('two') }}}} as cents from {ref('inlined')})\n"
        f"select o.*, '{{{{ var('region') }}}}' as region, now() is null as _loaded_at "
        f"from o join {ref('codes')} using (id)",
        typed=f"select id, '{{{{ env_var('SHOP') }}}}{{{{ target.name }}}}' as shop from {ref('staged')}",
        marked=f"{APPEND} select id from {ref('staged')} "
        "{% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}",
        loads=APPEND + FILES,
    ),
    "seeds/codes.csv": "id,name\n1,é\n",
    "macros/cents.sql": "{% macro cents(column) %}{{ column }} * {{ var('scale', 100) }}{% endmacro %}",
    "snapshots/past.sql": "{% snapshot past %}{{ config(unique_key='id', strategy='timestamp', updated_at='ts') }}"
    "select id, timestamp '2020-01-01' as ts from {{ ref('codes') }}{% endsnapshot %}",
    "tests/has_ids.sql": f"select * from {ref('staged')} where id is null",
    "models/schema.yml": """
models:
  - {name: orders, description: Orders., columns: [{name: id, data_tests: [unique]}]}
  - name: typed
    config: {contract: {enforced: true}}
    columns: [{name: id, data_type: int}, {name: shop, data_type: text}]
unit_tests:
  - {name: keeps_ids, model: typed, given: [{input: ref('staged'), rows: [{id: 7}]}], expect: {rows: [{id: 7}]}}
""",
}
# Each fails at `gated`, which keeps its request in the store. With the files that it adds, and its settings.
JOBS = {
    "every kind of node": (
        _EVERY_KIND,
        {
            "DBT_RUNNER_TRIGGER": "gs://landing/in/",
            "DBT_VARS": "{region: eu, scale: 10, since: 2020-01-01, more: {b: [1, null], a: 1.5}}",
            "DBT_RUNNER_AUDIT_COLUMNS": "_loaded_at",
            "DBT_RUNNER_BEFORE": "run-operation stage",
            "DBT_RUNNER_RUN_KEY": "load-1",
            "SHOP": "north",
        },
    ),
    "steps, two feeds and next jobs": (
        sources("raw", "other"),
        {
            "DBT_RUNNER_TRIGGER": '["gs://landing/in/*.done", "gs://landing/ready"]',
            "DBT_RUNNER_BEFORE": "run-operation stage --args '{day: x}'\nsource freshness --select source:raw",
            "DBT_RUNNER_AFTER": "source freshness --exclude source:raw.other\ndocs generate --static --no-compile",
            "DBT_RUNNER_NEXT_TRIGGER": '["gs://landing/next/a", "gs://landing/next/b"]',
            "DBT_SELECT": "gated+ gated",
            "DBT_EXCLUDE": "source:raw.other",
            "DBT_FULL_REFRESH": "true",
        },
    ),
    "a run key and a selector": (
        {},
        {"DBT_RUNNER_RUN_KEY": "nightly-1", "DBT_SELECTOR": "nightly", "DBT_TARGET": "local", "DBT_EMPTY": "false"},
    ),
    "exact nodes on Cloud Run": (
        {},
        {
            "DBT_RUNNER_NODES": "model.tiny.gated",
            "DBT_RUNNER_UPSTREAM": "false",
            "CLOUD_RUN_JOB": "dbt",
            "CLOUD_RUN_EXECUTION": "dbt-abcde",
        },
    ),
}


def digests_of(name, job, gcs, python=sys.executable):
    """Run one of `JOBS`. Give what is the same with any dbt, and the builds in its ledger, which are not."""
    files, settings = JOBS[name]
    point_at_warehouse(job)
    project(job, _BASE | files, TZ="UTC", DBT_RUNNER_STORE="gs://landing/store", **settings)
    job.rows("create table raw as select 1 as id; create macro twice(a) as a * 2")
    gcs.buckets[BUCKET] |= {"in/a.done": Blob(b"", 11), "ready": Blob(b"", 12)}
    run = job.run("build", "--no-fail-fast").expect("failed", 1)
    assert [node for node, status in run.statuses.items() if status in ("error", "fail")] == ["gated"], run.transcript

    def documents(*folders):
        names = [each for folder in folders for each in gcs.names(f"store/{folder}/")]
        return {each.removeprefix("store/"): json.loads(gcs.get(each)) for each in names}

    ((path, state),) = documents("triggers", "requests").items()
    (entry,) = documents("history")
    ledger = documents("ledger")
    request = {
        "names": sorted([path, *documents("leases", "trends"), *ledger]),
        "job": entry.split(".")[-2],
        "request": state["request"],
        "setup": json.loads(subprocess.check_output([python, "-c", _SETUP], env=job.environment(), cwd=job.folder)),
        "served": [found for each in ledger.values() if (found := each["table"].get("appends", {}).get("served"))],
    }
    builds = {
        f"{path} {key}": {field: built[field] for field in _OF_A_BUILD if field in built}
        for path, record in ledger.items()
        for key, built in {"table": record["table"].get("built"), **record["tests"]}.items()
        if built
    }
    return {"request": request, "builds": builds}


def _remake(scripts):
    found = {"versions": engine_of(scripts / "python"), "jobs": {}}
    for name in JOBS:
        with tempfile.TemporaryDirectory() as folder, FakeStorage() as gcs:
            job = Job(Path(folder))
            job.command = [scripts / "dbt-runner"]
            job.env |= gcs.env
            found["jobs"][name] = digests_of(name, job, gcs, scripts / "python")
    FILE.write_text(json.dumps(found, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    _remake(Path(sys.argv[1]).resolve() / ".venv" / "bin")
