"""No run adds an ancestor whose build uses up another's rows."""

import pytest

from tests.planning.top_job import DEV
from tests.worker.tables import MERGES, TABLES, counts, models, ref, source, sources

pytestmark = pytest.mark.thorough
DRAINS = "{{ config(post_hook='delete from feed') }} from feed"
KEPT = MERGES + "from " + ref("base")
MACROS = """{% macro empty(table) %}{% do adapter.truncate_relation(table) if execute %}{% endmacro %}"""
WAYS = {
    "a post-hook": (DRAINS, KEPT, ""),
    "a pre-hook": (
        "{{ config(pre_hook=['create or replace table work as from feed', 'delete from feed']) }} from work",
        KEPT,
        "",
    ),
    "a swap": (
        "{{ config(pre_hook=['create or replace table w as from feed', 'create or replace table feed (id int)']) }}"
        "from w",
        KEPT,
        "",
    ),
    "the adapter": (
        """{{ config(post_hook="{{ empty(source('raw', 'feed')) }}") }} from """ + source("feed"),
        KEPT,
        "",
    ),
    "a sibling": (MERGES + DRAINS, MERGES + "from feed", ""),
    "an end hook": (
        "from feed where id > (from mark)",
        KEPT,
        """on-run-end: "update mark set id = coalesce((select max(id) from {{ ref('base') }}), id)" """,
    ),
    "emptied at the end": ("from feed", KEPT, "on-run-end: delete from feed"),
    "made if missing at the start": (
        "from feed",
        KEPT,
        "on-run-start: create table if not exists feed (id int)\non-run-end: delete from feed",
    ),
    "a child's hook": ("from feed", KEPT + "{{ config(post_hook='delete from feed') }}", ""),
}


@pytest.fixture
def job(job):
    job.rows("create table feed as select 1 as id; create table mark as select 0 as id")
    return job


@pytest.mark.parametrize("way", WAYS)
def test_another_selection_takes_no_batch_from_the_job(job, way):
    base, kept, settings = WAYS[way]
    files = models(base=base, kept=kept, top="from " + ref("base")) | sources("feed") | {"macros/m.sql": MACROS}
    job.new_project(files, TABLES + settings).env["DBT_SELECT"] = "kept"
    job.run().expect("succeeded", 0)
    job.rows("insert into feed values (2)")
    assert "empties or marks" in job.run("build", "-s", "top").expect("refused", 2).finished["message"]
    job.run().expect("succeeded", 0)
    assert counts(job, "kept") == [2]


LISTS = """{% macro clear() %}{% if execute %}{% for row in run_query("select 'feed'") %}
delete from main.{{ row[0] }};{% endfor %}{% endif %}{% endmacro %}"""
MARKS = "{{ config(post_hook='update mark set id = coalesce((select max(id) from {{ this }}), id)') }} "
OF_A_JOB = {way: WAYS[way][:2] for way in ("a post-hook", "a pre-hook", "a swap", "the adapter", "a sibling")} | {
    "a watermark": (MARKS + "from feed where id > (from mark)", KEPT),
    "a child for a watermark": ("from feed where id > (select coalesce(max(id), 0) from main.top)", KEPT),
    "a log of watermarks": (
        "{{ config(post_hook='insert into mark from {{ this }}') }} from feed where id not in (from mark)",
        KEPT,
    ),
    "a replacement": ("{{ config(post_hook='create or replace table feed as from feed limit 0') }} from feed", KEPT),
    "a table that is made if missing": (
        "{{ config(pre_hook='create table if not exists feed (id int)') }}" + DRAINS,
        KEPT,
    ),
    "the loaded rows": (
        MERGES + "{{ config(post_hook='delete from feed where id in (from {{ this }})') }} from feed",
        MERGES + "from feed",
    ),
    "a flag": (
        MERGES + "{{ config(post_hook='update feed set id = -abs(id)') }} from feed where id > 0",
        MERGES + "from feed where id > 0",
    ),
    "a child that copies": (DRAINS, "{{ config(post_hook='insert into mark from {{ this }}') }} from " + ref("base")),
    "a reader by name": (DRAINS, MERGES + "from main.base -- {{ ref('top') }}"),
    "a window": (
        "{{ config(pre_hook='update mark set id = (select max(id) from feed)') }} from feed semi join mark using (id)",
        KEPT,
    ),
    "a name from a query": ("{{ config(post_hook='{{ clear() }}') }} from main.feed", KEPT),
}


@pytest.mark.parametrize("way", OF_A_JOB)
def test_a_job_takes_no_batch_from_another_jobs_incremental_model(job, way):
    base, kept = OF_A_JOB[way]
    job.rows("create table top (id int)")
    files = models(base=base, kept=kept, top=KEPT) | sources("feed") | {"macros/m.sql": MACROS + LISTS}
    job.new_project(files, TABLES).run().expect("succeeded", 0)
    job.rows("insert into feed values (2)")
    run = job.run("build", "-s", "top")
    run.expect(*(("failed", 1) if way == "a name from a query" else ("refused", 2)))
    assert "empties or marks" in str(run.events())
    job.run("build", "-s", "+kept").expect("succeeded", 0)
    assert job.rows("select max(id) from kept") == [(2,)]


