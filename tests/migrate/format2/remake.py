"""Remake the fixtures by running a checkout of a release that writes format 2. These are from commit e6d246a.

    python -m tests.migrate.format2.remake CHECKOUT /srv/shop [NAME ...]

Run `make venv` in the checkout first. The folder must not exist. Its path ends up in the stores, so choose a
neutral one.
"""

from tests.migrate import fixtures
from tests.migrate.format1 import remake as format1
from tests.migrate.format2 import FOLDER
from tests.worker.tables import APPEND, FILES, models, ref, source, sources

# The release fits 108 of these names in one part, so it would take three.
BACKLOG = [f"in/{number:0900}.done" for number in range(250)]
# `picky` fails on any part but the first, until the gate is opened.
PARTS = models(
    loads=APPEND + FILES,
    picky=APPEND + FILES + " {% if is_incremental() %} where (select v::int from gate) = 1 {% endif %}",
    listed=FILES,
    through=APPEND + f"from {ref('listed')}",
    merged="{{ config(materialized='incremental', unique_key='file') }} " + FILES,
    total=f"select count(*) as files from {ref('picky')}",
    log=APPEND + "select 1 as id",
)
ORDERS = sources("raw") | models(
    staged=f"select id from {source('raw')}",
    orders=f"select id from {ref('staged')}",
    log=APPEND + f"select id from {ref('orders')}",
    gated=f"select id, v::int as v from {ref('log')}, gate",
)
ORDERS["tests/has_ids.sql"] = f"select * from {ref('staged')} where id is null"


def project(job, files, **settings):
    # DuckDB's time zone is part of what makes a table current.
    fixtures.project(job, files, TZ="UTC", **settings)
    job.rows("create table raw as select 1 as id")


def success(job, gcs):
    """The trigger was built and consumed. `staged` and `orders` are added ancestors, and `log` is a blind append."""
    project(job, ORDERS, gate="1", DBT_RUNNER_TRIGGER="gs://landing/ready", DBT_SELECT="log gated")
    gcs.put("ready")
    yield job.run().expect("succeeded", 0)


def half_done_append(job, gcs):
    """Two markers are pending. `log` has appended its row and `loads` their names, and `gated` failed."""
    project(job, ORDERS | models(loads=APPEND + FILES), DBT_RUNNER_TRIGGER="gs://landing/in/")
    gcs.put("in/a.done")
    gcs.put("in/b.done")
    yield job.run().expect("failed", 1)


def half_done_run_key(job, gcs):
    """The same, for a run key and no trigger."""
    project(job, ORDERS, DBT_RUNNER_RUN_KEY="nightly-1")
    yield job.run().expect("failed", 1)


def backlog(job, gcs, **env):
    """The first part is consumed. All but `picky` and `total` have served the second, and none the third."""
    project(job, PARTS, **{"DBT_RUNNER_TRIGGER": "gs://landing/in/", **env})
    for name in BACKLOG:
        gcs.put(name)
    yield job.run().expect("failed", 1)
    assert 0 < len(gcs.names("in/")) < len(BACKLOG)


def backlog_full_refresh(job, gcs):
    """The same in a job with --full-refresh, which the release applied to the first part alone."""
    yield from backlog(job, gcs, DBT_FULL_REFRESH="true")


def backlog_two_feeds(job, gcs):
    """The same with a second feed, whose one marker went with the first part."""
    gcs.put("early/ready")
    yield from backlog(job, gcs, DBT_RUNNER_TRIGGER='["gs://landing/early/ready", "gs://landing/in/"]')
    assert not gcs.names("early/")


def owed_batches(job, gcs):
    """Of the events of 2020 to 2022, `yearly` lacks that of 2021, which needs `update events set v = '1'`."""
    yield from format1.owed_batches(job, gcs)


def pull_request(job, gcs):
    """Production is built, and pull request 7, which adds a row to `orders`, has been checked.

    The stores are in the bucket, because a pull request's datasets are marked with the address of production's.
    """
    project(job, ORDERS, gate="1", DBT_RUNNER_STORE="gs://landing/store")
    yield job.run().expect("succeeded", 0)
    job.write(models(orders=ORDERS["models/orders.sql"] + " union all select 2"))
    job.env |= {"DBT_RUNNER_PRODUCTION_STORE": "gs://landing/store", "DBT_RUNNER_STORE": "gs://landing/ci"}
    yield job.run("ci", "--pr", "7").expect("succeeded", 0)


if __name__ == "__main__":
    backlogs = backlog, backlog_full_refresh, backlog_two_feeds
    fixtures.remake_all([success, half_done_append, half_done_run_key, *backlogs, owed_batches, pull_request], FOLDER)
