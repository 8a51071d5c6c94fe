import logging
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import duckdb
import pytest
from sqlglot import exp

from runner.sql import Effects, effects, vocabulary
from runner.sql.reader import MAX_CHARACTERS

BQ, DUCK = "bigquery", "duckdb"
RUN = ("3f2a-77", "2026-03-04 05:06", "2026-03-04T05:06")


def cases(both=(), bigquery=(), duck=()):
    rows = [(BQ, row) for row in (*both, *bigquery)] + [(DUCK, row) for row in (*both, *duck)]
    return [(dialect, *row) if isinstance(row, tuple) else (dialect, row) for dialect, row in rows]


def beyond_reads(reading):
    return replace(reading, tables=frozenset(), ranked=frozenset())


def dotted(names):
    return " ".join(sorted("/".join(name) for name in names))


@pytest.mark.parametrize(
    ("dialect", "sql"),
    cases(
        both=[
            "select id, count(*) as n from s.t where id is not null group by id having count(*) > 1",
            "select * from s.t qualify row_number() over (partition by a order by b desc nulls last) = 1",
            "select sum(a) over (order by b rows between 1 preceding and current row), lag(a) over w from s.t "
            "window w as (order by b)",
            "select case when a in (1, 2) then 'now()' else coalesce(nullif(b, ''), trim(c)) end from s.t -- rand()",
            "select a from s.t except distinct select a from s.u union all select 1 order by 1 limit 2 offset 1",
            "select extract(year from d), cast(a as numeric), a || b, t.now, today from s.t group by rollup (a)",
            "select * from s.t pivot (sum(a) for b in ('x', 'y' as z))",
            "select * from s.t unpivot (a for b in (c, d))",
        ],
        bigquery=[
            "select to_hex(md5(cast(coalesce(cast(a as string), '_') as string))), farm_fingerprint(a), sha256(a)",
            "select datetime_add(cast(d as datetime), interval 1 day), timestamp_trunc(t, week(monday)), last_day(d)",
            "select safe.parse_date('%F', a), safe_cast(a as int64), safe_divide(a, b), safe.st_geogfromtext(a)",
            "select split(a, '-')[safe_offset(0)], regexp_extract(a, r'\\d'), format('%t', a), b'x', ieee_divide(a, b)",
            "select array(select as struct x, o from unnest(a) x with offset o), struct<a int64>(1), [1, 2] from s.t",
            "select json_value(a, '$.b'), json_query_array(a), to_json_string(t), json '{}', lax_int64(a.b) from s.t",
            "select st_distance(st_geogpoint(a, b), c), net.host(u), net.ip_from_string(u), hll_count.merge(h)",
            "select * except (a) replace (b + 1 as b), array_agg(a ignore nulls order by b limit 1)[offset(0)]",
            "select * from unnest(generate_date_array('2020-01-01', '2021-01-01')) as d, unnest([1]) as user",
            "select any_value(a having max b), string_agg(distinct a, ','), user, error('x') from s.t group by all",
            "create temp function f(x any type) returns int64 as (x + 1);\nselect f(a), safe.f(a) from s.t",
            "select safe.net.ip_from_string(a), safe.net.host(a), safe.hll_count.extract(a), search(a, 'b')",
            "from s.t |> where a > 1 |> aggregate count(*) as n group by b",
        ],
        duck=[
            "select md5(cast(a as text)), hash(a), d + interval (1) day, date_diff('day', a, b), age(a, b)",
            "select date_trunc('month', d), date_part('year', d), strftime(d, '%Y'), epoch_ms(d), a at time zone 'UTC'",
            "select list_transform(a, x -> x + 1), list_filter(a, lambda x: x > 1), [x for x in a], a[1:2], {'a': 1}",
            "select a ->> '$.b', json_extract_string(a, 'b'), regexp_matches(a, 'b'), a ~ 'b', a ilike 'b', a // 2",
            "select * from range(3), generate_series(1, 3) g(n), unnest([1]), (values (1)) v(a), json_each('[]')",
            "select distinct on (a) * exclude (b), min(columns('a.*')), count(*) filter (where a) from s.t",
            "select string_agg(a, ',' order by b), percentile_cont(0.5) within group (order by a), left(a, 1)",
            "select try_cast(a as int), a::decimal(9, 2), map {'a': 1}, unnest(a), ('a').upper().lower(), a ** 2",
            "select * from s.t asof join s.u on t.a >= u.a, lateral (select 1)",
            "select count() from s.t",
            "pivot s.t on a using sum(b) group by c",
            "unpivot s.t on a, b into name n value v",
            "create temp macro f(x) as x + 1; create temp macro g() as table select 1;\nselect f(1) from g()",
        ],
    ),
)
def test_ordinary_sql_is_pure(dialect, sql):
    assert beyond_reads(effects(sql, dialect, run_values=RUN)) == Effects(sql)


