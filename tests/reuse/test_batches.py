"""A microbatch model's table gets every batch that it is owed, and loses none."""

from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from runner.records import Batches
from runner.reuse.batches import _paid_late
from tests.worker.tables import (
    TABLES,
    counts,
    daily_batches,
    day,
    models,
    ref,
    source,
    sources,
)


@pytest.fixture
def past(job):
    """A folder for PYTHONPATH that puts a run five days back. The source has a row for each of seven days."""
    past = job.folder / "past"
    past.mkdir()
    (past / "sitecustomize.py").write_text("import time\nreal = time.time\ntime.time = lambda: real() - 5 * 86400")
    job.rows(f"create table events as select '{day(0)}'::timestamp - to_days(i::int) as ts from range(7) r(i)")
    return past


@pytest.mark.thorough
@pytest.mark.cold
def test_what_a_backfill_has_loaded_of_an_outage_is_not_owed(job, past):
    job.new_project(sources("events") | models(daily=daily_batches(6) + "from " + source("events"))).env["TZ"] = "UTC"
    job.run(PYTHONPATH=past, DBT_SELECT="daily").expect("succeeded", 0)
    window = "--event-time-start", day(4), "--event-time-end", day(2)
    job.run("build", *window, DBT_SELECT="daily").expect("succeeded", 0)
    job.rows(f"delete from events where ts in ('{day(4)}', '{day(3)}')")
    job.run(DBT_SELECT="daily").expect("succeeded", 0)
    assert counts(job, "daily") == [7]


@pytest.mark.thorough
@pytest.mark.cold
@pytest.mark.parametrize("backfills", [False, True])
def test_an_outage_leaves_no_hole_in_a_microbatch_model_or_in_its_reader(job, past, backfills):
    bodies = models(
        daily=daily_batches(6) + "from " + source("events"), reader=daily_batches(6) + "from " + ref("daily")
    )
    job.new_project(sources("events") | bodies).env["TZ"] = "UTC"
    job.run(PYTHONPATH=past).expect("succeeded", 0)
    job.run("build", "--select", "reader", "--no-upstream").expect("succeeded", 0)
    if backfills:
        job.run("build", "-s", "daily", "--event-time-start", day(5), "--event-time-end", day(0)).expect("succeeded", 0)
    job.run().expect("succeeded", 0)
    assert counts(job, "daily", "reader") == [7, 7]


@pytest.mark.thorough
@pytest.mark.cold
def test_a_reader_keeps_what_a_backfill_gave_it_after_its_parent_and_owes_the_rest(job, past):
    rated = daily_batches(6) + "select ts, {{ var('rate', 1) }} as rate from " + ref("daily")
    job.new_project(sources("events") | models(daily=daily_batches(6) + "from " + source("events"), reader=rated))
    job.env |= {"TZ": "UTC", "DBT_SELECT": "daily+"}
    job.run(PYTHONPATH=past).expect("succeeded", 0)
    for selection, start, end in (("reader", 4, 1), ("daily", 4, 1), ("reader", 4, 2)):
        window = "--event-time-start", day(start), "--event-time-end", day(end)
        job.run("build", "-s", selection, "--no-upstream", *window, "--vars", "rate: 5").expect("succeeded", 0)
    job.run().expect("succeeded", 0)
    assert job.rows("select list(rate order by ts) from reader") == [([1, 1, 5, 5, 1, 1, 1],)]


@pytest.mark.thorough
def test_each_batch_of_the_window_has_its_own_inputs(job):
    shards = [f"events_{day(ago).replace('-', '')}" for ago in (1, 0)]
    job.rows(
        "; ".join(f"create table {shard} as select '{day(1 - at)}'::timestamp ts" for at, shard in enumerate(shards))
    )
    bodies = models(
        daily=daily_batches(1) + "from events_{{ model.batch.id if model.batch }}", top="from " + ref("daily")
    )
    job.new_project(bodies, TABLES).env["DBT_SELECT"] = "top"
    job.run().expect("succeeded", 0)
    job.rows(f"insert into {shards[0]} values ('{day(1)} 23:00')")
    job.run().expect("succeeded", 0)
    assert counts(job, "top") == [3]


@pytest.mark.thorough
def test_the_jinja_of_a_batch_writes_once(job):
    job.rows("create table feed as select now()::datetime as ts; create table log (day text)")
    note = """{% do run_query("insert into log values ('" ~ model.batch.id ~ "')") if execute and model.batch %}"""
    files = models(days=daily_batches(2) + note + "from " + source("feed"), top="from " + ref("days"))
    job.new_project(files | sources("feed"), TABLES).run(DBT_SELECT="top").expect("succeeded", 0)
    assert counts(job, "log", "top") == [3, 1]


@pytest.mark.thorough
@pytest.mark.cold
@pytest.mark.parametrize("args", [(), ("--full-refresh",)], ids=["that began no batch", "by a full refresh"])
def test_the_retry_of_an_old_request_leaves_out_no_later_batch(job, args):
    earlier = job.folder / "earlier"
    earlier.mkdir()
    (earlier / "sitecustomize.py").write_text("import time\nreal = time.time\ntime.time = lambda: real() - 3 * 3600")
    job.rows("create table events as select now() at time zone 'UTC' - to_hours(i::int) as ts from range(5) r(i)")
    hours = (
        daily_batches(0)
        .replace("'day'", "'hour'")
        .replace(day(0), f"{datetime.now(UTC) - timedelta(hours=5):%F %H:00}")
    )
    bodies = models(first="select 1" if args else "from gate", top=f"from {ref('hours')}, gate")
    bodies |= models(hours=f"{hours}select ts from {source('events')}, {ref('first')}")
    job.new_project(bodies | sources("events"), TABLES).drop_trigger()
    job.run(PYTHONPATH=earlier).expect("failed", 1)
    job.rows("create table gate as select 1")
    if args:
        job.run(DBT_RUNNER_TRIGGER=None, DBT_SELECT="hours").expect("succeeded", 0)
    job.run("build", *args).expect("succeeded", 0)
    assert counts(job, "hours") == [5]


