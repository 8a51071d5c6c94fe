"""Which incremental models a second run on the same inputs leaves as they are."""

import pytest

from runner.project.node import Compiled, Loading, Repeat
from runner.reuse.repeats import Repetition
from runner.sql import default_schema

OWN = "`shop`.`sales`.`orders`"
MARK = f"(select max(ts) from {OWN})"
SAFE, AFTER_HOOKS, UNSAFE = Repeat.SAFE, Repeat.AFTER_HOOKS, Repeat.UNSAFE


def verdict(sql, pre=(), post=(), queries=(), answers=None, project=(), key=(), written=None, dialect="bigquery"):
    """`queries` and SQL that does not parse are a rehearsal's. Each of `answers` is one column."""
    compiled = Compiled(
        sql,
        pre,
        {hook: [hook] for hook in post},
        queries=[*queries, *(answers or ())],
        answers={query: [[value] for value in column] for query, column in (answers or {}).items()},
        is_rehearsed=bool(queries) or "cast( as )" in sql or "as ()" in sql,
    )
    loading = Loading(("shop", "sales", "orders"), ("shop", "sales"), key, written or " ".join([*pre, *post]))
    return Repetition(loading, compiled, dialect).verdict(lambda: project, ["run-1234"])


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
    expected = SAFE if is_own else UNSAFE
    assert verdict(f"select * from raw where ts > (select max(ts) from {name})", dialect=dialect) is expected
    assert verdict("select 1", project=[f"truncate table {name}"], dialect=dialect) is expected


@pytest.mark.parametrize(
    "sql",
    [
        f"select * from raw where ts > {MARK}",
        f"select * from raw where a = 1 and ({MARK} < ts)",
        f"select * from raw where ts > coalesce({MARK}, '2000-01-01')",
        f"select * from raw where ts > {MARK} or {MARK} is null",
        f"select * from raw where day >= date_add({MARK}, interval 1 day)",
        f"select * from raw where day = {MARK} + 1",
        f"select * from raw where day between {MARK} + 1 and current_date - 1",
        f"select * from raw where ts > (select coalesce(max(ts), current_date - 30) from {OWN})",
        f"select * from raw where ts > greatest({MARK}, current_date - 7)",
        f"select * from raw where day > (select date(max(ts)) from {OWN})",
        f"with n as (select * from raw where ts > {MARK}) select * from users right join n using (u)",
        f"select * from raw where ts < (select min(ts) from {OWN})",
        f"with m as (select max(id) as id from {OWN}) select r.* from raw r, m where r.id > m.id",
        f"with m as (select max(id) as top from {OWN}) select * from raw join m on id > top",
        f"with m as (select max(id) as top from {OWN}), j as (select * from raw, m) select * from j where id > top",
        f"with own as (select * from {OWN}) select * from raw where id > (select max(id) from own)",
        f"with new_rows as (select * from raw where ts > {MARK}) select * from new_rows left join users using (u)",
        f"with n as (select u from raw where ts > {MARK}) select * from raw where u in (select u from n)",
        f"with f as (select *, ts > {MARK} as is_new from raw) select * from f where is_new",
        f"select * from a where ts > {MARK} union all select * from b where ts > {MARK}",
        f"select * from (select * from a union all select * from b) where ts > {MARK}",
        f"select u from raw group by u having max(ts) > {MARK}",
        f"select * from raw left join {OWN} o using (id) where o.id is null",
        f"with o as (select * from {OWN} qualify row_number() over (partition by id order by ts desc) = 1) "
        "select * from raw r left join o using (id) where o.id is null or o.hash != r.hash",
        f"select r.* from raw r left join {OWN} o on o.k = r.id and o.d = r.d where o.k is null",
        f"with j as (select r.*, o.id as old from raw r left join {OWN} o on o.id = r.id) "
        "select * from j where old is null",
        f"select * from raw left join (select id, 1 as found from {OWN}) o using (id) where o.found is null",
        f"select * from raw where not (ts <= {MARK})",
        f"with f as (select *, id in (select id from {OWN}) as is_old from raw) select * from f where not is_old",
        f"select * from raw where id not in (select id from {OWN})",
        f"select * from raw r where not exists (select 1 from {OWN} o where o.id = r.id)",
        f"select * from raw r where (select count(*) from {OWN} o where o.id = r.id) = 0",
        f"select * from raw except distinct select * from {OWN}",
        "select null as id from raw where 1 = 0",
        "select * from raw limit 0",
        "select * from raw where ts > _dbt_max_partition",
        "select * from raw where day > (select max(partition_id) from sales.INFORMATION_SCHEMA.PARTITIONS "
        "where table_name = 'orders')",
        f"declare top timestamp default {MARK}; select * from raw where ts > top",
        f"declare top timestamp; set top = {MARK}; select * from raw where ts > top",
        # A template that got no answer to its query may render to SQL that does not parse.
        f"select cast( as ) from raw where ts > {MARK}",
        f"with u as (), mark as (select max(id) id from {OWN}) select * from u, mark where u.id > mark.id",
        f"with u as () select * from u left join {OWN} o using (id) where o.id is null",
        f"with u as () select u.id from u, {OWN} t group by u.id having u.id > max(t.id)",
    ],
)
def test_sql_that_keeps_its_own_rows_out(sql):
    assert verdict(sql) is SAFE


