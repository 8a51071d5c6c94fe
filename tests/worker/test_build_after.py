"""`build_after` keeps a table only where a later build is sure to catch up."""

import json

import pytest

from tests.planning.hourly_job import DAILY, SNAPSHOT, with_hourly_job
from tests.worker.tables import APPEND, MERGES, counts, daily_batches, models, ref, reused, source, sources, whys


@pytest.fixture
def job(job):
    return with_hourly_job(job)


LAGS = "freshness={'build_after': {'count': 24, 'period': 'hour'}}"


def test_build_after_holds_a_snapshot_back_but_keeps_no_table_whose_test_failed(job):
    job.rows("update feed set v = null")
    job.write({"snapshots/s.sql": SNAPSHOT % LAGS} | models(mart=f"{{{{ config({LAGS}) }}}} from feed"))
    job.env["DBT_RUNNER_UPSTREAM_STOP"] = ""
    job.run().expect("failed", 1)
    job.rows("update feed set v = 11")
    mended = job.run(DBT_SELECT="hourly stage", DBT_EXCLUDE="test_name:relationships").expect("succeeded", 0)
    assert (job.rows("from hourly"), "mart" in whys(mended)) == ([(11,)], True)
    job.rows("update feed set v = 12")
    later = job.run(DBT_SELECT="hourly stage", DBT_EXCLUDE="test_name:relationships")
    assert ({"mart", "nightly"} - reused(later.expect("succeeded", 0)), counts(job, "nightly")) == (set(), [1])


@pytest.mark.thorough
def test_an_end_hook_does_not_take_a_lagging_table_for_loaded(job):
    job.rows("create table loaded (name text)")
    hook = "{% for r in results if r.status == 'success' %}insert into loaded values ('{{ r.node.name }}');{% endfor %}"
    with_end_hook(job, hook)
    job.write(models(quick=f"{{{{ config({LAGS}) }}}} from feed")).run().expect("succeeded", 0)
    job.rows("insert into feed values (2, 20)")
    assert "quick" in reused(job.run().expect("succeeded", 0))
    assert counts(job, "loaded where name = 'quick'") == [1]


KEEPS = f"{{{{ config({LAGS}, materialized='incremental', unique_key='id') }}}} from {source('feed')}"
ASKED = """{% if execute %}delete from {{ run_query("select reverse('deef')").rows[0][0] }}{% endif %}"""


def with_end_hook(job, hook):
    settings = (job.project / "dbt_project.yml").read_text()
    return job.write({"dbt_project.yml": f"{settings}\non-run-end: {json.dumps(hook)}"})


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("end_hook", "post_hook"),
    [("delete from feed", ""), (ASKED, ""), ("{% if results %}delete from feed{% endif %}", ""), ("", "from feed")],
    ids=["at the end", "by a name from a query", "if there are results", "after a model below"],
)
def test_no_table_lags_behind_rows_that_a_hook_clears(job, end_hook, post_hook):
    below = f"{{{{ config(post_hook='{post_hook and 'delete ' + post_hook}') }}}} from {ref('quick')}"
    with_end_hook(job, end_hook).write(models(quick=KEEPS, below=below) | sources("feed")).env["DBT_SELECT"] = "below"
    job.run().expect("succeeded", 0)
    job.rows("insert into feed values (2, 20)")
    job.run().expect("succeeded", 0)
    assert counts(job, "quick", "feed") == [2, 0]


@pytest.mark.thorough
def test_a_packages_end_hook_may_keep_its_own_tables_but_not_clear_rows_that_were_passed_over(job):
    macro = "{%% macro tidy() %%}%s{%% endmacro %%}"
    own = ASKED.replace("deef", "sgol")
    package = {"dbt_packages/watch/dbt_project.yml": "name: watch\non-run-end: '{{ watch.tidy() }}'"}
    package["packages.yml"] = "packages: [{local: dbt_packages/watch}]"
    job.write(models(quick=KEEPS) | sources("feed") | package | {"dbt_packages/watch/macros/m.sql": macro % own})
    job.rows("create table logs (id int)")
    job.run().expect("succeeded", 0)
    job.rows("insert into feed values (2, 20)")
    assert "quick" in reused(job.run().expect("succeeded", 0))

    run = job.write({"dbt_packages/watch/macros/m.sql": macro % ASKED}).run().expect("failed", 1)
    assert ("about to rewrite main.feed" in run.transcript, counts(job, "quick", "feed")) == (True, [1, 2])
    with_end_hook(job, "-- {{ source('raw', 'feed') }}").run().expect("succeeded", 0)
    assert counts(job, "quick", "feed") == [2, 0]


