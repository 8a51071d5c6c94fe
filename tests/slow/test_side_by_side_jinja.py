"""Tables that a job reaches by its hooks or its Jinja, and not by a model's `ref`, are used in turn too."""

import json
import re
import threading

import pytest

from tests.rig.processes import wait_for
from tests.rig.server import error
from tests.worker.tables import TABLES, models

AFTER_GATE = "-- depends_on: {{ ref('gate') }}\n"
STAGE = "select '{{ var('region') }}' as region"
# No reading of the code can tell which table this is.
HIDDEN = "'egats' | reverse"
COPY = "create or replace table {{ target.schema }}.seen as select region from {{ ref('stage') }}"
MARKS = "sources: [{name: raw, schema: '{{ target.schema }}', tables: [{name: marks}]}]"


def overlap(
    job, bigquery, files, settings, first, second, ending=("succeeded", 0), set_up=lambda: None, must_pass=False
):
    """The first job stands at `gate` until the second has ended or, unless it `must_pass`, is waiting.

    Give the rows of `seen`.
    """
    job.new_project(
        {"models/gate.sql": "select 'is gate' as name", "models/apart.sql": "select 1 as id"}
        | {f"models/{name}": text for name, text in files.items()},
        "models:\n  +materialized: table\n" + settings,
    )
    bigquery.rows("create schema {dataset}")
    bigquery.rows("create table {dataset}.marks as select 'old' as region")
    set_up()
    reached, opened = threading.Event(), threading.Event()

    def gate(request, answer):
        if b"is gate" in request.body and not reached.is_set():
            if files is LATE_READER:
                bigquery.rows(OUTSIDE)
            reached.set()
            opened.wait(120)
        return answer()

    bigquery.fault = gate
    earlier = job.start(DBT_TARGET="cloud", DBT_SELECT=first, DBT_VARS="region: us")
    wait_for(reached.is_set)
    later = job.start(DBT_TARGET="cloud", DBT_SELECT=second, DBT_VARS="region: eu")
    wait_for(lambda: (later.events("lock") and not (ending[1] or must_pass)) or later.process.poll() is not None)
    opened.set()
    earlier.expect(*ending)
    later.expect("succeeded", 0)
    if ending[1]:
        return earlier.transcript
    return [region for (region,) in bigquery.rows("select region from {dataset}.seen order by 1")]


@pytest.mark.parametrize(
    "seen",
    [
        f"{{% set sql = 'select region from ' ~ target.schema ~ '.' ~ {HIDDEN} %}}"
        "select '{{ run_query(sql).rows[0][0] if execute }}' as region",
        f"{{% set found = adapter.get_relation(target.project, target.schema, {HIDDEN}) %}}"
        "select region from {{ found or source('raw', 'marks') }}",
    ],
    ids=["run_query", "get_relation"],
)
def test_a_question_of_jinja_waits_for_the_earlier_writer(job, bigquery, seen):
    files = {"stage.sql": AFTER_GATE + STAGE, "seen.sql": seen, "raw.yml": MARKS}
    assert overlap(job, bigquery, files, "", "stage", "seen") == ["us"]


ABOVE = {
    "stage.sql": STAGE,
    "middle.sql": "select 1 as id from {{ ref('stage') }}",
    "last.sql": "select 'is gate' as name from {{ ref('middle') }}",
}
READING = "-- depends_on: {{ ref('last') }}\nselect region, 'is reading' as s from {{ target.schema }}."
# It reads `stage` through a view that is no part of the project.
OUTSIDE = "create or replace view {dataset}.outside as select region from {dataset}.stage"
LATE_READER = ABOVE | {"seen.sql": READING + "outside"}


def test_an_ancestor_stays_claimed_for_a_node_that_computes_its_name(job, bigquery):
    files = ABOVE | {"seen.sql": READING + """{{ run_query("select reverse('egats')").rows[0][0] if execute }}"""}
    assert overlap(job, bigquery, files, "", "seen", "stage") == ["us"]


