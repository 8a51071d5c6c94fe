"""One request reuses what another built, when the ledger and the warehouse show that it is current."""

from tests.worker.tables import TABLES, models, ref, reused, source, sources, values, whys


def test_only_what_is_out_of_date_is_built_and_each_says_why(job):
    job.rows("create table a as select 1 as v; create table b as select 1 as v")
    patient = "models: [{name: patient, config: {freshness: {build_after: {count: 1, period: day}}}}]"
    view = "{{ config(materialized='view') }} "
    ancestors = models(
        inner=view + f"select v from {source('a')}",
        outer=view + f"select v from {ref('inner')}",
        on_views=f"select v from {ref('outer')}",
        still=f"select v from {source('b')}",
        unnamed="select v from a",
        patient=f"select v from {source('a')}",
        ticking=view + "select epoch_us(now()) as v",
        on_clock=f"select v from {ref('ticking')}",
        audited=f"select v, now() as built_at, '{{{{ invocation_id }}}}' as built_by from {source('b')}",
        edited="select 1 as v",
    )
    reads = " union all ".join(f"select v from {ref(path[7:-4])}" for path in ancestors)
    tests = {"tests/is_positive.sql": f"from {ref('still')} where v < 0"}
    job.new_project(sources(*"ab") | ancestors | models(mart=reads) | tests | {"models/p.yml": patient}, TABLES)
    job.env |= {"DBT_SELECT": "mart", "DBT_RUNNER_AUDIT_COLUMNS": "built_at built_by"}
    assert not reused(job.run().expect("succeeded", 0))
    audited, ticked = job.rows("from audited"), values(job, "on_clock")

    job.rows("update a set v = 2")
    second = job.write(models(edited="select 2 as v")).run().expect("succeeded", 0)
    assert reused(second) == {"inner", "outer", "ticking", "still", "t:is_positive", "patient", "audited"}
    why = whys(second)
    assert "ticking" in why.pop("on_clock")
    assert why == {
        "on_views": "main.a changed",
        "unnamed": "main.a changed",
        "edited": "its code or settings changed",
        "mart": "the selection names it",
    }
    assert values(job, "on_views", "unnamed", "edited", "patient") == [2, 2, 2, 1]
    assert (job.rows("from audited"), values(job, "on_clock") > ticked) == (audited, True)

    # A trigger announces data, for which nothing waits.
    job.drop_trigger()
    named = {"DBT_SELECT": "still patient audited", "DBT_RUNNER_AUDIT_COLUMNS": None}
    assert reused(job.run(DBT_RUNNER_REUSE="all", **named).expect("succeeded", 0)) == {"still", "t:is_positive"}
    assert (values(job, "patient"), job.rows("from audited") != audited) == ([2], True)

    job.drop_trigger()
    assert set(whys(job.run(DBT_RUNNER_REUSE="none").expect("succeeded", 0)).values()) == {"DBT_RUNNER_REUSE is none"}


def test_a_seed_behind_a_source_is_loaded_unless_something_else_wrote_its_table(job):
    reader = models(total=f"select rates.v + fees.v from {source('rates')}, {source('fees')}")
    job.new_project(sources("rates", "fees") | reader | {"seeds/rates.csv": "v\n1", "seeds/fees.csv": "v\n10"}, TABLES)
    job.env["DBT_SELECT"] = "total"
    job.run().expect("succeeded", 0)
    assert values(job, "total") == [11]

    job.rows("update fees set v = 50")
    run = job.write({"seeds/rates.csv": "v\n2", "seeds/fees.csv": "v\n20"}).run().expect("succeeded", 0)
    assert values(job, "total") == [52]
    assert "fees is a seed and a source" in run.transcript


def test_a_completed_run_key_appends_nothing_again_but_follows_its_sources_and_serves_a_new_trigger(job):
    job.rows("create table src as select 1 as v")
    log = "{{ config(materialized='incremental') }} select 1 as v"
    job.new_project(models(copy="from src", apart="select random()", log=log), TABLES).drop_trigger()
    job.env["DBT_RUNNER_RUN_KEY"] = "nightly"
    job.run().expect("succeeded", 0)

    job.rows("update src set v = 2")
    assert reused(job.run().expect("succeeded", 0)) == {"apart", "log"}
    assert values(job, "copy", "log") == [2, 1]

    run = job.run(DBT_VARS="{day: 2}", DBT_RUNNER_TRIGGER="").expect("failed", 1)
    assert "for this run key with other vars" in run.transcript
    assert job.rows("from log") == [(1,)]

    job.rows("update src set v = 3")
    job.drop_trigger()
    job.run().expect("succeeded", 0)
    assert (values(job, "copy"), job.rows("from log"), job.trigger.exists()) == ([3], [(1,), (1,)], False)


def test_what_an_ephemeral_model_queries_is_an_input_of_each_reader(job):
    job.rows("create table src as select 1 as v")
    asked = "select {{ run_query('select max(v) from src').columns[0].values()[0] if execute else 0 }} as v"
    readers = {name: f"from {ref('asked')}" for name in ("one", "two")}
    job.new_project(models(asked="{{ config(materialized='ephemeral') }}" + asked, **readers), TABLES)
    job.env |= {"DBT_RUNNER_RUN_KEY": "nightly", "DBT_RUNNER_TRIGGER": ""}
    job.run().expect("succeeded", 0)

    job.rows("update src set v = 2")
    job.run().expect("succeeded", 0)
    assert values(job, "one", "two") == [2, 2]


def test_a_macro_that_hides_a_built_in_function_is_not_taken_for_it(job):
    job.new_project(models(period="select quarter(1) as q", top="from " + ref("period")), TABLES)
    for value in (1, 2):
        job.rows(f"create or replace macro quarter(d) as {value}")
        job.run(DBT_SELECT="top").expect("succeeded", 0)
    assert job.rows("from top") == [(2,)]
