"""The contract of a catalog. TEST_REAL_PROJECT names a project in which it also runs on live BigQuery."""

import datetime
import io
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from runner.warehouse.bigquery import metadata
from runner.warehouse.other import OtherWarehouse
from runner.worker.engine.dbt_core.adapter import DbtConnection
from runner.worker.engine.dbt_core.bigquery import meter_queries
from tests.rig.server import error, in_turn
from tests.rig.storage import BUCKET, FakeStorage
from tests.warehouse.warehouses import catalog_for, on_duckdb, on_live_bigquery, on_rig

ORDERS = "create table {s}.orders as select 1 as id, 'new' as state union all select 2, 'paid'"
ADD = "insert into {s}.orders values (3, 'new')"
# The emulator has neither UPDATE nor DELETE.
MERGE = "merge into {s}.orders as o using (select %d as id) as n on o.id = n.id when matched then %s"


def on(*places):
    return pytest.mark.parametrize("warehouse", places, indirect=True)


everywhere, bigquery, duckdb, rig = on("duckdb", "rig", "live"), on("rig", "live"), on("duckdb"), on("rig")


@pytest.fixture
def warehouse(request, tmp_path):
    if request.param == "duckdb":
        place = on_duckdb(tmp_path)
    elif request.param == "rig":
        place = on_rig(tmp_path, request.getfixturevalue("emulator_port"))
    elif project := os.environ.get("TEST_REAL_PROJECT"):
        place = on_live_bigquery(tmp_path, project)
    else:
        pytest.skip("TEST_REAL_PROJECT names no project")
    with place as opened:
        opened.run(ORDERS)
        yield opened


@everywhere
def test_a_stamp_stands_until_the_table_is_written(warehouse):
    first = warehouse.table("orders")
    warehouse.run("select * from {s}.orders", "create table {s}.other as select * from {s}.orders")
    assert (first.kind, first.rows, first.doubt) == ("table", 2, None)
    assert warehouse.table("orders") == warehouse.table("orders", count_rows=True) == first

    stamps = [first.stamp]
    for write in (
        ADD,
        MERGE % (1, "update set state = 'old'"),
        MERGE % (2, "delete"),
        "create or replace table {s}.orders as select 7 as id, 'new' as state",
    ):
        warehouse.run(write)
        found = warehouse.table("orders")
        assert found.stamp not in stamps, write
        assert (found.columns, found.doubt) == (first.columns, None)
        stamps.append(found.stamp)

    warehouse.run("create or replace table {s}.orders as select 1 as id")
    assert warehouse.table("orders").columns != first.columns
    warehouse.run("drop table {s}.orders")
    assert (warehouse.table("orders", True).kind, warehouse.table("orders").doubt) == ("missing", None)
    assert warehouse.catalog.table((warehouse.name("x")[0], "no_such_schema", "x"), True).kind == "missing"


@everywhere
def test_content_moves_only_with_the_rows(warehouse):
    first = warehouse.table("orders")
    warehouse.run(MERGE % (99, "delete"))
    assert warehouse.table("orders").content == first.content
    warehouse.run(ADD)
    assert warehouse.table("orders").content != first.content


@everywhere
def test_a_view_is_its_definition(warehouse):
    warehouse.run("create view {s}.paid as select id from {s}.orders where state = 'paid; or not'")
    first = warehouse.table("paid", count_rows=True)
    assert (first.kind, first.doubt, first.rows) == ("view", None, None)
    assert first.sql.lower().startswith("select id from") and "'paid; or not'" in first.sql
    warehouse.run(ADD)
    assert warehouse.table("paid") == first
    warehouse.run("create or replace view {s}.paid as select id, state from {s}.orders")
    second = warehouse.table("paid")
    assert second.stamp != first.stamp and second.columns != first.columns


