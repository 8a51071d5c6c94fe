"""What a build really used decides whether it is current, modified or to be retried."""

import pytest

from tests.worker.tables import APPEND, TABLES, counts, models, ref, reused, source, sources, values, whys

OVERRIDE = """{% macro create_table_as(temporary, relation, compiled_code, language='sql') %}{% do kwargs.clear() %}
create table {{ relation }} as select * from ({{ compiled_code }}) where tenant = TENANT;{% endmacro %}"""
BATCH = "{{ run_started_at.strftime('%H%M%S%f') }}"


def top(*parents):
    return " ".join(f"-- {ref(each)}" for each in parents) + "\nselect 1 as tenant"


def test_a_macro_or_a_variable_with_a_computed_name_modifies_its_user_and_no_other(job):
    bodies = models(
        by_macro="select {{ context['rule_' ~ 'eu']() if execute }} as v",
        by_variable="select {{ env_var(this.name | upper, '0') }} as v",
        by_var="select {{ var('ra' ~ 'te', 0) }} as v",
        apart="select 0 as v {% if false %}{{ rule_eu() }} {{ var('rate') }}{% endif %}",
    )
    rule = "{%% macro rule_eu() %%}%d{%% endmacro %%}"
    job.new_project(bodies | {"macros/m.sql": rule % 1}, TABLES).run().expect("succeeded", 0)
    job.write({"macros/m.sql": rule % 2}).env |= {
        "DBT_SELECT": "state:modified+",
        "BY_VARIABLE": "3",
        "DBT_VARS": "rate: 4",
    }
    assert [set(job.run().expect("succeeded", 0).statuses) for _ in range(2)] == [
        {"by_macro", "by_variable", "by_var"},
        set(),
    ]
    assert values(job, "by_macro", "by_variable", "by_var") == [2, 3, 4]


def test_an_override_of_one_of_dbts_macros_counts_with_all_that_it_reads(job):
    job.new_project(models(a="select unnest([1, 2, 3]) as tenant", top=top("a")), TABLES).env["DBT_SELECT"] = "top"
    job.run().expect("succeeded", 0)
    job.write({"macros/m.sql": OVERRIDE.replace("TENANT", "{{ env_var('TENANT') }}")})
    assert [reused(job.run(TENANT=tenant).expect("succeeded", 0)) for tenant in (1, 2, 2)] == [set(), set(), {"a"}]
    assert values(job, "a") == [2]


@pytest.mark.thorough
def test_an_override_that_reads_a_table_is_never_taken_for_current(job):
    job.new_project(models(a="select unnest([1, 2]) as tenant", top=top("a")), TABLES).env["DBT_SELECT"] = "top"
    job.write({"macros/m.sql": OVERRIDE.replace("TENANT", "(from main.chosen)")})
    for tenant in (1, 2):
        job.rows(f"create or replace table chosen as select {tenant}")
        job.run().expect("succeeded", 0)
    assert values(job, "a") == [2]


def test_what_a_build_would_put_back_or_find_otherwise_makes_it_stale(job):
    job.rows("create table texts (s text); insert into texts values ('a'), ('A'); create macro vat(x) as x * 2")
    bodies = models(
        described="{{ config(persist_docs={'relation': true}) }} select 1 as id",
        indexed="{{ config(post_hook=after_commit('create index if not exists i on {{ this }} (id)')) }} select 1 id",
        collated="select distinct s from texts",
        priced="{{ config(materialized='view') }} select 1::decimal(10, 2) a, 1::numeric, 'c'::varchar(3), 1::float8",
        dated="select cast({{ dbt.current_timestamp() }} as date) as today",
        taxed="select vat(1) as y",
        top=top("described", "indexed", "collated", "priced", "dated", "taxed"),
    )
    tests = "models: [{name: described, description: kept}]\n"
    tests += "unit_tests: [{name: doubles, model: taxed, given: [], expect: {rows: [{y: 2}]}}]"
    job.new_project(bodies | {"models/s.yml": tests}, TABLES).env["DBT_SELECT"] = "top"
    job.run().expect("succeeded", 0)
    job.rows("drop index i; comment on table described is 'gone'; create or replace macro vat(x) as x * 3")
    job.rows("create or replace table texts (s text collate nocase); insert into texts values ('a'), ('A')")
    run = job.run().expect("failed", 1)
    assert (reused(run), run.statuses["u:doubles"], counts(job, "collated")) == ({"priced", "dated"}, "fail", [1])
    assert whys(run)["indexed"] == whys(run)["described"] == "a description, label or index of its table was changed"