@pytest.mark.parametrize(
    ("dialect", "sql", "ranked"),
    cases(
        both=[
            ("select * from s.t where d = (select max(d) from s.u)", "s/u"),
            ("select * from s.t order by d desc limit 1", "s/t"),
            ("select * from s.t qualify d = max(d) over ()", "s/t"),
            ("select a, rank() over (order by sum(b)) from s.t group by a", "s/t"),
            ("select * from s.t qualify d = max(d) over (partition by id)", "s/t"),
            ("select * from s.t a where not exists (select 1 from s.u b where b.d > a.d)", "s/u"),
            ("select * from s.t where id not in (select id from s.u) and kind not in (1, 2)", "s/u"),
            ("select a.* from s.t a left join s.t b on b.d > a.d where b.d is null", "s/t"),
            ("select * from s.t union all select * from s.u order by d desc limit 2", "s/t s/u"),
            ("select array_agg(d order by d desc) from s.t", "s/t"),
            ("select id, sum(d), count(distinct e) from s.t left join s.u using (id) group by id", ""),
        ],
        duck=[
            ("select distinct on (id) * from s.t order by d desc", "s/t"),
            ("select * from s.t where d >= all (select d from s.u)", "s/u"),
            ("select max(d) from read_csv('*.csv')", "table"),
        ],
    ),
)
def test_what_picks_rows_by_other_rows_ranks_a_table(dialect, sql, ranked):
    assert dotted(effects(sql, dialect).ranked) == ranked


@pytest.mark.parametrize(
    ("dialect", "sql"),
    cases(
        both=[
            "",
            " ;\n-- nothing\n/* at all */",
            "begin; commit; begin transaction; commit transaction",
            "revoke select on s.t from a",
            "alter table s.t add primary key (a) not enforced, add constraint c foreign key (b) references s.u (b)",
            "create schema if not exists s",
        ],
        bigquery=[
            "grant `roles/bigquery.dataViewer` on table `p`.`s`.`t` to 'user:a@example.com', \"group:b@example.com\"",
            "alter table my-project-1.s.t set options (labels = [('a', 'b')], description = 'expiration_timestamp')",
            "alter view if exists `p.s.t` alter column a set options (description = '''x; y''')",
            "alter table s.t drop primary key if exists",
            "create search index i on s.t (all columns)",
        ],
        duck=[
            "comment on column s.t.a is 'x'",
            'create unique index if not exists i on "d"."s"."t" (a); drop index i',
            "analyze s.t; vacuum analyze; checkpoint",
            "set memory_limit = '1GB'; pragma threads=2",
        ],
    ),
)
def test_housekeeping_is_pure_and_touches_nothing(dialect, sql):
    assert effects(sql, dialect) == Effects(sql)


@pytest.mark.parametrize(
    ("dialect", "call"),
    cases(
        both=["current_timestamp", "current_timestamp()", "current_time", "date_trunc(day, current_timestamp)"],
        bigquery=[
            "date(current_timestamp, z)",
            "date(timestamp_sub(current_timestamp, interval 3 hour))",
            "current_datetime",
            "current_datetime('UTC')",
            "current_date(zone)",
            "safe.current_timestamp()",
        ],
        duck=[
            *("now()", "main.now()", "localtime", "localtimestamp", "get_current_timestamp()", "current_localtime()"),
            *("age(a)", "a.age()", "(a).age()", "ago(interval 1 day)", '"current_timestamp"', "'now'::timestamp"),
        ],
    ),
)
def test_clocks(dialect, call):
    reading = effects(f"select 1 from s.t where a < {call}", dialect)
    assert reading.impurity.startswith("calls ")
    assert reading.reads_clock
    assert not reading.is_opaque