@everywhere
def test_a_sql_function_is_its_definition(warehouse):
    scalar, table = "function {s}.twice(x int64) as (x * %d)", "table function {s}.some_orders(x int64) as %s"
    if warehouse.is_duckdb:
        scalar, table = "macro {s}.twice(x) as x * %d", "macro {s}.some_orders(x) as table %s"
    warehouse.run("create " + scalar % 2, "create " + table % "select id from {s}.orders")
    first = warehouse.routine("twice")
    assert (first.kind, first.doubt) == ("routine", None)
    assert first.sql.startswith("select") and "x * 2" in first.sql
    assert warehouse.routine("some_orders").sql.lower() == f"select id from {warehouse.schema}.orders"
    assert warehouse.routine("twice") == first
    warehouse.run("create or replace " + scalar % 3)
    assert warehouse.routine("twice").stamp != first.stamp
    assert warehouse.routine("no_such_function").doubt
    assert warehouse.catalog.routine(warehouse.catalog.resolve(("uuid",))).doubt


@everywhere
def test_the_information_schema_has_no_stamp(warehouse):
    name = ("information_schema", "tables")
    name = name if warehouse.is_duckdb else (warehouse.schema, *name)
    assert warehouse.catalog.table(warehouse.catalog.resolve(name), True).doubt


@everywhere
def test_today_is_the_date_in_a_zone(warehouse):
    # These are 25 hours apart, so their dates always differ.
    west, east = map(warehouse.catalog.today, ("Pacific/Pago_Pago", "Pacific/Kiritimati"))
    assert datetime.date.fromisoformat(west) < datetime.date.fromisoformat(east)
    assert west <= warehouse.catalog.today("") <= east
    assert warehouse.catalog.today("No\"where') --") is None


@everywhere
def test_any_thread_may_ask_even_after_dbt_has_closed_its_connections(warehouse):
    first = warehouse.table("orders", True)
    warehouse.adapter.cleanup_connections()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: warehouse.table("orders", True), range(6))) == {first}
    assert warehouse.adapter.connections.get_if_exists() is None


@duckdb
def test_the_callers_transaction_is_neither_seen_nor_ended(warehouse):
    first = warehouse.table("orders")
    warehouse.run("begin", ADD)
    assert warehouse.table("orders") == first
    assert warehouse.table("nothing").kind == "missing"
    warehouse.run("commit")
    assert warehouse.table("orders").rows == 3


@duckdb
def test_the_hash_tells_rows_apart_in_any_order(warehouse):
    def stamp(rows):
        warehouse.run(f"create or replace table {{s}}.t as select * from (values {rows}) as v")
        return warehouse.table("t").stamp

    assert stamp("(1, 2), (3, 4)") == stamp("(3, 4), (1, 2)")
    for one, other in [
        ("(1), (1), (3)", "(2), (2), (3)"),
        ("(1, 2)", "(2, 1)"),
        ("(1, 2), (3, 4)", "(1, 4), (3, 2)"),
        ("('a', null::text)", "(null::text, 'a')"),
        ("('NULL')", "(null::text)"),
        ("('a,', 'b')", "('a', ',b')"),
        ("([]::int[])", "([null]::int[])"),
        ("({'a': null::int})", "(null::struct(a int))"),
        ("(union_value(a := 1)::union(a int, b int))", "(union_value(b := 1)::union(a int, b int))"),
        ("(interval 1 month)", "(interval 30 day)"),
        ("([1.00000000000000000001])", "([1.00000000000000000002])"),
    ]:
        assert stamp(one) != stamp(other), one