def test_a_retry_forgives_only_what_a_slow_run_would_have_met(job):
    job.rows("create table inbox as select 1 as id; create table outside as select 1 as id")
    bodies = models(
        mended="select {{ env_var(this.name | upper) }} as v",
        loaded="{{ config(materialized='incremental', unique_key='id') }} from " + source("raw"),
        slow="from outside",
        tagged="select '{{ invocation_id }}' as batch",
        timed="{{ config(materialized='view') }} select " + BATCH + " as batch",
        timed_reader=f"select count(*) from {ref('timed')}, gate where batch = {BATCH}",
        only_tagged="select '{{ invocation_id }}' as batch",
        reader=f"select count(*) from {ref('tagged')}, gate where batch = '{{{{ invocation_id }}}}'",
    )
    hooks = 'on-run-start: ["create or replace table raw as from inbox", "delete from inbox"]\n'
    job.new_project(bodies | sources("raw"), TABLES + hooks).drop_trigger()
    job.run(MENDED=1).expect("failed", 1)
    job.rows("create table gate as select 1; insert into inbox values (2); insert into outside values (2)")
    assert reused(job.run(MENDED=2).expect("succeeded", 0)) == {"slow", "only_tagged"}
    assert (values(job, "mended", "reader", "timed_reader"), counts(job, "loaded")) == ([2, 1, 1], [2])


@pytest.mark.thorough
def test_a_finished_reader_that_is_built_again_finds_this_attempts_rows(job):
    reader = f"select count(*) from {ref('tagged')} where batch = '{{{{ invocation_id }}}}'"
    bodies = models(tagged="select '{{ invocation_id }}' as batch", reader=reader, late="from gate")
    job.new_project(bodies, TABLES).drop_trigger()
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1; drop table reader")
    job.run().expect("succeeded", 0)
    assert values(job, "reader") == [1]


@pytest.mark.thorough
def test_a_reader_does_not_look_in_vain_for_the_rows_that_an_earlier_attempt_appended(job):
    reader = f"from {ref('log')}, gate where batch = '{{{{ invocation_id }}}}'"
    job.new_project(models(log=APPEND + "select '{{ invocation_id }}' as batch", reader=reader), TABLES).drop_trigger()
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1")
    assert "reader looks for this attempt's" in job.run().expect("failed", 1).transcript
    assert counts(job, "log") == [1]


@pytest.mark.thorough
def test_a_query_whose_effects_are_unknown_drops_the_stamps_that_the_run_has_taken(job, bigquery):
    load = "{% do run_query('call ' ~ target.dataset ~ '.load()') if execute %} select id from {{ source('s', 'raw') }}"
    declared = "sources: [{name: s, schema: '{{ target.dataset }}', tables: [{name: raw}]}]"
    job.new_project(models(orders=load, top="select * from " + ref("orders")) | {"models/s.yml": declared}, TABLES)
    bigquery.rows("create schema {dataset}")
    bigquery.rows("create table {dataset}.raw as select 0 as id")
    call, body = f"call {bigquery.dataset}.load()", f"insert into {bigquery.dataset}.raw (id) values (1)"
    bigquery.rewrite = lambda sql: sql.replace(call, body)
    for _ in range(2):
        job.run(DBT_TARGET="cloud", DBT_SELECT="top").expect("succeeded", 0)
    assert bigquery.rows("select count(*) from {dataset}.top") == [("3",)]
