"""An ancestor that nobody named never loses or doubles rows."""

from importlib.metadata import version

import pytest

from runner.outcome import Refused
from runner.project.node import Repeat
from tests.worker.in_process import plan_of, with_parsed
from tests.worker.tables import TABLES, day, models, ref


def test_a_backfill_and_a_full_refresh_reach_only_what_is_named(job):
    batches = "materialized='incremental', incremental_strategy='microbatch', event_time='ts', batch_size='day'"
    config = f"{{{{ config({batches}, begin='{day(3)}') }}}}"
    flags = "{{ flags.FULL_REFRESH }}/{{ invocation_args_dict.get('full_refresh', False) }}"
    truncate = "{{ config(pre_hook='truncate ' ~ this if flags.FULL_REFRESH else []) }}"
    job.rows(f"create table events as select '{day(0)}'::timestamp - to_days(i::int) as ts from range(4) r(i)")
    job.new_project(
        {
            "models/s.yml": "sources: [{name: raw, schema: main, tables: [{name: events, config: {event_time: ts}}]}]",
            "models/history.sql": config + truncate + "select * from {{ source('raw', 'events') }}",
            "models/shared.sql": "{{ config(materialized='ephemeral') }} select '{{ flags.FULL_REFRESH }}' as inlined",
            "models/saw.sql": "{{ config(materialized='incremental', unique_key='own') }}"
            f"select '{flags}' as own, inlined from {{{{ ref('shared') }}}}",
            "models/report.sql": f"{config} select ts, '{flags}' as own, shared.inlined from {{{{ ref('history') }}}},"
            "{{ ref('saw') }}, {{ ref('shared') }} shared",
        },
        TABLES,
    )
    job.run().expect("succeeded", 0)
    job.rows(f"delete from events where ts < '{day(1)}'")
    window = ["--event-time-start", day(3), "--event-time-end", day(1)]
    job.run("build", "--model", "report", "--full-refresh", *window).expect("succeeded", 0)
    assert job.rows("select count(*) from history") == [(4,)]
    assert job.rows("from saw") == [("False/False", "False")]
    assert job.rows("select own, inlined from report") == [("True/True", "True")] * 2


def test_empty_leaves_an_ancestor_that_exists_and_builds_a_missing_one(job):
    snapshot = "{{ config(unique_key='id', strategy='check', check_cols='all', hard_deletes='invalidate') }}"
    job.rows("create table src as select * from range(2) r(id)")
    job.new_project(
        {
            "models/s.yml": "sources: [{name: raw, schema: main, tables: [{name: src}]}]",
            "models/stg.sql": "select * from {{ source('raw', 'src') }}",
            "models/log.sql": "{{ config(materialized='incremental') }} select * from {{ ref('stg') }}",
            "snapshots/hist.sql": f"{{% snapshot hist %}}{snapshot} from {{{{ ref('stg') }}}} {{% endsnapshot %}}",
            "models/fresh.sql": "select id from {{ ref('hist') }}",
            "models/mart.sql": "select id from {{ ref('fresh') }} union all from {{ ref('log') }}",
        },
        TABLES,
    )
    job.run(DBT_SELECT="hist log").expect("succeeded", 0)
    run = job.run("build", "-s", "mart", "--empty").expect("succeeded", 0)
    assert run.statuses == {"stg": "no-op", "log": "no-op", "hist": "no-op", "fresh": "success", "mart": "success"}
    tables = ["stg", "log", "hist where dbt_valid_to is null", "fresh", "mart"]
    assert [job.rows(f"select count(*) from {table}")[0][0] for table in tables] == [2, 2, 2, 0, 0]