@duckdb
def test_duckdb_names_are_found_as_duckdb_finds_them(warehouse):
    resolve, orders = warehouse.catalog.resolve, ("shop", "analytics", "orders")
    warehouse.run(
        "create table main.orders (a int)",
        "create table main.lone (a int)",
        "create view {s}.v as from orders, lone",
        "create macro {s}.m() as table from orders",
        'create table {s}."É. x" (a int)',
    )
    assert resolve(("SHOP", "Analytics", "ORDERS")) == resolve(("analytics", "Orders")) == orders
    assert resolve(("orders",)) == resolve(("Shop", "orders")) == ("shop", "main", "orders")
    assert resolve(("orders",), within=warehouse.name("v")) == orders
    assert resolve(("lone",), within=warehouse.name("v")) == ("shop", "main", "lone")
    assert "more than one" in warehouse.catalog.table(resolve(("orders",), within=warehouse.name("m")), False).doubt
    assert (warehouse.table("É. X").rows, warehouse.table("é. x").kind) == (0, "missing")
    for odd in ("duckdb_tables", "pg_class", "orders.csv", 'or"ders'):
        assert warehouse.catalog.table(resolve((odd,)), False).doubt, odd


@duckdb
def test_a_macros_defaults_and_overloads_count(warehouse):
    def described(definition):
        warehouse.run(f"create or replace macro {{s}}.m{definition}")
        return warehouse.routine("m")

    one, two = described("(a, b := 1) as a + b"), described("(a, b := 2) as a + b")
    assert one.stamp != two.stamp and not one.doubt
    assert described("(a := now()) as a").doubt
    assert "random()" in described("(a) as a, (a, b) as random()").sql


@duckdb
def test_a_duckdb_view_has_the_columns_that_it_gives_now(warehouse):
    warehouse.run('create view {s}."x AS y" as select * from {s}.orders')
    first = warehouse.table("x as y")
    assert first.sql == "SELECT * FROM analytics.orders"
    warehouse.run("alter table {s}.orders add column extra int")
    assert warehouse.table("x as y").stamp == first.stamp and warehouse.table("x as y").columns != first.columns
    warehouse.run("drop table {s}.orders")
    assert warehouse.table("x as y").kind == "view" and warehouse.table("x as y").doubt


def test_duckdb_has_the_profiles_settings(tmp_path):
    settings = {"TimeZone": "Pacific/Kiritimati", "search_path": "shop.main,raw.main"}
    attach = [{"path": str(tmp_path / "raw.duckdb")}]
    with on_duckdb(tmp_path, settings=settings, attach=attach) as warehouse:
        catalog = warehouse.catalog
        warehouse.run("create table raw.events as select 1 as id")
        assert catalog.resolve(("events",)) == catalog.resolve(("raw", "events")) == ("raw", "main", "events")
        assert catalog.table(("raw", "main", "events"), False).rows == 1
        assert catalog.table(("elsewhere", "main", "events"), False).doubt
        assert catalog.today("Pacific/Kiritimati") <= catalog.today("")


@rig
def test_bigquery_names_are_completed_without_a_call(warehouse):
    warehouse.rig.requests.clear()
    catalog = catalog_for(warehouse.config)
    assert catalog.resolve(("d", "T")) == catalog.resolve(("demo-project.d.T",)) == ("demo-project", "d", "T")
    assert catalog.resolve(("d", "t"), within=("other", "e", "v")) == ("other", "d", "t")
    assert catalog.resolve(("example.com:shop.d", "t")) == ("example.com:shop", "d", "t")
    for odd in ("t", "d.*_events", "d.t$20240101", "d.__TABLES__", "_SESSION.t", "region-us.INFORMATION_SCHEMA.JOBS"):
        assert catalog.table(catalog.resolve((odd,)), True).doubt, odd
    assert not warehouse.rig.requests


@rig
def test_the_runners_own_table_costs_one_call(warehouse):
    warehouse.rig.requests.clear()
    warehouse.table("orders")
    assert len(warehouse.rig.requests) == 1
    assert warehouse.table("orders?alt=json").kind == "missing"


@rig
def test_a_count_is_labelled_metered_and_never_cached(warehouse):
    warehouse.run("create view {s}.v as select * from {s}.orders")
    warehouse.rig.jobs.clear()
    warehouse.rig.billed = len
    meter_queries(warehouse.config, {"job": "nightly"}, events := mock.Mock())
    warehouse.table("v", count_rows=True)
    warehouse.table("orders", count_rows=True)
    [job] = [job["configuration"] for job in warehouse.rig.jobs.values()]
    assert job["labels"]["dbt_runner_job"] == "nightly" and "dbt_invocation_id" in job["labels"]
    assert job["query"]["useQueryCache"] is False
    assert events.query_finished.call_args.args[1]["bytes_billed"] == len(job["query"]["query"])