def test_a_late_reader_fails_if_a_later_run_has_rebuilt_its_table_with_other_values(job, bigquery):
    assert "another run has begun to rebuild" in overlap(job, bigquery, LATE_READER, "", "seen", "stage", ("failed", 1))


def test_a_late_reader_fails_if_its_table_loses_its_record_while_it_reads(job, bigquery):
    def lose_records(request, answer):
        if b"is gate" in request.body:
            bigquery.rows(OUTSIDE)
        for path in (job.store / "ledger").glob("*.json") if b"is reading" in request.body else ():
            if '"built"' in path.read_text():
                path.unlink()
        return answer()

    bigquery.fault = lose_records
    job.new_project({f"models/{name}": text for name, text in LATE_READER.items()}, "models: {+materialized: table}")
    run = job.run(DBT_TARGET="cloud", DBT_VARS="region: us").expect("failed", 1)
    assert (run.statuses["seen"], "another run has begun to rebuild" in run.transcript) == ("error", True)


def test_a_python_model_that_can_write_other_tables_shares_nothing(job, bigquery):
    code = "def model(dbt, session):\n    dbt.ref('gate').to_gbq('marks')\n    return dbt.ref('gate')"
    job.new_project({"models/gate.sql": "select 1 as id", "models/loads.py": code}, "models: {+materialized: table}")
    claims = []

    def note_claims(request, answer):
        if b"select 1 as id" in request.body:
            claims.extend(json.loads(path.read_text()) for path in (job.store / "leases").glob("*.json"))
            return error(400)
        return answer()

    bigquery.fault = note_claims
    job.run(DBT_TARGET="cloud").expect("failed", 1)
    assert claims[0]["claims"]["is_exclusive"]


def test_a_start_hook_waits_for_the_earlier_writer(job, bigquery):
    hook = f"""on-run-start: "{{% if var('region') == 'eu' %}}{COPY}{{% endif %}}" """
    assert overlap(job, bigquery, {"stage.sql": AFTER_GATE + STAGE}, hook, "stage", "apart") == ["us"]


def test_a_later_writer_waits_for_an_end_hook(job, bigquery):
    hook = f"""on-run-end: "{{% if var('region') == 'us' %}}{COPY}{{% endif %}}" """
    assert overlap(job, bigquery, {"stage.sql": STAGE}, hook, "stage gate", "stage") == ["us"]


def test_a_later_reader_waits_for_what_an_end_hook_writes_only_once_there_are_results(job, bigquery):
    insert = "insert into {{ source('raw', 'marks') }} (region) values ('us')"
    hook = f"""on-run-end: "{{% if results and var('region') == 'us' %}}{insert}{{% endif %}}" """
    files = {"seen.sql": "select region from {{ source('raw', 'marks') }}", "raw.yml": MARKS}
    assert overlap(job, bigquery, files, hook, "gate", "seen") == ["old", "us"]


def test_a_later_writer_waits_for_a_table_that_an_ephemeral_model_names(job, bigquery):
    files = {
        "marks.sql": STAGE,
        "inner.sql": "{{ config(materialized='ephemeral') }} select region from {{ target.schema }}.marks",
        "seen.sql": AFTER_GATE + "select region from {{ ref('inner') }}",
    }
    assert overlap(job, bigquery, files, "", "seen", "marks") == ["old"]


def test_jinja_that_writes_waits_for_the_earlier_reader(job, bigquery):
    files = {
        "raw.yml": MARKS,
        "seen.sql": AFTER_GATE + "select region from {{ source('raw', 'marks') }}",
        "writer.sql": "{% do run_query('insert into ' ~ source('raw', 'marks') ~ ' (region) select null') %} select 1",
    }
    assert overlap(job, bigquery, files, "", "seen", "writer") == ["old"]


PARAMS = "create or replace table {{ target.schema }}.params as " + STAGE
AUDIT = "{{ source('raw', 'marks') }}"