@pytest.mark.parametrize(
    ("dialect", "call", "zone"),
    cases(
        both=[("current_date", ""), ("current_date()", ""), ("cast(cast(current_timestamp as timestamp) as date)", "")],
        bigquery=[("current_date('Asia/Tokyo')", "Asia/Tokyo"), ("date(current_timestamp(), 'UTC')", "UTC")],
        duck=[("today()", ""), ('"current_date"', ""), ("(now())::date", "")],
    ),
)
def test_the_date_is_an_input(dialect, call, zone):
    sql = f"select {call} as d"
    assert effects(sql, dialect) == Effects(sql, zones={zone})


@pytest.mark.parametrize(
    ("dialect", "sql", "reason"),
    cases(
        both=[
            ("select * from s.t tablesample system (10 percent)", "sample"),
            ("select session_user()", "session_user"),
            ("select ?", "parameter"),
            ("select 1 where a = 'run 3f2a-77'", "holds the id or the time of the run"),
        ],
        bigquery=[
            ("select rand()", "calls rand"),
            ("select generate_uuid()", "calls generate_uuid"),
            ("select @a, @@project_id", "parameter"),
            ("select * from s.t for system_time as of '2020-01-01'", "as of"),
            ("select aead.encrypt(a, b, c)", "aead.encrypt"),
            ("select ai.generate('a').result", "generate"),
            ("select 1 where a > _dbt_max_partition", "variable"),
            ("declare a int64 default 1; select a", "variable"),
            ("create temp function f() as (rand()); select f()", "rand"),
            ("create temp function f() returns int64 language js as 'return 1'; select f()", "not written in SQL"),
            ("create function s.f() as (1)", "creates the routine s.f"),
            ("alter table s.t set options (expiration_timestamp = '2030-01-01')", "expiry"),
            ("alter table s.t set options (description = 'a', max_staleness = interval 1 hour)", "staleness"),
            ("create table s.t options (partition_expiration_days = 1) as select 1", "expiry"),
        ],
        duck=[
            ("select random()", "calls random"),
            ("select nextval('a')", "nextval"),
            ("select getvariable('a')", "getvariable"),
            ("select current_schema", "current_schema"),
            ("select user", "user"),
            ("select * from s.t using sample 5", "sample"),
            ("select a::mood", "type"),
            ("set timezone = 'UTC'", "sets"),
        ],
    ),
)
def test_impure(dialect, sql, reason):
    reading = effects(sql, dialect, run_values=RUN)
    assert reason in reading.impurity
    assert not reading.is_opaque


@pytest.mark.parametrize(
    ("dialect", "sql", "tables", "writes"),
    cases(
        both=[
            ("call s.p(); delete from s.t where true", "", "s/t"),
            ("select from from s.t where )", "s/t", ""),
            ("select * from s.t where a = 'open", "s/t", ""),
            ("drop schema s cascade", "", ""),
            ("selct", "", ""),
        ],
        bigquery=[
            ("execute immediate 'select 1'", "", ""),
            ("begin insert into `p.s.t` select * from s.u; end", "s/u", "p/s/t"),
            ("if a then delete from s.t where true; end if", "", "s/t"),
            ("select * from external_query('c', 'select 1') join s.t using (a)", "s/t", ""),
            ("select * from ml.predict(model s.m, table s.t)", "s/m s/t", ""),
            ("select * from s.f(table s.t)", "s/f s/t", ""),
            ("from s.t |> order by rand() |> limit 1 |> order by a", "s/t", ""),
            ("load data into `p.s.t` from files (uris = ['gs://a/b'])", "", "p/s/t"),
            ("set @@dataset_id = 'a'", "", ""),
            ("create row access policy p on s.t grant to ('a') filter using (true)", "", ""),
        ],
        duck=[
            ("select * from 'a.csv', s.t", "s/t", ""),
            ('select * from "a.parquet"', "", ""),
            ("select * from a.csv", "", ""),
            ("select * from read_csv('a'), s.t", "s/t", ""),
            ("select * from read_parquet(['a'])", "", ""),
            ("select * from read_json_auto('a')", "", ""),
            ("select * from glob('*')", "", ""),
            ("select * from query_table('t')", "", ""),
            ("select * from query('select 1')", "", ""),
            ("select * from histogram(t, a)", "", ""),
            ("select * from duckdb_tables()", "", ""),
            ("copy s.t from 'a.csv'", "", "s/t"),
            ("copy s.t to 'a.csv'", "s/t", ""),
            ("select list_reverse_sort(a, (select b from s.t))", "s/t", ""),
            ("attach 'a.db'", "", ""),
            ("use s", "", ""),
            ("set search_path = 's'", "", ""),
        ],
    ),
)
def test_opaque_sql_still_lists_what_can_be_found(dialect, sql, tables, writes):
    reading = effects(sql, dialect)
    assert reading.is_opaque
    assert reading.impurity
    assert (dotted(reading.tables), dotted(reading.writes)) == (tables, writes)