@pytest.mark.parametrize(
    "sql",
    [
        "select * from raw -- _dbt_max_partition",
        f"select * from raw where ts >= {MARK}",
        f"select * from raw where ts = {MARK}",
        f"select * from raw where ts != {MARK}",
        f"select * from raw where not (ts < {MARK})",
        f"select * from raw r left join {OWN} o using (id) where o.id is null or o.hash != r.hash",
        f"select * from raw r left join {OWN} o using (id) where o.closed_at is null",
        f"select * from raw r left join {OWN} o using (id) where not o.is_closed",
        f"declare top timestamp; set top = (select max(ts) - 3 from {OWN}); select * from raw where ts > top",
        f"select * from raw where ts > timestamp_add({MARK}, interval -3 day)",
        f"select * from raw where ts > (select timestamp_trunc(max(ts), day) from {OWN})",
        f"select * from raw where ts + 3 > {MARK}",
        f"select * from raw where ts > least({MARK}, current_date - 3)",
        f"select * from raw where ts > {MARK} or true",
        f"select * from raw where current_timestamp > {MARK}",
        f"declare top timestamp default {MARK}; select * from raw where ts >= top and v > 0",
        f"with n as (select * from raw where ts > {MARK}) select * from n full join users using (u)",
        f"select * from raw where ts < {MARK}",
        f"select * from raw where ts > timestamp_sub({MARK}, interval 3 day)",
        f"select * from raw where ts > (select max(ts) - 3 from {OWN})",
        f"select * from raw where ts > {MARK} or is_open",
        f"select * from raw where ts > (select min(ts) from {OWN})",
        f"select * from raw where id in (select id from {OWN})",
        f"select * from raw left join {OWN} o using (id)",
        f"select * from raw left join {OWN} o using (id) where o.id is not null",
        f"select * from raw left join {OWN} o using (id) where raw.deleted is null",
        f"select * from a where ts > {MARK} union all select * from b",
        f"with unused as (select * from raw where ts > {MARK}) select * from raw",
        f"with m as (select max(sk) as m from {OWN}) select m + row_number() over () as sk from raw, m where a > 1",
        f"select ts > {MARK} as is_new from raw",
        f"select {MARK} + 1 as id",
        f"select (select count(*) from {OWN}) + 1, (select sum(v) from raw)",
        "select * from raw where ts >= _dbt_max_partition",
        "select * from raw where day > (select max(partition_id) from sales.INFORMATION_SCHEMA.PARTITIONS "
        "where table_name = 'other')",
        f"select cast( as ), {MARK} from raw",
        f"select cast( as ) from raw where ts >= {MARK}",
    ],
)
def test_sql_that_would_add_them_again(sql):
    assert verdict(sql) is UNSAFE