WATERMARK = "{% if is_incremental() %} where id > WATERMARK {% endif %}"
# For each incremental model: its config, what follows `select 1 as id`, and whether it is a blind append.
INCREMENTALS = {
    "plain": ("", "", True),
    "keyed_append": ("incremental_strategy='append', unique_key='id'", "", True),
    "by_date": ("", "{% if is_incremental() %} where current_date > '2020-01-01' {% endif %}", True),
    "only_named": ("", ", 'from {{ this }}' as origin -- from {{ this }}", True),
    "granted": ("post_hook='grant select on {{ this }} to a'", "", True),
    "audited": ("post_hook='insert into audit select count(*) from {{ this }}'", "", True),
    "switched_off": ("", "{% if var('late', false) %} where id > (select max(id) from {{ this }}) {% endif %}", True),
    "hidden": ("", "from (with hidden as (select 1) select * from hidden)", True),
    "retained": ("post_hook='delete from {{ this }} where id < 0'", "", True),
    "numbered": ("", ", (select max(batch) + 1 from {{ this }}) as batch from src", True),
    "counted": ("", "{% if execute %}{{ log(run_query('select count(*) from ' ~ this)) }}{% endif %}", True),
    "controlled": (
        "post_hook='create or replace table marks as select max(id) as id from {{ this }}'",
        WATERMARK.replace("WATERMARK", "(select id from marks)"),
        False,
    ),
    "vouched_for": ("meta={'dbt_runner': {'safe_to_repeat': true}}", "", False),
    "disowned": ("unique_key='id', meta={'dbt_runner': {'safe_to_repeat': 'False'}}", "", True),
    "own_strategy": ("incremental_strategy='add'", "", True),
    "behind_ephemeral": ("", "where id > (from {{ ref('mark') }})", False),
    "keyed": ("unique_key='id'", "", False),
    "watermark": ("", WATERMARK.replace("WATERMARK", "(select max(id) from {{ this }})"), False),
    "spelled": ("", WATERMARK.replace("WATERMARK", "(select max(id) from {{ this.schema }}.spelled)"), False),
    "asked": ("", WATERMARK.replace("WATERMARK", "{{ newest(this) }}"), False),
    "asked_late": ("", ", {{ newest('x') }}" + WATERMARK.replace("WATERMARK", "(from {{ this }})"), False),
    "cleared": ("pre_hook='delete from {{ this }} where id = 1'", "", False),
    "cleared_at_start": ("", "", False),
}


def test_a_blind_append_is_added_only_by_name(job):
    files = {
        "macros/newest.sql": "{% macro newest(table) %}{% if execute %}"
        "{{ run_query('select max(id) from ' ~ table).columns[0].values()[0] + 0 }}{% endif %}{% endmacro %}"
    }
    files["models/mark.sql"] = "{{ config(materialized='ephemeral') }} select max(id) from main.behind_ephemeral"
    for name, (config, rest, _) in INCREMENTALS.items():
        files[f"models/{name}.sql"] = f"{{{{ config(materialized='incremental', {config}) }}}} select 1 as id {rest}"
        files[f"models/on_{name}.sql"] = f"select * from {{{{ ref('{name}') }}}}"
    job.new_project(files, "on-run-start: truncate table {{ target.schema }}.cleared_at_start")

    def check(build):
        assert {name: build.project.repeat_of(f"model.tiny.{name}") is Repeat.UNSAFE for name in INCREMENTALS} == {
            name: is_blind for name, (*_, is_blind) in INCREMENTALS.items()
        }
        with pytest.raises(Refused, match=r"needs plain.*add `plain` to the selection.*DBT_EXCLUDE='plain'"):
            plan_of(job, build.project, DBT_SELECT="on_plain")
        ways = [("on_watermark", ""), ("+on_plain", ""), ("on_plain plain", ""), ("on_plain", "plain")]
        return [len(plan_of(job, build.project, DBT_SELECT=s, DBT_EXCLUDE=x).nodes) for s, x in ways]

    assert with_parsed(job, check) == [2, 2, 2, 1]
    assert not job.database.exists()