@pytest.mark.parametrize(
    ("dialect", "sql", "tables"),
    cases(
        both=[
            ("with A as (select * from s.t) select * from a join s.a using (x)", "s/a s/t"),
            ("with a as (select * from a) select * from a", "a"),
            ("with a as (select * from b), b as (select 1) select * from a, b", "b"),
            ("select * from (with a as (select 1) select * from a), a", "a"),
            ("(with a as (select 1) select * from a) union all select * from a", "a"),
            ("with a as (select 1) select 1 union all select (select 1 from a)", ""),
            ("with recursive a as (select 1 union all select * from a) select * from a", ""),
            (
                "select (select 1 from a) from (b join c on exists (select 1 from d)) order by (select 1 from e)",
                "a b c d e",
            ),
            ("select * from s.s", "s/s"),
        ],
        bigquery=[
            ("select * from `a.b.c`, `d`.`e`.`f`, `g.h`.i, my-project.j.k", "a/b/c d/e/f g/h/i my-project/j/k"),
            ("select * from s.t, t.items as i left join i.parts", "s/t"),
            ("select (select 1 from t.items), array(select 1 from u.a.b) from s.t, s.x as u", "s/t s/x"),
            ("select * from s.t, unnest(a) as i where exists (select 1 from i.parts)", "s/t"),
            ("select * from `s.s` join `s.t` using (a)", "s/s s/t"),
            ("select * from `p`.`s`.`p` join `p`.`s`.`t` using (a)", "p/s/p p/s/t"),
            ("select * from s.t, unnest(`t`.items), unnest(`t`.a.b.c.d.e)", "s/t"),
            ("select * from (select * from s.t) as s", "s/t"),
            ("select * from a as s join (select * from s.t) using (x)", "a s/t"),
            ("with a as (select * from s.t) select * from a as s", "s/t"),
            ("select * from `example.com:p.s.t`", "example.com:p/s/t"),
            ("select * from `p.s.events_*`", "p/s/events_*"),
            ("select * from p.`region-us`.INFORMATION_SCHEMA.JOBS", "p/region-us/INFORMATION_SCHEMA/JOBS"),
            ("create temp function f() as ((select 1 from s.t)); select f()", "s/t"),
        ],
        duck=[
            ('select * from "d"."s"."T", s.t, t.items', "d/s/T s/t t/items"),
            ("with recursive a as (select * from a union all select 1) select * from a", "a"),
            ("from s.t select a", "s/t"),
            ("pivot s.t on a in (select a from s.u) using sum(b)", "s/t s/u"),
        ],
    ),
)
def test_tables(dialect, sql, tables):
    reading = effects(sql, dialect)
    assert (dotted(reading.tables), reading.impurity) == (tables, None)


@pytest.mark.parametrize(
    ("dialect", "sql", "tables", "writes"),
    cases(
        both=[
            ("insert into s.t (a) select a from s.u", "s/u", "s/t"),
            ("delete from s.t where a in (select a from s.t)", "s/t", "s/t"),
            ("update s.t set a = u.a from s.u where true", "s/u", "s/t"),
            ("merge into s.t using s.u on a when matched then update set a = 1", "s/u", "s/t"),
            ("truncate table s.t; drop view if exists s.v", "", "s/t s/v"),
            ("create or replace table s.t as select * from s.u", "s/u", "s/t"),
            ("create table if not exists s.t (a int not null)", "", "s/t"),
            ("alter table s.t add column a int", "", "s/t"),
            ("alter table s.t drop column a", "", "s/t"),
            ("alter table s.t rename to u", "", "s/t s/u"),
        ],
        bigquery=[("delete s.t where true", "", "s/t"), ("create table s.t clone s.u", "s/u", "s/t")],
        duck=[
            ("with t as (select 1) insert into t select * from t", "", "t"),
            ("delete from s.t using s.u where true", "s/u", "s/t"),
        ],
    ),
)
def test_writes(dialect, sql, tables, writes):
    reading = effects(sql, dialect)
    assert (dotted(reading.tables), dotted(reading.writes), reading.impurity) == (tables, writes, None)


