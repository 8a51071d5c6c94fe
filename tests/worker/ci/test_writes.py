from types import SimpleNamespace

import pytest

from runner.project.node import Compiled
from runner.warehouse.base import Forbidden
from runner.worker.ci.guard import Territory, sift
from runner.worker.ci.isolation import WriteGuard


def sifted(sql, dialect):
    return sift(sql, dialect, Territory(lambda place: place in [("pr",), ("my-project", "pr")], {("pr", "t")}, set()))


WRITES = [
    ("bigquery", "create or replace table `my-project`.`{}`.`t` options(description='; drop') as (select 1)"),
    ("bigquery", "/* dbt */ CREATE MATERIALIZED VIEW IF NOT EXISTS `my-project.{}.t` as select 1"),
    ("bigquery", "merge into my-project.{}.t a using (select 1) b on false when matched then delete"),
    ("bigquery", "insert {}.t(a) values (1)"),
    ("bigquery", "delete {}.t where true # insert into pr.t"),
    ("bigquery", 'alter table {} . t set options (description = "x")'),
    ("bigquery", "create search index i on {}.t(all columns)"),
    ("bigquery", "create or replace table function {}.f() as select 1"),
    ("bigquery", "load data overwrite {}.t from files (uris = ['gs://a/b'])"),
    ("bigquery", "create schema if not exists `my-project`.`{}`"),
    ("bigquery", "begin if (select 1) = 1 then delete {}.t where true; else raise; end if; end"),
    ("duckdb", 'with a(x) as (select 1), b as materialized (select 2) insert into "{}"."t" from a'),
    ("duckdb", "insert or replace into {}.t values ('\\')"),
    ("duckdb", "copy {}.t from 'a.csv'"),
    ("duckdb", 'comment on column "{}"."t"."a" is $$; x$$'),
    ("duckdb", 'drop view if exists "{}"."t" cascade'),
    ("duckdb", "truncate {}.t"),
    ("duckdb", "update {}.t set a = 1"),
]


@pytest.mark.parametrize(("dialect", "sql"), WRITES)
def test_a_write_is_sent_only_to_the_pull_requests_dataset(dialect, sql):
    assert sifted(sql.format("pr"), dialect).sql == sql.format("pr")
    elsewhere = sifted(sql.format("prod"), dialect)
    assert (elsewhere.sql, len(elsewhere.skipped)) == ("select 1", 1)


@pytest.mark.parametrize(
    ("dialect", "sql"),
    [
        ("bigquery", "call pr.tidy()"),
        ("bigquery", "execute immediate 'drop table prod.t'"),
        ("bigquery", "export data options (uri = 'gs://a/*') as select 1"),
        ("bigquery", "grant `roles/bigquery.dataViewer` on table pr.t to 'allUsers'"),
        ("bigquery", "insert into `other.pr.t` values (1)"),
        ("bigquery", "if true then select 1; delete prod.t where true; end if"),
        ("bigquery", "begin delete prod.t where true; end"),
        ("bigquery", "if case when true then (true) end then delete prod.t where true; end if"),
        ("duckdb", "delete from t"),
        ("duckdb", "insert into pr.only_in_production values (1)"),
        ("duckdb", "copy pr.t to 'out.csv'"),
        ("duckdb", "explain analyze delete from prod.t"),
        ("duckdb", "drop table pr.t, prod.t"),
        ("duckdb", "truncate pr.t, prod.t"),
        ("duckdb", "with a as (delete from prod.t returning *) insert into pr.t from a"),
        ("duckdb", "select 1 into prod.t"),
        ("duckdb", "create index pr.i on 'prod'.t (a)"),
        ("duckdb", 'delete from "pr.t"'),
        ("duckdb", "/* /* */ select 1 */ drop table prod.t"),
        ("duckdb", "drop schema pr cascade"),
    ],
)
def test_what_cannot_be_placed_is_not_sent(dialect, sql):
    assert sifted(sql, dialect).sql == "select 1"


def test_the_rest_of_a_script_is_sent():
    script = (
        "begin transaction; create temp table t as select 1; delete t where true; insert prod.log values ('secret')"
    )
    found = sifted(f"{script}; drop table t; drop table t; (select 1) -- end\n; commit", "bigquery")
    assert found.skipped == ["insert prod.log", "drop t"]
    assert [part.split()[0] for part in found.sql.split(";")] == [
        "begin",
        "create",
        "delete",
        "drop",
        "(select",
        "commit",
    ]
    with pytest.raises(Forbidden):
        sifted("if true then call x(); end if; create table pr.t as select 1", "bigquery")
    with pytest.raises(Forbidden, match="sequence"):
        sifted("create table pr.t as select nextval('ids')", "duckdb")


@pytest.mark.parametrize(
    ("dialect", "sql"),
    [
        ("duckdb", "unpivot prod.t on a, b into name n value v"),
        ("duckdb", "create table pr.u (a int); alter table pr.u rename to v; insert into pr.v values (1)"),
        ("bigquery", "declare a int64; set a = 1; create temp function f() as (1); select f() from prod.t"),
        pytest.param("duckdb", "insert into pr.t values ('" + "a" * 600_000 + "')", id="too long to parse"),
    ],
)
def test_what_keeps_to_the_pull_request_is_sent_whole(dialect, sql):
    assert sifted(sql, dialect).sql == sql


def test_a_temporary_table_does_not_cover_a_lasting_one_of_its_name():
    sql = "create temp table latest as select 1; create or replace table latest as from temp.latest"
    assert sifted(sql, "duckdb").skipped == ["create latest"]


def test_a_rehearsed_temporary_table_does_not_let_a_drop_through():
    sieves = []
    sandbox = SimpleNamespace(guard=lambda sieve, _: sieves.append(sieve), fold=tuple, has_sessions=True)
    hooks = ["drop table if exists rates", "create temp table rates as select 1"]
    WriteGuard(sandbox, "duckdb", "shop", lambda: "model.shop.a").as_sent(Compiled(pre_hooks=hooks))
    assert list(map(sieves[0], hooks)) == ["select 1", hooks[1]]