@pytest.mark.thorough
def test_no_table_lags_above_a_blind_append(job):
    job.write(models(quick=f"{{{{ config({LAGS}) }}}} from feed", log=APPEND + "from " + ref("quick")))
    for _ in range(2):
        job.run(DBT_SELECT="log").expect("succeeded", 0)
        job.rows("update feed set id = id + 1")
    assert job.rows("select id from log order by 1") == [(1,), (2,)]


NEW = "{% if is_incremental() %} and id > (select max(id) from {{ this }}) {% endif %}"


@pytest.mark.thorough
@pytest.mark.parametrize("last", ["fact", "between"])
def test_no_table_lags_above_an_incremental_model_of_any_job(job, last):
    fact = f"{MERGES}select id from {ref('between')} where true {NEW}"
    bodies = models(quick=f"{{{{ config({LAGS}) }}}} from feed", between="from " + ref("quick"), fact=fact)
    job.write(bodies).env["DBT_SELECT"] = last
    job.run().expect("succeeded", 0)
    job.rows("insert into feed values (2, 20)")
    job.run().expect("succeeded", 0)
    assert counts(job, last) == [2]


@pytest.mark.thorough
@pytest.mark.parametrize(("read", "rows"), [("main.between", 2), ("(select id, 1 as quick from feed)", 1)])
def test_no_table_lags_above_an_incremental_model_that_reads_it_by_name(job, read, rows):
    fact = MERGES + f"select id from {read} where true " + NEW
    job.write(models(quick=f"{{{{ config({LAGS}) }}}} from feed", between="from " + ref("quick"), fact=fact))
    for selection in ("between", "fact"):
        job.run(DBT_SELECT=selection).expect("succeeded", 0)
    job.rows("insert into feed values (2, 20)")
    job.run(DBT_SELECT="between").expect("succeeded", 0)
    assert counts(job, "quick") == [rows]


@pytest.mark.thorough
def test_no_table_lags_above_an_incremental_model_that_reads_it_as_a_source(job):
    fact = MERGES + "select id from {{ source('s', 'between') }} where true " + NEW
    job.write({"models/s.yml": "sources: [{name: s, schema: main, tables: [{name: between}]}]"})
    job.write(models(quick=f"{{{{ config({LAGS}) }}}} from feed", between="from " + ref("quick"), fact=fact))
    job.run(DBT_SELECT="between").expect("succeeded", 0)
    job.rows("insert into feed values (2, 20)")
    job.run(DBT_SELECT="between").expect("succeeded", 0)
    assert counts(job, "quick") == [2]


@pytest.mark.thorough
@pytest.mark.parametrize("reader", ["top", "new"])
def test_no_table_lags_when_a_reader_has_new_code(job, reader):
    job.write(models(quick=f"{{{{ config({LAGS}) }}}} from feed", top="from " + ref("quick"))).env["DBT_SELECT"] = "top"
    job.run().expect("succeeded", 0)
    job.rows("alter table feed add column w int default 5")
    job.write(models(**{reader: "select w from " + ref("quick")})).run(DBT_SELECT=reader).expect("succeeded", 0)
    assert job.rows(f"from {reader}") == [(5,)]