@pytest.mark.parametrize(
    ("dialect", "sql", "routines"),
    cases(
        both=[
            ("select f(a), s.G(a), p.s.h(a).x", "f p/s/h s/G"),
            ("select * from s.f(1), g(2)", "g s/f"),
            ("select s.lower(a), s.sum(a) over ()", "s/lower s/sum"),
            ("select * from s.generate_series(1, 2)", "s/generate_series"),
        ],
        bigquery=[("select `p.s.f`(a), `p`.s.g(a), safe.s.h(a), s.rand()", "p/s/f p/s/g s/h s/rand")],
        duck=[
            ("select safe_divide(a, b), soundex(a), initcap(a)", "initcap safe_divide soundex"),
            ("select (a).f() from s.t, lateral g(a)", "f g"),
        ],
    ),
)
def test_routines(dialect, sql, routines):
    reading = effects(sql, dialect)
    assert (dotted(reading.routines), reading.impurity) == (routines, None)


STAMPED = "with a as (select id, current_timestamp as Loaded from s.t) "


@pytest.mark.parametrize(
    ("dialect", "sql"),
    cases(
        both=[
            "select id, cast(current_timestamp as string) as loaded, current_date as LOADED from s.t order by 1",
            "select id, timestamp '2026-03-04 05:06:07' as loaded, count(*) from s.t group by 1, 2",
            STAMPED + "select * from a",
            STAMPED + "select distinct a.loaded, count(*) over () from a join s.u using (id)",
            STAMPED + ", b as (select a.* from a) select id, max(loaded) as loaded from b group by id",
            STAMPED + "select * from a union all select * from (select 2, current_timestamp as loaded)",
        ],
        bigquery=["create temp function f() as (1);\n" + STAMPED + "select * except (loaded) from a"],
    ),
)
def test_an_audit_column_that_only_passes_is_forgiven(dialect, sql):
    assert effects(sql, dialect, run_values=RUN).audit_candidates == {"loaded"}
    reading = effects(sql, dialect, ["LOADED"], RUN)
    assert beyond_reads(reading) == Effects(reading.text)


@pytest.mark.parametrize(
    ("dialect", "sql"),
    cases(
        both=[
            STAMPED + "select * from a where loaded > id",
            STAMPED + "select * from a join s.u using (loaded)",
            STAMPED + "select * from a order by loaded",
            STAMPED + "select * from a order by 2",
            STAMPED + "select loaded as other from a",
            STAMPED + "select to_json(a) from a",
            STAMPED + "select 1, b from s.u union all select * from a",
            STAMPED + "select * from a except distinct select * from s.u",
            STAMPED + "select * from a pivot (count(*) for id in (1))",
            STAMPED + "select * from s.u where b in (select * from a)",
            STAMPED + "select *, rand() as r from a",
            "select * from s.t where b < (select current_timestamp as loaded)",
            "select distinct b < current_timestamp as loaded from s.t",
            "select rand() as loaded",
            "insert into s.t select current_timestamp as loaded",
            "create temp table a as select current_timestamp as loaded; select 1 from a where loaded > 1",
        ],
        bigquery=[
            STAMPED + "select (select as struct a.*) as b from a",
            "select struct(current_timestamp as loaded)",
        ],
        duck=[
            STAMPED + "select * from a natural join s.u",
            STAMPED + "select * from a as b(x, y)",
            STAMPED + "select #2 as b from a",
            STAMPED + "select hash(*columns(*)) from a",
            STAMPED + "select * from a order by all",
            "select now() as loaded, loaded + 1 as b",
            "select unnest(range(d, now(), interval 1 day)) as loaded from s.t",
        ],
    ),
)
def test_an_audit_column_that_can_change_anything_else_counts(dialect, sql):
    assert effects(sql, dialect, ["loaded"]).impurity
    assert "loaded" not in effects(sql, dialect).audit_candidates


