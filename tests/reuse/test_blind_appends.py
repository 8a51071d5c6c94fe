import pytest

from runner.reuse.blind_appends import is_blind, reads_only_watermark
from runner.sql import default_schema

OWN = "`shop`.`sales`.`orders`"


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ([f"select * from raw where ts > (select max(ts) from {OWN})"], True),
        ([f"select * from raw where ts > (select coalesce(max(ts), '2000-01-01') from {OWN})"], True),
        (["select * from raw where ts < '2020-01-01'", f"select min(ts) from {OWN}"], True),
        ([f"select id, total + 1 as total from {OWN}"], False),
        ([f"select max(v) from raw join {OWN} using (id)"], False),
        (
            [f"select * from raw where ts > (select max(ts) from {OWN})", f"update {OWN} set v = v + 1 where true"],
            False,
        ),
        (["select max(ts) from raw"], False),
    ],
)
def test_only_a_watermark_lets_the_size_of_a_table_stand_for_its_rows(statements, expected):
    assert reads_only_watermark(("shop", "sales", "orders"), ("shop", "sales"), statements, "bigquery") is expected


def blind(dialect, first, last=(), project_hooks=()):
    return is_blind(("shop", "sales", "orders"), ("shop", "sales"), first, last, project_hooks, dialect)


@pytest.mark.parametrize(
    ("dialect", "name", "is_own"),
    [
        ("duckdb", '"shop"."sales"."orders"', True),
        ("duckdb", "Sales.ORDERS", True),
        ("duckdb", "orders", True),
        ("duckdb", '"landing"."sales"."orders"', False),
        ("duckdb", '"sales.orders"', False),
        ("duckdb", "raw.orders", False),
        ("bigquery", "`shop.sales.orders`", True),
        ("bigquery", "sales.orders", True),
        ("bigquery", "sales.Orders", False),
        ("bigquery", "other-project.sales.orders", False),
        ("unheard of", "sales.orders", True),
    ],
)
def test_only_its_whole_name_is_its_own_table(dialect, name, is_own):
    assert blind(dialect, [f"select * from raw where ts > (select max(ts) from {name})"]) is not is_own
    assert blind(dialect, ["select 1"], project_hooks=[f"truncate table {name}"]) is not is_own


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ([f"select * from raw left join {OWN} o using (id) where o.id is null"], [], False),
        (["select * from raw where ts > _dbt_max_partition"], [], False),
        (["select * from raw -- _dbt_max_partition"], [], True),
        ([f"begin delete {OWN} where true; end", "select 1"], [], False),
        ([f"create table sales.backup clone {OWN}", "select 1"], [], True),
        ([f"select (select max(batch) from {OWN}) as batch from raw"], [f"delete {OWN} where id < 0"], True),
        (["select 1"], [f"create or replace table {OWN} as select distinct * from {OWN}"], False),
        (["select * from raw where ts > (select ts from sales.marks)"], ["update sales.marks set ts = 1"], False),
        (["select * from raw where ts > (select ts from other.marks)"], ["update sales.marks set ts = 1"], True),
        # A template that got no answer to its query may render to SQL that does not parse.
        ([f"select cast( as ) from raw where ts > (select max(ts) from {OWN})"], [], False),
        ([f"select cast( as ), (select max(batch) from {OWN}) from raw"], [], True),
        ([f"with u as (), mark as (select max(id) id from {OWN}) select * from u, mark"], [], False),
        ([f"with u as () select * from u left join {OWN} o using (id) where o.id is null"], [], False),
        ([f"if case when true then true end then delete from {OWN} where true; end if", "select 1"], [], False),
        ([f"select count(*) as n from {OWN}", "select * from raw limit 9 offset 0"], [], False),
        ([f"select (select count(*) from {OWN}) + 1, (select sum(v) from raw)"], [], True),
        (["select * from sales.batch"], ["alter table sales.batch set options (labels = [('a', 'b')])"], True),
        (["create or replace table sales.s as select 1", "select * from sales.s"], ["drop table sales.s"], True),
        (["delete sales.s where old", "select * from raw join sales.s using (f)"], ["insert sales.s select 1"], False),
        ([f"with u as () select u.id from u, {OWN} t group by u.id having u.id > max(t.id)"], [], False),
        ([f"copy {OWN} to 'backup.parquet'", "select 1"], [], True),
        ([f"execute immediate 'delete {OWN} where true'", "select 1"], [], True),
    ],
)
def test_an_append_is_blind_unless_it_is_seen_not_to_be(first, last, expected):
    assert blind("bigquery", first, last) is expected


@pytest.mark.parametrize(
    ("dialect", "settings", "schema"),
    [("duckdb", {}, "main"), ("duckdb", {"search_path": "prod,main"}, "prod"), ("postgres", {}, "sales")],
)
def test_where_a_short_name_is_looked_for(dialect, settings, schema):
    assert default_schema("sales", settings, dialect) == schema