@pytest.mark.thorough
def test_no_table_lags_once_a_test_far_below_it_has_failed_in_a_run_without_it(job):
    bodies = models(
        quick=f"{{{{ config({LAGS}) }}}} from feed", between="from " + ref("quick"), top="from " + ref("between")
    )
    job.write(bodies | {"tests/whole.sql": "from feed except from " + ref("top")}).env["DBT_SELECT"] = "top"
    job.run().expect("succeeded", 0)
    job.rows("insert into feed values (2, 20)")
    job.run(DBT_RUNNER_UPSTREAM="false").expect("failed", 1)
    job.run().expect("succeeded", 0)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("sql", "lags"),
    [
        ("select id, now() as at_time from feed", True),
        ("from feed where now() > '2000-01-01'", False),
        ("from feed where id = (select max(id) from feed)", False),
        ("from feed qualify rank() over (order by id desc) = 1", False),
        ("from feed qualify rank() over (partition by id) = 1", False),
        ("from feed {% if is_incremental() %}where id > (select max(id) from {{ this }}){% endif %}", True),
        ("select id, now() as at_time from feed where current_date > '2000-01-01'", False),
        ("from feed where id < {{ var('most', 9) }}", False),
        ("from feed where id < {{ run_query('select 9')[0][0] if execute }}", False),
    ],
)
def test_no_incremental_model_lags_that_may_pick_its_rows(job, sql, lags):
    job.write(models(quick=f"{{{{ config({LAGS}) }}}}{MERGES}{sql}")).run().expect("succeeded", 0)
    job.rows("insert into feed values (2, 20)")
    assert ("quick" in reused(job.run().expect("succeeded", 0))) == lags


NEWEST = "from feed where id = (select max(id) from feed)"


@pytest.mark.thorough
@pytest.mark.parametrize(
    "today",
    ["from feed where current_date > '2000-01-01'", NEWEST, "{{ config(materialized='view') }}" + NEWEST],
    ids=["by the date", "by the newest row", "a view"],
)
def test_no_incremental_model_lags_below_a_model_of_one_days_rows(job, today):
    quick = f"{{{{ config({LAGS}) }}}}{MERGES}from {ref('today')}"
    job.write(models(today=today, quick=quick)).run().expect("succeeded", 0)
    job.rows("insert into feed values (2, 20)")
    job.run().expect("succeeded", 0)
    assert counts(job, "quick") == [2]


@pytest.mark.thorough
def test_no_incremental_model_lags_below_a_stop_that_holds_one_day(job):
    today = DAILY + "from feed where current_date > '2000-01-01'"
    job.write(models(today=today, quick=f"{{{{ config({LAGS}) }}}}{MERGES} from {ref('today')}"))
    for _ in range(2):
        job.rows("update feed set id = id + 1")
        job.run(DBT_SELECT="today").expect("succeeded", 0)
        job.run().expect("succeeded", 0)
    assert counts(job, "quick") == [2]


TODAYS = "from feed where current_date > '2000-01-01'"
LAGGING = f"{{{{ config({LAGS}) }}}} "


@pytest.mark.thorough
@pytest.mark.parametrize(
    "files",
    [
        models(
            quick=LAGGING + "from feed",
            top="{{ config(post_hook='insert into sent from {{ this }}') }} from " + ref("quick"),
        ),
        models(quick=LAGGING + daily_batches(2) + "select id, now() as ts from feed", top="from " + ref("quick")),
        models(quick=TODAYS, top="from " + ref("nightly"))
        | {"snapshots/s.sql": (SNAPSHOT % LAGS).replace("feed", ref("quick"))},
    ],
    ids=["above a hook that copies", "microbatch", "a snapshot below a clock"],
)
def test_nothing_else_lags_whose_late_rows_could_be_lost(job, files):
    job.rows("create table sent as from feed")
    job.write(files).env["DBT_SELECT"] = "top"
    job.run().expect("succeeded", 0)
    job.rows("insert into feed values (2, 20)")
    job.run().expect("succeeded", 0)
    assert job.rows("select max(id) from top") == [(2,)]


@pytest.mark.thorough
def test_no_incremental_model_lags_below_one_that_a_hook_empties(job):
    empties = """{{ config(materialized='incremental', pre_hook="{{ 'truncate ' ~ this if is_incremental() }}") }}"""
    latest = empties + " from feed where id = {{ run_query('select max(id) from feed')[0][0] if execute else 0 }}"
    job.write(models(latest=latest, quick=f"{LAGGING}{MERGES}from {ref('latest')}"))
    for id in (2, 3, 4):
        job.rows(f"insert into feed values ({id}, 20)")
        job.run().expect("succeeded", 0)
    assert counts(job, "quick") == [3]