@pytest.mark.parametrize("dialect", [BQ, DUCK])
def test_the_text_is_equal_between_runs_but_not_after_an_edit(dialect):
    def text(run_id, minute, seconds, prefix="é"):
        sql = (
            f"select '{prefix}:{run_id}' as run, cast('2026-03-04 {minute}:{seconds}+00:00' as timestamp) as loaded,\n"
            f"timestamp '2026-03-04T{minute}:{seconds}' as started from s.t"
        )
        values = [run_id, f"2026-03-04 {minute}", f"2026-03-04T{minute}", ""]
        reading = effects(sql, dialect, ["run", "loaded", "started"], values)
        assert reading.impurity is None
        assert effects(sql, dialect, ["other"], values).text == sql
        return reading.text

    assert text("3f2a", "05:06", "07.123456") == text("9b1c-0", "11:12", "13")
    assert text("3f2a", "05:06", "07") != text("3f2a", "05:06", "07", prefix="other")


@pytest.mark.parametrize(
    ("sql", "dialect"),
    [
        pytest.param("select " + "(" * 5000 + "1" + ")" * 5000, BQ, id="deep"),
        pytest.param("select 1" + " " * MAX_CHARACTERS, DUCK, id="long"),
        pytest.param("select " + "struct(" * 40 + "1" + ")" * 40, BQ, id="backtracking"),
        ("select 1", "no such dialect"),
        ("select \0 \ud800 `", BQ),
    ],
)
def test_bad_input_is_opaque(sql, dialect):
    reading = effects(sql, dialect)
    assert (reading.text, reading.is_opaque) == (sql, True)


def test_stars_that_double_at_each_level_are_not_counted_out():
    levels = "".join(f", a{n + 1} as (select *, * from a{n})" for n in range(60))
    assert effects(f"with a0 as (select now() as loaded){levels} from a60 order by 1", DUCK, ["loaded"]).impurity


def test_another_dialect_gets_what_sqlglot_knows():
    assert effects("select lower(a) from s.t", "postgres").tables == {("s", "t")}
    assert effects("select now()", "postgres").reads_clock


def test_nothing_is_logged_from_any_thread(caplog):
    texts = [f"call s.p({n}); select json_extract(a, '$$[') from s.t{n}" for n in range(20)]
    with caplog.at_level(logging.DEBUG), ThreadPoolExecutor(4) as pool:
        readings = list(pool.map(effects, texts, [BQ] * len(texts)))
    assert [reading.tables for reading in readings] == [{("s", f"t{n}")} for n in range(20)]
    assert not caplog.messages


def test_the_listed_kinds_exist():
    listed = vocabulary._SYNTAX_KINDS | vocabulary._FUNCTION_KINDS | vocabulary.CLOCK_KINDS | vocabulary.OPAQUE_KINDS
    assert not [kind for kind in listed if not hasattr(exp, kind)]


def test_nothing_that_duckdb_calls_unstable_is_pure():
    with duckdb.connect() as database:
        rows = database.sql("select function_name, stability, macro_definition from duckdb_functions()").fetchall()
    # `error` is volatile only so that it is not folded away.
    unstable = {name for name, stability, _ in rows if stability not in (None, "CONSISTENT")} - {"error"}
    assert {"random", "now"} <= unstable
    for name in unstable:
        reading = effects(f"select {name}()", DUCK)
        assert reading.impurity or reading.zones or reading.routines, name
    pure = vocabulary.PURE[DUCK]
    assert not unstable & pure
    for name, _, body in rows:
        if name in pure and body and name != "histogram":  # As a table function, it is opaque.
            assert not set(re.findall(r"\w+", body.lower())) & (unstable | vocabulary.CLOCKS), name


def test_syntax_that_duckdb_keeps_as_calls_is_no_routine():
    import duckdb

    with duckdb.connect() as database:
        database.sql("create view v as select trim('a'), extract(year from date '2020-01-01'), [1], {'a': 1}")
        [(kept,)] = database.sql("select sql from duckdb_views() where view_name = 'v'").fetchall()
    reading = effects(kept.partition(" AS ")[2], "duckdb")
    assert "main." in kept and (reading.impurity, set(reading.routines)) == (None, set())


def test_a_pivot_over_an_enum_depends_on_that_type():
    assert effects("select * from s.t pivot (sum(v) for k in kinds)", "duckdb").impurity


def test_a_word_right_after_a_closing_quote_is_no_part_of_the_name():
    assert effects('delete from "s"."events"where true', "duckdb").writes == {("s", "events")}


def test_a_trained_model_is_defined_as_a_routine_is():
    assert effects("create or replace model d.m options(model_type='kmeans') as select 1", "bigquery").defines == {
        ("d", "m")
    }