@pytest.mark.parametrize(
    "hook",
    [
        PARAMS,
        "{% set one = run_query('select 1').rows[0][0] + 0 %}" + PARAMS,
        "create table if not exists {{ target.schema }}.params (region string); "
        "insert into {{ target.schema }}.params " + STAGE,
        "insert into {{ target.schema }}.marks select 'a'; {% set name = target.schema ~ '.params' %}"
        "{% if selected_resources %}create or replace table {{ name }} as " + STAGE + "{% endif %}",
        "create or replace table {{ target.schema }}.other as select 1 as id; "
        "{% for id in selected_resources[:1] %}create or replace table {{ target.schema }}.{{ 'smarap' | reverse }} as "
        + STAGE
        + "{% endfor %}",
        "{% set table = api.Relation.create(database=target.project, schema=target.schema, identifier='params') %}"
        "{% set sql %}" + STAGE + "{% endset %}{{ create_table_as(false, table, sql) }}",
        "{% set name = 'params' %}create table if not exists {{ target.schema }}.{{ name }} (region string); "
        "{% set one = run_query('select 1').rows[0][0] + 0 %}insert into {{ target.schema }}.{{ name }} " + STAGE,
    ],
    ids=[
        "replaced",
        "after a query",
        "added to",
        "in a branch",
        "in a loop over the nodes",
        "by a macro of dbt's",
        "a log",
    ],
)
def test_a_job_builds_with_the_parameters_that_its_own_hook_wrote(job, bigquery, hook):
    files = {"seen.sql": AFTER_GATE + "select region from {{ target.schema }}.params"}
    settings = f'on-run-start: "{{% if execute %}}{hook}{{% endif %}}"'
    assert overlap(job, bigquery, files, settings, "seen", "apart") == ["us"]


WRITES_PARAMS = {
    "after a query": "{% if execute %}{% set one = run_query('select 1').rows[0][0] + 0 %}"
    "{% call statement() %}" + PARAMS + "{% endcall %}{% endif %}",
    "on its first build": "{{ config(materialized='incremental', unique_key='id', pre_hook='{{ at_first() }}') }}",
    "by its materialization": "{{ config(materialized='with_params') }}",
}
MACROS = f"""
{{% macro at_first() %}}{{% if not is_incremental() %}}{PARAMS}{{% endif %}}{{% endmacro %}}
{{% materialization with_params, default %}}
{{% call statement('params') %}}{PARAMS}{{% endcall %}}
{{% call statement('main') %}}create or replace table {{{{ this }}}} as {{{{ sql }}}}{{% endcall %}}
{{{{ return({{'relations': []}}) }}}}
{{% endmaterialization %}}
"""


@pytest.mark.parametrize("way", WRITES_PARAMS)
def test_a_job_builds_with_the_parameters_that_its_own_model_wrote(job, bigquery, way):
    files = dict.fromkeys(["first.sql", "second.sql"], WRITES_PARAMS[way] + " select 1 as id") | {
        "../macros/m.sql": MACROS,
        "gate.sql": "select 'is gate' as name from {{ ref('first') }}",
        "seen.sql": AFTER_GATE + "select region from {{ target.schema }}.params",
    }
    assert overlap(job, bigquery, files, "", "seen", "second") == ["us"]


def test_a_job_that_reads_its_own_entry_in_a_log_adds_it_in_turn(job, bigquery):
    note = "insert into {{ target.schema }}.marks (region) values ('{{ var('region') }}')"
    files = {
        "noted.sql": "select 1 as id",
        "gate.sql": "select 'is gate' as name",
        "seen.sql": "select region from {{ target.schema }}.marks, {{ ref('noted') }}",
    }
    settings = f'  tiny: {{gate: {{+post-hook: "{note}"}}, noted: {{+post-hook: "{note}"}}}}'
    overlap(job, bigquery, files, settings, "gate", "seen")
    sent = [sql for sql in bigquery.queries if "insert into" in sql]
    assert ["'us'" in sql for sql in sent] == [True, False]


