"""The real command on real dbt and DuckDB: what is built, refused and logged."""

import json
from datetime import date
from importlib.metadata import version

import pytest

from tests.rig.processes import short
from tests.rig.shop import copy_shop


def test_full_refresh_spares_the_ancestors_that_were_added(job):
    copy_shop(job)
    job.run("build", "--select", "report").expect("succeeded", 0)
    job.run("build", "--select", "report").expect("succeeded", 0)
    job.run(DBT_SELECT="report", DBT_FULL_REFRESH="True\r").expect("succeeded", 0)
    assert job.rows("select h, hs from report") == [(3, 3)]

    run = job.run("build", "-s", "history", "history_safe", "-f").expect("succeeded", 0)
    assert run.events("plan")[0]["full_refresh"] == ["model.shop.history"]
    assert job.rows("select (select count(*) from history), (select count(*) from history_safe)") == [(1, 4)]


def test_one_failure_is_one_record_and_secrets_stay_out(job):
    secret = 'xyzzy"\\wörd'
    job.new_project(
        {
            "models/broken.sql": "select error('bad {{ var(\"DBT_ENV_SECRET_VAR\") }}') as id",
            "models/child.sql": "select * from {{ ref('broken') }}",
            "models/talker.py": "import os\ndef model(dbt, session):\n"
            "    print('saw', os.environ['DBT_ENV_SECRET_KEY'], os.environ['DBT_RUN_TRIGGERS'])\n"
            "    return session.sql('select 1 as id')",
            "tests/lenient.sql": "{{ config(severity='warn') }} select 1",
        },
        "models: {+materialized: table}",
    ).drop_trigger()
    run = job.run(DBT_ENV_SECRET_KEY=secret, DBT_VARS="DBT_ENV_SECRET_VAR: hunter2").expect("failed", 1)

    assert run.statuses == {"broken": "error", "child": "skipped", "talker": "success", "t:lenient": "warn"}
    failure, end = (record for record in run.events() if record["severity"] == "ERROR")
    assert (failure["node"], failure["file"]) == ("model.tiny.broken", "models/broken.sql")
    assert "bad *****" in failure["message"]
    assert (end["failed"], end["counts"]) == (
        ["model.tiny.broken"],
        {"error": 1, "skipped": 1, "success": 1, "warn": 1},
    )
    assert f"saw ***** {json.dumps([str(job.trigger)])}" in [record["message"] for record in run.events("dbt")]
    assert run.stderr == ""
    assert job.trigger.exists()
    leaks = [part for text in [run.stdout, *job.stored_texts()] for part in ("hunter2", "xyzzy") if part in text]
    assert leaks == []


@pytest.mark.parametrize(
    ("files", "env", "args", "words"),
    [
        ({}, {"DBT_SELECT": "ordres"}, [], ["DBT_SELECT='ordres'", "Did you mean orders"]),
        ({}, {"DBT_TARGET": "prod"}, [], ["DBT_TARGET='prod'", "local", "cloud"]),
        ({}, {"DBT_RESOURCE_TYPES": "seed"}, [], ["DBT_RESOURCE_TYPES", "nothing to build"]),
        ({}, {}, ["--selct", "orders"], ["--selct"]),
        ({"packages.yml": "packages: [{local: gone}]"}, {}, [], ["DBT_PROJECT_DIR", "dbt deps"]),
        ({"models/bad.sql": "select * from {{ ref('gone') }}"}, {}, [], ["does not parse", "models/bad.sql"]),
    ],
)
def test_bad_input_is_refused_with_one_message(job, files, env, args, words):
    job.new_project({"models/orders.sql": "select 1 as id", **files}).drop_trigger()
    run = job.run("build", *args, **env).expect("refused", 2)
    (error,) = [record["message"] for record in run.events() if record["severity"] == "ERROR"]
    assert all(word in error for word in words), error
    assert "Traceback" not in run.stdout + run.stderr
    assert job.trigger.exists()
    assert not job.database.exists()


@pytest.mark.skipif(not version("dbt-core").startswith("1.12"), reason="earlier versions do not read .env")
@pytest.mark.cold
def test_what_dbt_reads_from_dot_env_is_masked_and_checked(job):
    model = "import os\ndef model(dbt, session):\n    return int(os.environ['DBT_ENV_SECRET_KEY'])"
    job.new_project({"models/talker.py": model}, "models: {+materialized: table}").drop_trigger()
    (job.folder / ".env").write_text("DBT_ENV_SECRET_KEY=hunter2")
    shown = job.run().expect("failed", 1).stdout
    assert ("'*****'" in shown, "hunter2" in shown) == (True, False)
    (job.folder / ".env").write_text("DBT_EMPTY=true")
    assert "no real data" in job.run().expect("refused", 2).finished["message"]


def test_plan_touches_neither_the_warehouse_nor_the_trigger(job):
    copy_shop(job).drop_trigger()
    plan = json.loads(job.run("plan", "--json", DBT_SELECT="stg_orders").stdout)
    assert [(node["unique_id"], node["reason"], node["parents"]) for node in plan["nodes"]] == [
        ("seed.shop.raw_orders", "upstream", []),
        ("model.shop.stg_orders", "selected", ["seed.shop.raw_orders"]),
    ]
    assert [short(entry["unique_id"]) for entry in plan["left_out"]] == ["t:assert_revenue", "t:rel_orders_products"]

    shown = job.run("plan", "--select", "history", "stg_orders", "--full-refresh").stdout
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert "model history selected, FULL REFRESH" in lines
    assert "model stg_feed upstream of history" in lines
    assert "test assert_revenue: it also needs revenue, outside this plan" in lines
    assert (job.trigger.exists(), job.database.exists(), job.store.exists()) == (True, False, False)


def test_no_part_of_a_secret_is_left_by_a_cut_or_in_a_stored_name(job):
    batches = f"incremental_strategy='microbatch', event_time='t', batch_size='year', begin='{date.today().year}-01-01'"
    job.new_project(
        {
            "models/long.sql": "select error(repeat('{{ var('DBT_ENV_SECRET_VAR') }}', 3000)) as id",
            "models/stage.sql": "{{ config(event_time='t') }} select now()::timestamp as t",
            "models/batched.sql": "{{ config(materialized='incremental', " + batches + ") }} from {{ ref('stage') }}",
        },
        "models: {+materialized: table}",
    )
    profile = job.project / "profiles.yml"
    profile.write_text(profile.read_text().replace("2}", """2, schema: "{{ env_var('DBT_ENV_SECRET_S') }}"}""", 1))
    run = job.run(DBT_ENV_SECRET_S="tenant_xyzzy", DBT_VARS=f"DBT_ENV_SECRET_VAR: AKIA{'h' * 997}").expect("failed", 1)
    assert run.statuses == {"long": "error", "stage": "success", "batched": "success"}
    assert [part for text in [run.stdout, *job.stored_texts()] for part in ("AKIA", "xyzzy") if part in text] == []