@pytest.mark.thorough
@pytest.mark.parametrize("setting", ["on-run-start: %s", "models: {+pre-hook: %s}"], ids=["at the start", "its own"])
def test_a_retry_whose_hook_clears_the_window_runs_every_batch_again(job, setting):
    job.rows(f"create table events as select '{day(0)}'::timestamp - to_days(i::int) as ts from range(3) r(i)")
    gate = f"{{{{ ', gate' if model.batch and model.batch.id == '{day(0).replace('-', '')}' }}}}"
    hook = "{% if adapter.get_relation(target.database, 'main', 'days') %}delete from days{% endif %}"
    files = models(days=f"{daily_batches(2)}select ts from {source('events')} {gate}") | sources("events")
    job.new_project(files, setting % f'"{hook}"').drop_trigger()
    job.run().expect("failed", 1)
    job.rows("create table gate as select 1")
    job.run().expect("succeeded", 0)
    assert counts(job, "days") == [3]


@pytest.mark.thorough
@pytest.mark.cold
def test_an_outage_that_an_override_has_reloaded_is_not_owed(job, past):
    days = daily_batches(6) + "select ts from " + source("events") + " where {{ var('is_kept', 'false') }}"
    job.new_project(models(days=days) | sources("events")).env["DBT_SELECT"] = "days"
    job.run(PYTHONPATH=past).expect("succeeded", 0)
    job.run("build", "--full-refresh", "--vars", "is_kept: 'true'").expect("succeeded", 0)
    job.run().expect("succeeded", 0)
    # Only the two days of its usual window are run again.
    assert counts(job, "days") == [5]


@pytest.mark.thorough
@pytest.mark.cold
def test_an_owed_batch_whose_source_has_expired_erases_nothing(job, past):
    job.new_project(models(days=daily_batches(6) + "from " + source("events")) | sources("events"))
    job.run(PYTHONPATH=past).expect("succeeded", 0)
    job.rows(f"delete from events where ts < '{day(3)}'")
    job.run().expect("succeeded", 0)
    assert job.rows(f"select '{day(0)}'::date - ts::date from days order by ts") == [(n,) for n in (6, 5, 3, 2, 1, 0)]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "paying", [(), ("--event-time-start", day(3), "--event-time-end", day(2))], ids=["run", "backfill"]
)
def test_a_late_batch_reaches_a_reader_through_a_table_on_a_slower_schedule(job, past, paying):
    job.rows(f"alter table events add v text default '1'; update events set v = 'x' where ts = '{day(3)}'")
    bodies = models(
        daily=daily_batches(4) + "select ts, v::int as v from " + source("events"),
        weekly="{{ config(event_time='ts') }} from " + ref("daily"),
        lower="{{ config(event_time='ts') }} from " + ref("weekly"),
        reader=daily_batches(4) + "from " + ref("lower"),
    )
    job.new_project(sources("events") | bodies, TABLES).env |= {"TZ": "UTC", "DBT_RUNNER_UPSTREAM_STOP": "+lower"}
    job.run(DBT_SELECT="daily").expect("failed", 1)
    job.run(DBT_SELECT="weekly lower reader", DBT_RUNNER_UPSTREAM="false").expect("succeeded", 0)
    job.rows("update events set v = '1'")
    job.run("build", *paying, DBT_SELECT="daily").expect("succeeded", 0)
    # Each time that the reader looks, the upper table is the newer.
    for selection in ("lower", "weekly", "reader", "lower", "weekly", "reader"):
        job.run(DBT_SELECT=selection).expect("succeeded", 0)
    assert counts(job, "reader") == [5]


@pytest.mark.thorough
def test_a_late_batch_is_not_held_up_by_a_table_that_it_leaves_as_it_was(job, past):
    job.rows(f"alter table events add v text default '1'; update events set v = 'x' where ts = '{day(3)}'")
    bodies = models(
        daily=daily_batches(4) + "select ts, v::int as v from " + source("events"),
        kinds="select distinct v from " + ref("daily"),
        labels="from " + ref("kinds"),
        reader=daily_batches(4) + f"from {ref('daily')} join {ref('labels')} using (v)",
    )
    job.new_project(sources("events") | bodies, TABLES).env |= {"TZ": "UTC"}
    job.run(DBT_SELECT="daily").expect("failed", 1)
    job.run(DBT_SELECT="reader", DBT_EXCLUDE="daily").expect("succeeded", 0)
    job.rows("update events set v = '1'")
    job.run(DBT_SELECT="reader").expect("succeeded", 0)
    assert counts(job, "reader") == [5]


def test_every_late_span_of_the_last_month_is_kept_for_the_readers():
    known = Batches([], [])
    for days in range(120, 0, -2):
        known = _paid_late(known, [(day(days), day(days - 1))])
    assert len(known.late) == 60
    aged = replace(known, paid_at=dict.fromkeys(known.late, 0))
    assert list(_paid_late(aged, []).late) == list(known.late)[10:]