def test_a_hook_waits_for_an_earlier_reader_of_a_table_that_the_project_does_not_know(job, bigquery):
    files = {
        "seen.sql": AFTER_GATE + "select region from (select 1) as one, {{ target.schema }}.{{ 'skram' | reverse }}"
    }
    change = (
        "{% if var('region') == 'eu' %}create or replace table {{ target.schema }}.marks as " + STAGE + "{% endif %}"
    )
    assert overlap(job, bigquery, files, f'on-run-start: "{change}"', "seen", "apart") == ["old"]


@pytest.mark.parametrize("log", [AUDIT, "{{ target.schema }}.marks"], ids=["a source", "by name"])
def test_an_audit_log_does_not_make_jobs_take_turns(job, bigquery, log):
    note = f"insert into {log} (region) values ('{{{{ var('region') }}}}')"
    settings = f'  +post-hook: "{note}"\non-run-start: "{note}"\non-run-end: "{note}"'
    files = {"seen.sql": "select 'done' as region from {{ ref('gate') }}", "raw.yml": MARKS if log == AUDIT else ""}
    overlap(job, bigquery, files, settings, "seen", "apart")
    assert ([run.events("lock") for run in job._runs], bigquery.rows("select count(*) from {dataset}.marks")) == (
        [[], []],
        [("8",)],
    )


def test_a_log_of_parameters_is_claimed_through_a_view_outside_the_project(job, bigquery):
    def with_view():
        bigquery.rows("create view {dataset}.latest as select region from {dataset}.marks where region != 'old'")

    hook = json.dumps("insert into {{ target.schema }}.marks " + STAGE)
    files = {"seen.sql": AFTER_GATE + "select region from {{ target.schema }}.latest"}
    assert overlap(job, bigquery, files, f"on-run-start: {hook}", "seen", "apart", set_up=with_view) == ["us"]


def test_an_end_hook_claims_the_model_behind_a_view_outside_the_project(job, bigquery):
    def with_view():
        bigquery.rows("create table {dataset}.stage as select 'old' as region")
        bigquery.rows(OUTSIDE)

    copy = "create or replace table {{ target.schema }}.seen as select region from {{ target.schema }}.outside"
    hook = f"""on-run-end: "{{% if var('region') == 'us' %}}{copy}{{% endif %}}" """
    assert overlap(job, bigquery, {"stage.sql": STAGE}, hook, "stage gate", "stage", set_up=with_view) == ["us"]


def test_a_source_that_a_hook_holds_in_a_variable_is_claimed(job, bigquery):
    hook = (
        "{% set log = source('raw', 'marks') %}{% if execute %}{% set one = run_query('select 1').rows[0][0] + 0 %}"
        "insert into {{ log }} " + STAGE + "{% endif %}"
    )
    files = {
        "raw.yml": MARKS,
        "seen.sql": AFTER_GATE + f"select region from {AUDIT}",
        "other.sql": f"select * from {AUDIT}",
    }
    assert overlap(job, bigquery, files, f"on-run-start: {json.dumps(hook)}", "seen", "other") == ["old", "us"]


@pytest.mark.parametrize(
    "hook",
    [
        "{% set name = run_query(\"select reverse('skram')\").rows[0][0] %}"
        "create or replace table {{ target.schema }}.{{ name }} as " + STAGE,
        "{% set marks = source('raw', 'marks') %}{% for r in results if r.adapter_response %}"
        "create or replace table {{ marks }} as " + STAGE + ";{% endfor %}",
    ],
    ids=["from a query", "for a real result"],
)
def test_a_later_reader_waits_for_an_end_hook_that_may_rewrite_any_table(job, bigquery, hook):
    settings = "on-run-end: " + json.dumps(f"{{% if execute and var('region') == 'us' %}}{hook}{{% endif %}}")
    files = {"seen.sql": f"select region from {AUDIT}", "raw.yml": MARKS}
    assert overlap(job, bigquery, files, settings, "gate", "seen") == ["us"]