@rig
def test_a_count_sees_rows_that_the_metadata_does_not(warehouse):
    first = warehouse.table("orders", count_rows=True)
    warehouse.rig.metadata.freeze("orders")
    warehouse.rig.rows(ADD.replace("{s}", "{dataset}"))
    assert warehouse.table("orders") == first
    counted = warehouse.table("orders", count_rows=True)
    assert counted.rows == 3 and counted.stamp != first.stamp and counted.content != first.content


@bigquery
def test_streamed_rows_are_counted_and_doubted(warehouse):
    if warehouse.rig:
        warehouse.rig.metadata.buffer("orders")
        warehouse.run(ADD)
    else:
        assert not warehouse.client.insert_rows_json(f"{warehouse.schema}.orders", [{"id": 3, "state": "new"}])
    found = warehouse.table("orders", count_rows=True)
    assert (found.rows, found.doubt) == (3, "has a streaming buffer")


@bigquery
def test_a_load_moves_the_stamp(warehouse):
    from google.cloud.bigquery import LoadJobConfig

    first, client, name = warehouse.table("orders"), warehouse.client, f"{warehouse.schema}.orders"
    config = LoadJobConfig(write_disposition="WRITE_TRUNCATE", schema=client.get_table(name).schema)
    client.load_table_from_file(io.BytesIO(b"8,new\n9,paid\n"), name, job_config=config).result()
    second = warehouse.table("orders")
    assert second.rows == first.rows and second.stamp != first.stamp


@bigquery
def test_a_job_names_the_tables_behind_its_views(warehouse):
    warehouse.run("create view {s}.a as select * from {s}.orders", "create view {s}.b as select * from {s}.a")
    job = warehouse.client.query(f"create table {warehouse.schema}.c as select * from {warehouse.schema}.b")
    job.result()
    assert "orders" in [table.table_id for table in warehouse.client.get_job(job.job_id).referenced_tables]


@bigquery
def test_a_required_partition_filter_leaves_the_metadata_to_stand_for_the_count(warehouse):
    warehouse.run(
        "create table {s}.days partition by day as select current_date() as day",
        "alter table {s}.days set options (require_partition_filter = true)",
    )
    found = warehouse.table("days", count_rows=True)
    assert (found.rows, found.doubt) == (1, None)
    for table in ("days", "orders"):
        warehouse.run(f"create row access policy some_rows on {{s}}.{table} filter using (true)")
        assert warehouse.table(table, count_rows=True).doubt == "has row access policies"


@bigquery
def test_what_expires_is_doubted(warehouse):
    warehouse.run(
        "create table {s}.days partition by day as select current_date() as day",
        "alter table {s}.days set options (partition_expiration_days = 3)",
        "alter table {s}.orders set options (expiration_timestamp = timestamp '2100-01-01')",
    )
    assert warehouse.table("days").doubt == "has partitions that expire"
    assert warehouse.table("orders").doubt == "is set to expire"


@bigquery
def test_a_materialized_view_is_a_view_and_javascript_is_doubted(warehouse):
    warehouse.run(
        "create materialized view {s}.states as select state, count(*) as n from {s}.orders group by state",
        "create function {s}.dice() returns float64 language js as 'return Math.random()'",
    )
    found = warehouse.table("states", count_rows=True)
    assert (found.kind, found.doubt) == ("view", None) and "group by state" in found.sql
    assert warehouse.routine("dice").doubt == "is a JavaScript function"


