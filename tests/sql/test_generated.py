"""Generated SQL is run on DuckDB, which shows what it really changes. EXAMPLES=5000 makes a long campaign of it."""

import contextlib
import os
from collections import Counter

import duckdb
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runner.sql import Action, effects, whole_name
from runner.sql.templates import may_be_script, may_have_answer, may_write, words_in
from runner.warehouse.base import Forbidden
from runner.worker.ci.guard import Territory, sift

seeded = settings(
    max_examples=int(os.environ.get("EXAMPLES", "60")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

HOME = ("memory", "main")
TABLES = ["t", "s.t", "s.u", 's."a.b; c"', "other.s.t"]
NAMES = [*TABLES, "T", "main.t", '"s"."T"', "memory . s . u", '"other".s."t"', "s.fresh", "fresh"]
QUERIES = [
    "select 7, 8",
    "from {b}",
    "select a + 1 as a, b from {b} where 'delete from t; --' <> $$'$$",
    "with t as (select 5 as a, 6 as b) select * from t union all select * from {b}",
    'select a, b as "it\'s" from {b} where a in (select max(a) from {a})',
]
STATEMENTS = [
    "{query}",
    "insert into {a} {query}",
    "insert into {a}(a, b) values (9, 9) returning a",
    "insert into {a} by name select 4 as a",
    "insert or replace into {a} values (1, 9)",
    "insert or ignore into {a} values (3, 9)",
    "insert into {a} values (1, 9) on conflict (a) do update set b = 5",
    "with w as ({query}), x as materialized (select 1) insert into {a} from w",
    "with t as (select 1 as a) delete from {a} where a = 1",
    "update {a} set b = b + 1",
    "update {a} as x set b = 0 from {b} as y where x.a = y.a",
    "delete from {a} as x using {b} as y where x.a = y.a",
    "truncate {a}",
    "truncate table {a}",
    "merge into {a} as x using {b} as y on x.a = y.a when matched then delete",
    "merge into {a} using (select 8 as a, 8 as b) using (a) when not matched then insert",
    "create table {a} as {query}",
    "create table if not exists {a} (a int, b int)",
    "create or replace table {a} as {query}",
    "create or replace view s.fresh as {query}",
    "drop table {a}",
    "drop table if exists {a} cascade",
    "drop view if exists {a}",
    "alter table {a} add column c int",
    "alter table if exists {a} drop b",
    "alter table {a} rename b to c",
    "alter table {a} rename to fresh",
    "alter table {a} alter b type text using b || 'x'",
    "copy {a} from '{file}'",
    "copy {a} (a, b) from '{file}' (header false)",
    "comment on table {a} is 'drop table t'",
    "create index i on {a} (b)",
    "analyze {a}",
    "explain analyze delete from {a}",
    "prepare p as delete from {a}; execute p",
    "drop schema s cascade",
    "use s",
    "set schema = 's'",
]


@st.composite
def statements(draw):
    text = draw(st.sampled_from(STATEMENTS)).replace("{query}", draw(st.sampled_from(QUERIES)))
    first, _, rest = text.partition(" ")
    gap = draw(st.sampled_from([" ", "\r\n\t", " /* ; it's */ ", "/* /* */ drop */", " -- from t;\n"]))
    text = draw(st.sampled_from(["", "/* dbt */ ", "\n"])) + draw(st.sampled_from([first, first.upper()])) + gap + rest
    return text.replace("{a}", draw(st.sampled_from(NAMES))).replace("{b}", draw(st.sampled_from(NAMES)))


scripts = st.lists(statements(), min_size=1, max_size=3).map(";\n".join)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("generated") / "rows.csv"
    path.write_text("20,21\n")
    return str(path)


def contents(database):
    """The columns of each table and view, and the rows of each table."""
    listed = "select database_name, schema_name, {}_name, sql from duckdb_{}s() where not internal"
    found = {row[:3]: (row[3], Counter()) for row in database.sql(listed.format("view", "view")).fetchall()}
    for *name, definition in database.sql(listed.format("table", "table")).fetchall():
        rows = database.sql("from " + ".".join(f'"{part}"' for part in name)).fetchall()
        found[tuple(name)] = (definition, Counter(rows))
    return {whole_name(name, HOME, "duckdb"): content for name, content in found.items()}


def run(sql):
    """The tables that it changed, and those of them that lost a row or a column."""
    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as database:
        database.execute("attach ':memory:' as other; create schema s; create schema other.s")
        for table in TABLES:
            database.execute(f"create table {table} (a int primary key, b int); insert into {table} values (1, 2)")
        before = contents(database)
        for statement in database.extract_statements(sql):
            with contextlib.suppress(duckdb.Error):
                database.execute(statement)
        after = contents(database)
    changed = {name for name in before | after if before.get(name) != after.get(name)}
    grown = {name for name in before.keys() & after if before[name][0] == after[name][0]}
    return changed, changed & before.keys() - {name for name in grown if before[name][1] <= after[name][1]}


@seeded
@given(sql=scripts)
def test_no_table_changes_unreported(file, sql):
    sql = sql.replace("{file}", file)
    found, (changed, rewritten) = effects(sql, "duckdb"), run(sql)
    if found.is_opaque and any(word in sql.lower() for word in ("schema", "use", "explain", "prepare")):
        return  # It may do anything. Other opaque SQL, such as COPY, still names what it writes.
    assert changed <= {whole_name(name, HOME, "duckdb") for name in found.writes}
    assert rewritten <= {whole_name(name, HOME, "duckdb") for name in found.writes - found.inserts}
    assert not changed or may_write(sql)


@seeded
@given(sql=scripts)
def test_what_the_guard_sends_keeps_to_its_dataset(file, sql):
    territory = Territory(lambda place: place in [("s",), ("memory", "s")], {("s", "t"), ("s", "u")}, set())
    changed, _ = run(sift(sql.replace("{file}", file), "duckdb", territory).sql)
    assert {name[:2] for name in changed} <= {("memory", "s")}


scraps = st.sampled_from(
    " ".join([*STATEMENTS, *QUERIES, *NAMES, 'begin if then end ( ) ` "0" {{ }} |> struct(']).split()
)
odd_text = st.lists(scraps | st.text(max_size=3) | statements(), max_size=20).map(" ".join)


@seeded
@given(odd_text, st.sampled_from(["bigquery", "duckdb", "postgres", "unheard of"]))
def test_odd_text_never_raises(text, dialect):
    found = effects(text, dialect, ["a"], ["7"])
    assert found.inserts <= found.writes
    assert found.impurity or not found.is_opaque
    assert found.is_opaque or found.statements is not None
    assert all(each.target for each in found.statements or () if each.action not in (Action.NOTHING, Action.UNKNOWN))
    assert words_in(text).rewritten <= words_in(text).written
    assert may_write(text) or not words_in(text).written
    may_have_answer(text), may_be_script(text)
    with contextlib.suppress(Forbidden):
        sift(text, dialect, Territory(lambda _: False, set(), set()))