def test_a_reader_of_a_wildcard_waits_for_the_hook_that_writes_a_shard(job, bigquery):
    hook = json.dumps("create or replace table {{ target.schema }}.shard_1 as " + STAGE)
    files = {
        "raw.yml": MARKS.replace("{name: marks}", "{name: shards, identifier: 'shard_*'}"),
        # The emulator cannot query a wildcard.
        "seen.sql": "-- depends_on: {{ source('raw', 'shards') }}\n" + STAGE,
    }
    overlap(job, bigquery, files, f"  tiny: {{gate: {{+post-hook: {hook}}}}}", "gate", "seen")
    assert "shard_*" in str(job._runs[-1].events("lock"))


def test_a_log_of_results_by_a_computed_name_does_not_make_jobs_take_turns(job, bigquery):
    hook = (
        "{% set log = adapter.get_relation(target.project, target.schema, 'marks') %}{% for r in results if log %}"
        "insert into {{ log }} (region) values ('{{ r.timing[1].completed_at.year }}');{% endfor %}"
    )
    files = {"seen.sql": "select 'done' as region from {{ ref('gate') }}"}
    overlap(job, bigquery, files, f"on-run-end: {json.dumps(hook)}", "seen", "apart")
    assert [run.events("lock") for run in job._runs] == [[], []]


def test_an_end_hook_keeps_the_runs_tables_if_it_reads_one_by_a_name_from_a_query(job, bigquery):
    hook = (
        "{% if execute and var('region') == 'us' %}{% set name = run_query(\"select reverse('egats')\").rows[0][0] %}"
        "insert into {{ target.schema }}.seen select region from {{ target.schema }}.{{ name }}{% endif %}"
    )
    files = {"stage.sql": STAGE, "gate.sql": "-- depends_on: {{ ref('apart') }}\nselect 'is gate' as name"}

    def with_log():
        bigquery.rows("create table {dataset}.seen (region string)")

    settings = f"on-run-end: {json.dumps(hook)}"
    assert overlap(job, bigquery, files, settings, "stage gate", "stage", set_up=with_log) == ["us"]


def test_an_insert_that_the_rehearsal_sees_does_not_excuse_one_that_it_misses(job, bigquery):
    macro = """{% macro announce() %}
      {% do run_query("insert into " ~ target.schema ~ ".audit values ('x')") %}
      {% for row in run_query("select 'skram' as name") or [] %}
        {% set log = target.schema ~ '.' ~ row[0] | reverse %}
        {% do run_query("insert into " ~ log ~ " values ('" ~ var('region') ~ "')") %}
      {% endfor %}
    {% endmacro %}"""
    seen = AFTER_GATE + "select region from {{ target.schema }}.marks where region != 'old'"

    def with_audit():
        bigquery.rows("create table {dataset}.audit (note string)")

    files, hook = {"seen.sql": seen, "../macros/m.sql": macro}, 'on-run-start: "{{ announce() }}"'
    assert overlap(job, bigquery, files, hook, "seen", "apart", set_up=with_audit) == ["us"]


def test_a_log_that_a_model_adds_to_and_reads_through_an_outside_view_is_claimed_in_every_run(job, bigquery):
    def with_view():
        bigquery.rows("create view {dataset}.latest as select region from {dataset}.marks where region != 'old'")
        job.run(DBT_TARGET="cloud", DBT_SELECT="seen", DBT_VARS="region: us").expect("succeeded", 0)
        bigquery.rows("create or replace table {dataset}.marks as select 'old' as region")

    note = json.dumps("insert into {{ target.schema }}.marks " + STAGE)
    hook = f"{{{{ config(pre_hook={note}) }}}}"
    reading = "select region, 'is gate' as name from {{ target.schema }}.latest"
    files = {"seen.sql": hook + reading, "second.sql": hook + "select 1 as id"}
    assert overlap(job, bigquery, files, "", "seen", "second", set_up=with_view) == ["us"]