@rig
def test_each_sign_of_unseen_change_is_a_doubt(warehouse):
    def external(**fields):
        plain = {"sourceFormat": "CSV", "sourceUris": ["gs://a/b"]}
        return {"type": "EXTERNAL", "externalDataConfiguration": plain | fields}

    tagged = {"name": "a", "type": "STRING", "policyTags": {"names": ["secret"]}}
    for words, fields in {
        "max_staleness": {"maxStaleness": "0-0 0 4:0:0"},
        "change data capture": {"tableConstraints": {"primaryKey": {"columns": ["id"]}}},
        "an Iceberg": {"biglakeConfiguration": {"tableFormat": "ICEBERG"}},
        "legacy SQL": {"type": "VIEW", "view": {"query": "select 1"}},
        "definition": {"type": "MATERIALIZED_VIEW"},
        "kind of table": {"type": "MODEL"},
        "modification time": {"lastModifiedTime": None},
        "mask": {"schema": {"fields": [{"name": "r", "type": "RECORD", "fields": [tagged]}]}},
        "Sheet": external(sourceFormat="GOOGLE_SHEETS"),
        "Iceberg": external(sourceFormat="ICEBERG"),
        "outside Cloud Storage": external(sourceUris=["s3://a/b"]),
        "manifest": external(fileSetSpecType="FILE_SET_SPEC_TYPE_NEW_LINE_DELIMITED_MANIFEST"),
        "cached list": external(metadataCacheMode="MANUAL"),
    }.items():
        warehouse.run("create or replace table {s}.odd as select 1 as id")
        warehouse.rig.metadata.describe_as("odd", **fields)
        assert words in warehouse.table("odd", count_rows=True).doubt

    warehouse.run("create function {s}.far() returns int64 remote with connection `us.c` options (endpoint = 'x')")
    assert warehouse.routine("far").doubt == "is a remote function"
    warehouse.rig.metadata.dataset_fields = {"type": "LINKED"}
    assert catalog_for(warehouse.config).table(warehouse.name("orders"), True).doubt == "is in a linked dataset"


@rig
def test_an_external_table_is_its_files(warehouse, monkeypatch):
    definition = {"sourceFormat": "CSV", "sourceUris": [f"gs://{BUCKET}/in/*.csv"]}
    warehouse.rig.metadata.describe_as("orders", type="EXTERNAL", externalDataConfiguration=definition)
    warehouse.rig.jobs.clear()
    with FakeStorage() as storage:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", storage.url)
        warehouse.catalog, storage.page_size = catalog_for(warehouse.config), 1
        assert "no file" in warehouse.table("orders", True).doubt
        stamps = set()
        for name in ("in/a.csv", "in/a.csv", "in/day=1/b.csv"):
            storage.put(name)
            stamps.add(warehouse.table("orders", True).stamp)
        storage.put("in/notes.txt")
        last = warehouse.table("orders", True)
        assert len(stamps) == 3 and last.stamp in stamps and not last.doubt
        definition["csvOptions"] = {"skipLeadingRows": "1"}
        assert warehouse.table("orders", True).stamp not in stamps

        for number in range(metadata.MOST_PAGES):
            storage.put(f"in/{number}.csv")
        assert warehouse.table("orders", True).doubt == "has too many files to list"
        storage.denied.add((BUCKET, "storage.objects.list"))
        assert warehouse.table("orders", True).doubt.endswith("permission storage.objects.list")
    assert not warehouse.rig.jobs


@rig
def test_a_denial_names_the_permission(warehouse):
    metadata = warehouse.rig.metadata
    warehouse.run("create table {s}.days as select 1 as id")
    metadata.describe_as("days", requirePartitionFilter=True)
    for permission, ask in {
        "datasets.get": lambda: warehouse.table("orders", True),
        "tables.get": lambda: warehouse.table("orders"),
        "tables.getData": lambda: warehouse.table("orders", True),
        "jobs.create": lambda: warehouse.table("orders", True),
        "rowAccessPolicies.list": lambda: warehouse.table("days", True),
        "routines.get": lambda: warehouse.routine("f"),
    }.items():
        metadata.denied = {f"bigquery.{permission}"}
        assert ask().doubt == f"cannot be checked without the permission bigquery.{permission}"