@pytest.mark.parametrize(
    ("sql", "around", "expected"),
    [
        ("select * from raw where ts > '2026'", {"queries": [MARK]}, SAFE),
        ("select * from raw where ts >= '2026'", {"queries": [MARK]}, UNSAFE),
        (
            "select * from raw where ts > '2026-01-01 10:00:00'",
            {"answers": {MARK[1:-1]: ["2026-01-01 10:00:00"]}},
            SAFE,
        ),
        ("select * from raw where ts >= '2026-01-01' and v > 0", {"answers": {MARK[1:-1]: ["2026-01-01"]}}, UNSAFE),
        ("select * from raw where ts > '1900-01-01'", {"answers": {MARK[1:-1]: ["None"]}}, SAFE),
        # Jinja has looked back, or cut the time short.
        ("select * from raw where ts > '2025-12-29'", {"answers": {MARK[1:-1]: ["2026-01-01"]}}, UNSAFE),
        ("select * from raw where ts > '2026-01-10'", {"answers": {MARK[1:-1]: ["2026-01-10 10:00:00"]}}, UNSAFE),
        ("select * from raw where ts > '2026-01-10'", {"answers": {MARK[1:-1]: ["2026-01-10 00:00:00+00:00"]}}, SAFE),
        ("select * from raw where ts > '2026-01-10T10:00'", {"answers": {MARK[1:-1]: ["2026-01-10 10:00:00"]}}, SAFE),
        ("select * from raw where day > '2026-01-10'", {"answers": {MARK[1:-1]: ["2026-01-10 10:00:00"]}}, SAFE),
        ("select * from raw where f not in ('a', 'b')", {"answers": {f"select f from {OWN}": ["a", "b"]}}, SAFE),
        (
            "select * from raw where f in ('a', 'b') and v > 0",
            {"answers": {f"select f from {OWN}": ["a", "b"]}},
            UNSAFE,
        ),
        ("select * from raw limit 9 offset 7", {"answers": {f"select count(*) as n from {OWN}": ["7"]}}, SAFE),
        (
            "select * from raw where ts > (select ts from w)",
            {"pre": [f"create temp table w as select {MARK} ts"]},
            SAFE,
        ),
        (
            "select * from raw where ts > (select ts from w)",
            {"pre": [f"create temp table w as select {MARK} - 3 as ts"]},
            UNSAFE,
        ),
        (
            "select * from raw where ts > getvariable('top')",
            {"pre": ["set variable top = (select max(ts) from sales.orders)"], "dialect": "duckdb"},
            SAFE,
        ),
        ("select * from raw where ts > 7", {"answers": {f"select max(ts) - 3 from {OWN}": ["7"]}}, UNSAFE),
        ("select * from raw where ts >= 7", {"answers": {f"select max(ts) + 1 from {OWN}": ["7"]}}, SAFE),
        ("select 7 as batch from raw where ok", {"answers": {f"select max(batch) + 1 from {OWN}": ["7"]}}, UNSAFE),
        ("select * from raw where ok", {"pre": [f"insert sales.archive select * from {OWN} where old"]}, UNSAFE),
        ("select * from raw", {"pre": [f"delete {OWN} where id in (select id from erasures)"]}, UNSAFE),
        ("select * from raw", {"pre": [f"delete {OWN} where amount = 0"]}, UNSAFE),
        ("select * from raw", {"pre": [f"delete {OWN} where region = 'eu'"], "written": "{{ var('region') }}"}, SAFE),
        ("select * from raw join sales.d using (k)", {"post": ["update sales.d set seen = true where true"]}, UNSAFE),
        ("select * from sales.i where not done", {"post": ["update sales.i set done = true where true"]}, AFTER_HOOKS),
        ("select * from sales.l", {"pre": ["insert sales.l select 1"], "post": ["truncate table sales.l"]}, UNSAFE),
        ("select 8 as batch from raw", {"queries": [f"select max(batch) from {OWN}"]}, UNSAFE),
        ("select * from raw limit 9 offset 0", {"queries": [f"select count(*) as n from {OWN}"]}, SAFE),
        ("select * from t", {"pre": [f"create temp table t as select * from raw where ts > {MARK}"]}, SAFE),
        ("select 1", {"pre": [f"begin delete {OWN} where true; end"]}, SAFE),
        ("select 1", {"pre": [f"if case when true then true end then delete from {OWN} where true; end if"]}, SAFE),
        ("select '2026-01-01' as day", {"pre": [f"delete {OWN} where day = '2026-01-01'"]}, SAFE),
        ("select 1", {"pre": [f"delete {OWN} where day >= current_date - 3"]}, SAFE),
        ("select * from raw", {"pre": [f"delete {OWN} where id in (select id from raw)"]}, SAFE),
        ("select 'eu' as region", {"pre": [f"delete {OWN} where region = 'eu'"]}, SAFE),
        ("select 1", {"pre": [f"delete {OWN} where day < current_date - 90"]}, UNSAFE),
        ("select 1", {"pre": [f"delete {OWN} where current_date - 90 > day and kind = 'log'"]}, UNSAFE),
        ("select 1", {"pre": [f"delete {OWN} where date_diff(current_date, day, day) > 90"]}, UNSAFE),
        ("select 1", {"pre": [f"delete {OWN} where id is null"]}, UNSAFE),
        ("select 1", {"pre": [f"create table sales.backup clone {OWN}"]}, UNSAFE),
        ("select 1", {"pre": [f"copy {OWN} to 'backup.parquet'"]}, UNSAFE),
        ("select 1", {"pre": [f"execute immediate 'delete {OWN} where true'"]}, UNSAFE),
        ("select 1", {"post": [f"delete {OWN} where day < (select max(day) - 90 from {OWN})"]}, UNSAFE),
        ("select 1", {"post": [f"create or replace table {OWN} as select distinct * from {OWN}"]}, SAFE),
        ("select 1", {"post": [f"delete {OWN} a where n < (select max(n) from {OWN} b where a.id = b.id)"]}, SAFE),
        ("select * from raw where ts > (select ts from sales.m)", {"post": ["update sales.m set ts = 1"]}, AFTER_HOOKS),
        ("select * from raw where ts >= (select ts from sales.m)", {"post": ["update sales.m set ts = 1"]}, UNSAFE),
        ("select * from raw where ts > (select ts from other.m)", {"post": ["update sales.m set ts = 1"]}, UNSAFE),
        ("select * from sales.landing", {"post": ["delete sales.landing where true"]}, AFTER_HOOKS),
        ("select * from sales.landing", {"post": ["delete sales.landing where day < current_date - 9"]}, UNSAFE),
        ("select * from sales.b", {"post": ["alter table sales.b set options (labels = [('a', 'b')])"]}, UNSAFE),
        (
            "select * from sales.s",
            {"pre": ["create or replace table sales.s as select 1"], "post": ["drop table sales.s"]},
            UNSAFE,
        ),
        (
            "select * from raw where f not in (select f from sales.s)",
            {"pre": ["delete sales.s where old"], "post": ["insert sales.s select 1"]},
            AFTER_HOOKS,
        ),
    ],
)
def test_what_its_jinja_and_its_hooks_do(sql, around, expected):
    assert verdict(sql, **around) is expected


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select id as k, generate_uuid() as trace, current_timestamp() as at from raw", SAFE),
        ("select md5(concat(id, '-', current_date)) as k from raw", SAFE),
        (f"select id + 1 as k from raw where ts >= {MARK}", SAFE),
        ("select timestamp_trunc(current_timestamp(), month) as k from raw", SAFE),
        (f"select k from unnest(generate_date_array({MARK} + 1, current_date)) k", SAFE),
        ("select sales.key_of(id) as k from raw", SAFE),
        ("select cast( as )", SAFE),
        (f"select k, coalesce(o.total, 0) + r.v as total from raw r left join {OWN} o using (k)", UNSAFE),
        (f"select k, sum(v) as v from (select k, v from {OWN} union all select k, v from raw) group by k", UNSAFE),
        (f"select k, o.total + r.v as total from raw r left join {OWN} o using (k) where r.ts > {MARK}", SAFE),
        (f"select k, greatest(o.top, r.v) as top, r.a + r.b as c from raw r left join {OWN} o using (k)", SAFE),
        (f"select k, (select max(n) from {OWN}) + 1 as n from raw", SAFE),
        ("select generate_uuid() as k from raw", UNSAFE),
        ("with a as (select generate_uuid() as u from raw), b as (select md5(u) as K from a) select * from b", UNSAFE),
        ("select concat(id, 'run-1234') as k from raw", UNSAFE),
        ("select concat(id, cast(current_timestamp() as string)) as k from raw", UNSAFE),
        (f"select {MARK} + row_number() over () as k from raw", UNSAFE),
        (f"select generate_uuid() as k from raw where ts > {MARK}", SAFE),
        (f"select coalesce(o.k, generate_uuid()) as k from raw left join {OWN} o using (id)", SAFE),
    ],
)
def test_a_merge_needs_a_key_that_comes_out_the_same(sql, expected):
    assert verdict(sql, key=["k"]) is expected


@pytest.mark.parametrize(
    ("dialect", "settings", "schema"),
    [("duckdb", {}, "main"), ("duckdb", {"search_path": "prod,main"}, "prod"), ("postgres", {}, "sales")],
)
def test_where_a_short_name_is_looked_for(dialect, settings, schema):
    assert default_schema("sales", settings, dialect) == schema