def test_a_job_drains_for_itself_when_no_other_keeps_the_rows(job):
    job.new_project(
        models(base=DRAINS, kept=KEPT, top="from " + ref("base"), later=MERGES + "from " + ref("kept")), TABLES
    )
    job.run("build", "-s", "kept").expect("succeeded", 0)
    assert counts(job, "kept", "feed") == [1, 0]


def test_feeds_that_share_a_table_of_watermarks_run_apart(job):
    job.rows("create table marks as select unnest(['a', 'b']) as name, 0 as id")
    job.new_project({}, TABLES)
    for name in "ab":
        own = f"where name = '{name}'"
        hook = f'{{{{ config(post_hook="update marks set id = (select max(id) from feed) {own}") }}}}'
        batch = f"{hook} from feed where id > (select id from marks {own})"
        job.write(models(**{name: batch, f"kept_{name}": MERGES + "from " + ref(name)}))
    for name in "ab":
        job.run("build", "-s", f"kept_{name}").expect("succeeded", 0)
    assert counts(job, "kept_a", "kept_b") == [1, 1]


@pytest.mark.parametrize(
    "hook",
    [
        "pre_hook='insert into feed from mark'",
        "pre_hook='delete from feed where id in (from mark)'",
        "post_hook='alter table feed add column if not exists note text'",
        """pre_hook="{{ 'create or replace table feed as select 1 as id' if execute and run_query('select 1') }}" """,
    ],
    ids=["a loader", "an erasure", "a new column", "a reload after a query"],
)
def test_a_job_adds_an_ancestor_whose_hook_only_prepares_its_input(job, hook):
    job.new_project(models(base=f"{{{{ config({hook}) }}}} from feed", kept=KEPT, top=KEPT), TABLES)
    assert job.run(DBT_SELECT="top").expect("succeeded", 0).statuses["base"] == "success"


def test_the_advice_keeps_the_jobs_exclusion(job):
    job.new_project(models(base=DRAINS, kept=KEPT, top=KEPT, apart="select 1"), TABLES)
    run = job.run(DBT_SELECT="top", DBT_EXCLUDE="apart").expect("refused", 2)
    assert run.finished["message"].endswith("--exclude apart base")


def test_an_override_takes_no_batch_from_its_own_job(job):
    job.new_project(models(base=DRAINS, top=KEPT), TABLES).env["DBT_SELECT"] = "top"
    job.run("build", "--vars", "first: 1").expect("refused", 2)
    job.run("build", "--select", "top+").expect("refused", 2)
    job.run().expect("succeeded", 0)
    assert counts(job, "top") == [1]


@pytest.mark.parametrize(
    "base",
    [
        "{{ config(pre_hook=['truncate mark', 'insert into mark from feed']) }} from mark",
        "{{ config(pre_hook='insert into mark from feed', post_hook='delete from mark') }} from mark where id > 0",
        "{{ config(pre_hook='create temp table w as from feed', post_hook='drop table w') }} from w",
        "{{ config(post_hook='create or replace table main.w as from {{ this }}') }} with w as (from feed) from w",
        "{{ config(pre_hook='update mark set id = id + 1') }} from feed",
        """{{ config(post_hook="insert into {{ source('raw', 'mark') }} values (1)") }} from feed""",
    ],
    ids=[
        "a reload",
        "a work table",
        "a temporary one",
        "a name like that of its CTE",
        "a status",
        "a log that is a source",
    ],
)
def test_other_hooks_drain_nothing(job, base):
    job.new_project(models(base=base, kept=KEPT, top=KEPT) | sources("mark"), TABLES).env["DBT_SELECT"] = "kept"
    job.run("build", "--select", "top").expect("succeeded", 0)
    assert counts(job, "top") == [1]


def test_a_sample_takes_no_batch_for_a_missing_ancestor(job):
    job.new_project(models(base=DRAINS, kept=KEPT), TABLES).run("build", "-s", "kept", "--empty").expect("refused", 2)
    assert counts(job, "feed") == [1]


@pytest.mark.parametrize("hook", ["delete from main.feed", "insert into main.mark from {{ this }}"])
def test_another_target_takes_no_batch_from_production(job, hook):
    base = f"{MERGES}{{{{ config(post_hook='{hook}') }}}} from main.feed anti join main.mark using (id)"
    job.new_project(models(base=base, kept=KEPT), TABLES)
    job.write({"profiles.yml": (job.project / "profiles.yml").read_text() + DEV}).env["DBT_SELECT"] = "kept"
    assert "empties or marks" in job.run("build", "-t", "dev").expect("refused", 2).finished["message"]
    assert counts(job, "feed") == [1]