RECENT = "from feed {{ 'where id > 87' if not flags.FULL_REFRESH }}"
KEYED = "{{ config(materialized='incremental', unique_key='id') }} "
BY_FLAG = "{{ 'table' if flags.FULL_REFRESH else 'incremental' }}"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("files", "settings"),
    [
        (models(base=RECENT), ""),
        (
            models(base=KEYED + "from feed {{ 'where id > 87' if is_incremental() }}"),
            "  tiny: {base: {+pre-hook: \"{{ 'truncate ' ~ this if is_incremental() }}\"}}",
        ),
        (models(base="from " + ref("a"), a="{{ config(materialized='ephemeral') }}" + RECENT), ""),
        (
            models(
                base="from feed limit {{ 90 if flags.FULL_REFRESH or not execute else run_query('select 3')[0][0] }}"
            ),
            "",
        ),
        (
            models(base="from feed where id > (select count(*) from mark)"),
            "  +pre-hook: \"{{ 'delete from mark' if flags.FULL_REFRESH }}\"",
        ),
        (models(base=KEYED + "from {{ ref('a' if flags.FULL_REFRESH else 'b') }}", a="from feed", b="from feed"), ""),
        (models(base="{{ config(unique_key='id') }} from feed"), f'  tiny: {{base: {{+materialized: "{BY_FLAG}"}}}}'),
        (
            models(base=KEYED + "from " + ref("a"), a="from feed where id > (select count(*) from mark)"),
            "on-run-start: \"{{ 'insert into mark values (1)' if flags.FULL_REFRESH }}\"",
        ),
    ],
    ids=[
        "recent rows",
        "one batch",
        "inlined",
        "after a query",
        "its own hook",
        "other parents",
        "a folder's config",
        "a hook that loads",
    ],
)
def test_a_full_refresh_is_refused_where_an_ancestor_cannot_be_spared(job, files, settings):
    job.rows("create table feed as select range as id from range(90); create table mark (id int)")
    job.new_project(files | models(top=KEYED + "from " + ref("base")), "models:\n  +materialized: table\n" + settings)
    assert "--exclude base" in job.run("build", "-s", "top", "--full-refresh").expect("refused", 2).finished["message"]
    job.run("build", "-s", "+top", "--full-refresh").expect("succeeded", 0)


@pytest.mark.thorough
def test_a_log_of_the_flag_stops_no_full_refresh(job):
    job.rows("create table feed as select 1 as id; create table log (is_refresh boolean)")
    log = '"insert into main.log values ({{ flags.FULL_REFRESH }})"'
    bodies = models(stage="from feed", base=KEYED + "from " + ref("stage"), top=KEYED + "from " + ref("base"))
    job.new_project(bodies, f"models: {{+pre-hook: {log}}}\non-run-start: {log}").run().expect("succeeded", 0)
    assert job.run("build", "-s", "top", "--full-refresh").expect("succeeded", 0).statuses["top"] == "success"


@pytest.mark.thorough
def test_a_full_refresh_gives_an_added_seed_its_new_columns(job):
    job.new_project(models(top="from " + ref("codes")) | {"seeds/codes.csv": "id\n1\n"})
    job.run("build", "-s", "top").expect("succeeded", 0)
    job.write({"seeds/codes.csv": "id,name\n1,one\n"}).run("build", "-s", "top", "-f").expect("succeeded", 0)
    assert job.rows("from top") == [(1, "one")]


@pytest.mark.thorough
@pytest.mark.skipif(version("dbt-core").startswith("1.10"), reason="it has no functions")
def test_a_function_that_exists_is_left_as_it_is_under_empty(job, bigquery):
    files = {
        "functions/rate.sql": f"(select count(*) from {ref('rates')})",
        "functions/s.yml": "functions: [{name: rate, returns: {data_type: int64}}]",
    }
    bodies = models(rates="select 1 as id", top="-- depends_on: {{ function('rate') }}\nselect 1 as id")
    job.new_project(bodies | files, TABLES).env |= {"DBT_TARGET": "cloud", "DBT_SELECT": "top"}
    assert job.run().expect("succeeded", 0).statuses["rate"] == "success"
    assert job.run("build", "--empty").expect("succeeded", 0).statuses["rate"] == "no-op"