@rig
def test_a_passing_fault_is_retried_and_a_lasting_one_is_a_doubt(warehouse, monkeypatch):
    warehouse.rig.fault = in_turn(lambda _: True, error(403, reason="rateLimitExceeded"))
    assert warehouse.table("orders").rows == 2
    monkeypatch.setattr(metadata, "_PATIENCE_SECONDS", 0.01)
    warehouse.rig.fault = lambda *_: error(503)
    found = warehouse.table("orders")
    assert (found.kind, found.doubt) == ("table", "could not be checked: injected fault")


def test_calls_are_paced():
    waits = []
    pace = metadata.Pace(2, now=lambda: 10.0, sleep=waits.append)
    for _ in range(5):
        pace.wait()
    assert waits == [0, 0, 1, 1, 2]


def test_stamps_move_on_the_rig_with_no_emulator(tmp_path):
    with on_rig(tmp_path, None, metadata_only=True) as warehouse:
        warehouse.run(ORDERS)
        first = warehouse.table("orders", count_rows=True)
        warehouse.rig.rows(ADD.replace("{s}", "{dataset}"))
        second = warehouse.table("orders", count_rows=True)
        assert (second.doubt, second.rows) == (None, first.rows + 1) and second.stamp != first.stamp


@rig
def test_another_adapter_is_always_doubted(warehouse):
    warehouse.catalog = OtherWarehouse(DbtConnection(warehouse.config, mock.Mock()))
    first = warehouse.table("orders", count_rows=True)
    warehouse.run(ADD)
    assert (first.kind, first.rows, warehouse.table("orders", count_rows=True).rows) == ("table", 2, 3)
    assert (warehouse.table("orders").rows, warehouse.table("nothing").kind) == (None, "missing")
    assert "cannot check" in first.doubt and warehouse.routine("f").doubt


@rig
def test_a_wildcard_is_stamped_by_its_shards(warehouse, monkeypatch):
    def stamp_after(*statements):
        warehouse.run(*statements)
        found = warehouse.table("events_*", True)
        return found.doubt or found.stamp

    assert stamp_after() == "matches no table"
    first = stamp_after(*(f"create table {{s}}.events_{day} as select 1 as id" for day in (1, 2)))
    assert stamp_after("create table {s}.other as select 1 as id") == first
    changes = ["insert {s}.events_1 (id) values (2)", "create table {s}.events_3 (id int64)", "drop table {s}.events_1"]
    assert len({first, *map(stamp_after, changes)}) == 4
    warehouse.rig.metadata.buffer("events_2")
    assert stamp_after() == "has the shard events_2, which has a streaming buffer"
    monkeypatch.setattr("runner.warehouse.bigquery.warehouse.MOST_SHARDS", 1)
    assert stamp_after() == "has more than 1 shards"


@rig
@pytest.mark.parametrize("mask", [{"dataPolicyList": {"dataPolicies": [{}]}}, {"dataGovernanceTagsInfo": {"a": "b"}}])
def test_a_masked_column_is_a_doubt(warehouse, mask):
    warehouse.run("create table {s}.t as select 1 as id")
    warehouse.rig.metadata.describe_as("t", schema={"fields": [{"name": "id", "type": "INTEGER", **mask}]})
    assert warehouse.table("t", True).doubt == "has columns that a policy may mask"


@rig
def test_descriptions_and_labels_are_fittings_of_a_view_and_not_its_stamp(warehouse):
    warehouse.run("create view {s}.v as select 1 as id")
    bare = warehouse.table("v")
    fields = [{"name": "id", "type": "INTEGER", "description": "Its key."}]
    warehouse.rig.metadata.describe_as("v", description="A view.", labels={"a": "b"}, schema={"fields": fields})
    fitted = warehouse.table("v")
    assert (fitted.stamp, len(bare.fittings()), len(fitted.fittings())) == (bare.stamp, 0, 3)