COPIES = "insert into sent select feed.* from feed join {{ ref('quick') }} using (id) anti join sent using (id)"
BY_PARTS = "adapter.get_relation(target.database, this.schema, this.identifier)"
ITS_OWN = "from {{ ref('quick') }} {% if load_relation(this) %} union from {{ this }} {% endif %}"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("top", "end_hook"),
    [
        (f"{{{{ config(post_hook={json.dumps(COPIES)}) }}}} from {ref('quick')}", ""),
        (f"{{% call statement() %}}{COPIES}{{% endcall %}} from {ref('quick')}", ""),
        ("from " + ref("quick"), COPIES),
        (ITS_OWN, ""),
        (ITS_OWN.replace("load_relation(this)", BY_PARTS).replace("{{ this }}", "main.top"), ""),
        ("from " + ref("quick"), COPIES.replace(ref("quick"), "v")),
        (f"{{{{ config(post_hook=\"copy {{{{ this }}}} to 'x.csv'\") }}}} from {ref('quick')}", ""),
    ],
    ids=[
        "a child's hook",
        "a child's Jinja",
        "an end hook",
        "its own rows",
        "those by name",
        "through a view",
        "to a file",
    ],
)
def test_no_table_lags_whose_own_rows_are_copied_and_kept(job, top, end_hook):
    job.rows("create table sent as from feed; create table quick as from feed; create view v as from quick")
    with_end_hook(job, end_hook).write(models(quick=LAGGING + "from feed", top=top)).env["DBT_SELECT"] = "top"
    job.run().expect("succeeded", 0)
    job.rows("insert into feed values (2, 20)")
    job.run().expect("succeeded", 0)
    assert counts(job, "quick") == [2]


@pytest.mark.thorough
def test_a_table_that_gets_build_after_once_its_test_has_failed_is_not_kept(job):
    job.rows("update feed set v = null")
    job.write(models(mart="from feed")).env |= {
        "DBT_RUNNER_UPSTREAM_STOP": "",
        "DBT_EXCLUDE": "test_name:relationships",
    }
    job.run().expect("failed", 1)
    job.rows("update feed set v = 11")
    lags = "{name: mart, config: {freshness: {build_after: {count: 4, period: hour}}},"
    job.write({"models/s.yml": (job.project / "models/s.yml").read_text().replace("{name: mart,", lags)})
    job.run().expect("succeeded", 0)
    assert job.rows("from hourly") == [(11,)]


@pytest.mark.thorough
def test_no_table_lags_that_an_override_has_built(job):
    job.write(models(quick=LAGGING + "from feed")).run("build", "--select", "quick").expect("succeeded", 0)
    job.rows("insert into feed values (2, 20)")
    job.run().expect("succeeded", 0)
    assert counts(job, "quick") == [2]


@pytest.mark.thorough
def test_no_table_lags_on_rows_of_a_parent_that_failed_its_test_and_was_mended(job):
    job.write(
        models(base="from feed", quick=f"{{{{ config({LAGS}) }}}} from " + ref("base"), top="from " + ref("quick"))
    )
    job.write({"tests/known.sql": f"from {ref('base')} where id = 9"})
    job.rows("insert into feed values (9, 90)")
    job.run(DBT_SELECT="base").expect("failed", 1)
    job.run(DBT_SELECT="top", DBT_RUNNER_UPSTREAM_STOP="base").expect("succeeded", 0)
    job.rows("delete from feed where id = 9")
    job.run(DBT_SELECT="top").expect("succeeded", 0)
    assert counts(job, "top") == [1]


@pytest.mark.thorough
def test_no_table_lags_on_another_jobs_var_that_came_through_a_source(job):
    quick = f"{{{{ config({LAGS}) }}}} from " + source("base")
    job.write(sources("base") | models(base="select '{{ var('region') }}'", quick=quick, top="from " + ref("quick")))
    for region in ("eu", "us"):
        for selection in ("base", "top"):
            job.run(DBT_SELECT=selection, DBT_VARS=f"region: {region}").expect("succeeded", 0)
        assert job.rows("from top") == [(region,)]