def test_a_start_hook_whose_sql_stands_in_yaml_claims_its_table(job, bigquery):
    sql = "create or replace table SCHEMA.params as select 'REGION' as region"
    macro = """{% macro set_up() %}{% if execute %}{% for each in graph.sources.values() %}
      {{ each.meta.sql | replace('SCHEMA', target.schema) | replace('REGION', var('region')) }}
    {% endfor %}{% endif %}{% endmacro %}"""
    files = {
        "seen.sql": AFTER_GATE + "select region from {{ target.schema }}.params",
        "raw.yml": json.dumps({"sources": [{"name": "raw", "tables": [{"name": "any", "meta": {"sql": sql}}]}]}),
        "../macros/m.sql": macro,
    }
    assert overlap(job, bigquery, files, 'on-run-start: "{{ set_up() }}"', "seen", "apart") == ["us"]


def test_a_hook_that_drops_a_dataset_through_the_adapter_waits_for_its_readers(job, bigquery):
    relation = "api.Relation.create(database=target.project, schema=target.schema ~ '_tmp')"
    hook = json.dumps(f"{{% do adapter.drop_schema({relation}) if execute %}}")
    files = {
        "work.sql": "{{ config(schema='tmp') }} " + STAGE,
        "gate.sql": "select 'is gate' as name from {{ ref('work') }}",
        "seen.sql": AFTER_GATE + "select region from {{ ref('work') }}",
    }
    assert overlap(job, bigquery, files, f"on-run-end: {hook}", "seen", "apart") == ["us"]


def test_a_reader_of_a_trained_model_holds_off_the_hook_that_trains_it(job, bigquery):
    def as_table(sql):
        """The emulator has no BigQuery ML."""
        return re.sub(r"ml.centroids\(model (\S+?)\)", r"\1", sql.replace("replace model", "replace table"))

    bigquery.rewrite = as_table
    trains = (
        "{{ config(post_hook='create or replace model {{ target.schema }}.segments as select * from {{ this }}') }}"
    )
    files = dict.fromkeys(["first.sql", "second.sql"], trains + STAGE) | {
        "gate.sql": "select 'is gate' as name from {{ ref('first') }}",
        "seen.sql": AFTER_GATE + "select region from ml.centroids(model {{ target.schema }}.segments)",
    }
    assert overlap(job, bigquery, files, "", "seen", "second") == ["us"]


def test_a_shared_function_that_goes_by_the_target_stays_claimed(job, bigquery):
    hook = json.dumps("create or replace function shared.region() as ('{{ target.dataset }}')")
    bigquery.rewrite = lambda sql: "select 1" if "replace function" in sql else sql
    overlap(job, bigquery, {"seen.sql": AFTER_GATE + STAGE}, f"on-run-start: {hook}", "seen", "apart")
    assert "shared.region" in str(job._runs[-1].events("lock"))


def test_a_shared_watermark_is_free_once_its_hook_has_run(job, bigquery):
    hook = "{{ config(post_hook='create or replace table {{ target.schema }}.marks as select * from {{ this }}') }}"
    files = dict.fromkeys(["first.sql", "second.sql"], hook + STAGE) | {
        "seen.sql": "select region, 'is gate' as name from {{ ref('first') }}"
    }
    assert overlap(job, bigquery, files, "", "seen", "second", must_pass=True) == ["us"]


@pytest.mark.parametrize("name", ["`{{ target.schema }}`.`params_*`", "{{ target.schema }}.over_params"])
def test_what_a_hook_leaves_stays_claimed_for_a_child_that_reads_it_by_another_name(job, bigquery, name):
    # The emulator cannot query a wildcard.
    bigquery.rewrite = lambda sql: sql.replace("params_*", "params_1")
    table = "create or replace table {{ target.schema }}.params_1 as select * from {{ this }}"
    view = "create or replace view {{ target.schema }}.over_params as select * from {{ target.schema }}.params_1"
    hook = f"{{{{ config(post_hook={[table, view] if 'over' in name else [table]}) }}}}"
    files = dict.fromkeys(["first.sql", "second.sql"], hook + STAGE) | {
        "gate.sql": "select 'is gate' as name from {{ ref('first') }}",
        "seen.sql": AFTER_GATE + "select region from " + name,
        "second.sql": f"{{{{ config(post_hook={[table]}) }}}}" + STAGE,
    }
    assert overlap(job, bigquery, files, "", "seen", "second") == ["us"]


def test_a_log_that_a_hook_begins_stays_claimed_for_a_child_that_lists_the_dataset(job, bigquery):
    log = "{{ target.schema }}.params_1"
    hooks = [
        f"create table if not exists {log} (region string)",
        f"insert into {log} select region from {{{{ this }}}}",
    ]
    listed = "adapter.list_relations_without_caching(this.without_identifier()) if execute else []"
    files = dict.fromkeys(["first.sql", "second.sql"], f"{{{{ config(post_hook={hooks}) }}}}" + STAGE) | {
        "gate.sql": "select 'is gate' as name from {{ ref('first') }}",
        "seen.sql": AFTER_GATE + f"{{% for each in ({listed}) if each.identifier[0] == 'p' %}}"
        "select region from {{ each }} {% endfor %}",
    }
    assert overlap(job, bigquery, files, "", "seen", "second") == ["us"]


@pytest.mark.parametrize("is_hook", [False, True])
def test_a_table_stays_claimed_for_the_reader_of_a_materialized_view_over_it(job, bigquery, is_hook):
    # BigQuery answers from such a view as from the present rows of its table.
    made = re.compile(r"(?is)create materialized view if not exists\s+(\S+).*?\bas\s")
    bigquery.rewrite = lambda sql: made.sub(r"create view \1 as ", sql)
    files = {
        "stage.sql": STAGE,
        "over.sql": "{{ config(materialized='materialized_view') }} select region from {{ ref('stage') }}",
        "gate.sql": "select 'is gate' as name from {{ ref('over') }}",
    }
    read = "select region from {{ ref('over') }}"
    copy = "create table {{ target.schema }}.seen as " + read
    hook = f"""on-run-end: "{{% if var('region') == 'us' %}}{copy}{{% endif %}}" """
    files |= {} if is_hook else {"seen.sql": AFTER_GATE + read}
    assert overlap(job, bigquery, files, hook * is_hook, "gate" if is_hook else "seen", "stage") == ["us"]


def test_a_stop_that_an_earlier_run_empties_meanwhile_is_not_read(job, bigquery):
    files = {
        "gate": "select 'is gate' as name",
        "stage": AFTER_GATE + "select region from {{ source('raw', 'marks') }}",
        "seen": "select region from {{ ref('stage') }}",
    }
    job.new_project(models(**files) | {"models/raw.yml": MARKS}, TABLES).env["DBT_TARGET"] = "cloud"
    bigquery.rows("create schema {dataset}")
    bigquery.rows("create table {dataset}.marks as select 'old' as region")
    job.run().expect("succeeded", 0)
    reached, opened = threading.Event(), threading.Event()

    def gate(request, answer):
        if b"is gate" in request.body:
            reached.set()
            opened.wait(120)
        return answer()

    bigquery.fault = gate
    earlier = job.start("build", "--select", "gate", "stage", "--empty")
    wait_for(reached.is_set)
    job.env |= {"DBT_SELECT": "seen", "DBT_RUNNER_UPSTREAM_STOP": "stage"}
    later = job.start()
    wait_for(lambda: later.events("lock"))
    opened.set()
    earlier.expect("succeeded", 0)
    assert "at the boundary" in later.expect("failed", 1).transcript
    job.run().expect("succeeded", 0)
    assert bigquery.rows("select region from {dataset}.seen") == [("old",)]
