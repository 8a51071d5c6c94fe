import pytest

from runner.project.mentions import Macro, Mentions
from runner.sql.templates import may_be_script, may_have_answer, may_write, python_may_write, words_in


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("select 1 from {{ source('shop', 'orders') }}", {"source__orders"}),
        ("select 1 from {{ ref('package', 'Orders', v=2) }} join `rates`", {"ref__orders", "rates"}),
        ("{{ config(tags=['orders']) }} select 1", set()),
        ("{{ run_query(ask('orders')) }}", {"orders"}),
    ],
)
def test_a_string_may_name_a_table_only_where_jinja_can_look_one_up(text, read):
    assert words_in(text).read == read


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("insert into {{ source('raw', 'marks') }} select * from {{ ref('orders') }}", {"source__marks"}),
        ("CREATE OR REPLACE TABLE {{ target.schema }}.audit as select * from orders", {"audit"}),
        ("delete from `shop`.`sales`.`orders` where true; merge rates using fees", {"orders", "rates"}),
        ("copy {{ source('raw', 'feed') }} (a) from 'a.csv'; copy rates to 'b.csv'", {"source__feed"}),
        ("load data overwrite sales.feed from files (); drop materialized view if exists fees", {"feed", "fees"}),
        ('insert or replace into "main"."orders" from rates', {"orders"}),
        ("create temp table notes as select 1; create table function sales.f() as select 1", set()),
        ("grant select on orders to analyst", set()),
    ],
)
def test_only_the_target_of_a_statement_is_written(text, written):
    assert words_in(text).written == written


def test_words_are_followed_through_macros_and_vars():
    mentions = Mentions([Macro("look", "{{ run_query(var('asked')) }}")], [("asked", "'select 1 from sales.rates'")])
    assert {"rates", "fees"} <= mentions.table_words("{{ look('fees') }}").read


@pytest.mark.parametrize(
    ("text", "inserted", "rewritten", "rewrites_any"),
    [
        ("insert into s.a select 1; create table s.b (x int); delete s.c", {"a", "b"}, {"c"}, False),
        ("insert into s.a values (1) on conflict do update set x = 1", set(), {"a"}, False),
        (
            """run_query("create or replace table " ~ target.dataset ~ ".params as select 1")""",
            set(),
            {"params"},
            False,
        ),
        ("run_query('truncate table ' ~ ref('orders'))", set(), {"ref__orders"}, False),
        ("delete from {{ this }}; update {{ this.schema }}.{{ this.table }} set a = 1", set(), set(), False),
        ("{# Delete s.rows. #} select 'merge request' -- update the log", set(), set(), False),
        ("insert into {{ relation }} select 1", set(), set(), False),
        ("drop table {{ target.schema ~ '.' ~ name }}", set(), set(), True),
        ("drop table {{ this }}_old", set(), set(), True),
        ("run_query('drop table ' ~ name)", set(), set(), True),
        ("run_query('drop table {}'.format(name))", set(), set(), True),
        ("{{ create_table_as(false, relation, 'select 1') }}", set(), set(), True),
        ("call ops_{{ env }}.load_all()", set(), set(), True),
        ("call s.load_all()", set(), set(), True),
        ("-- one row per support call (inbound only)", set(), set(), False),
    ],
)
def test_what_words_tell_of_a_write(text, inserted, rewritten, rewrites_any):
    words = words_in(text)
    assert (words.inserted, words.rewritten, words.rewrites_any) == (inserted, rewritten, rewrites_any)


@pytest.mark.parametrize(
    ("text", "writes", "answers", "is_script"),
    [
        ("select 1;", False, True, False),
        ("update t set is_returning = true; commit", True, False, True),
        ("{% call statement() %} select 1 {% endcall %}", False, True, False),
        ("COPY feed from 'a.csv'", True, False, False),
        ("/* load */ load data into s.t from files ()", True, False, False),
        ("call s.fill()", True, True, False),
        ("execute immediate sql", True, True, False),
        ("delete from s.t returning id", True, True, False),
        ("delete from s.t; select 1", True, True, True),
        ("grant select on s.t to a; analyze s.t", False, False, True),
    ],
)
def test_what_the_words_alone_allow(text, writes, answers, is_script):
    assert (may_write(text), may_have_answer(text), may_be_script(text)) == (writes, answers, is_script)


@pytest.mark.parametrize(
    ("code", "may"),
    [
        ("import pandas as pd, numpy\nfrom pyspark.ml import feature", False),
        ("import pathlib, time", False),
        ("import pandas as pd, loaders", True),
        ("def model(dbt, session):\n    from retail.io import save", True),
        ("from google.cloud import storage", True),
        ("frame.write.save('a.b')", True),
    ],
)
def test_a_python_model_may_write_through_any_library_that_is_not_known(code, may):
    assert python_may_write(code) == may
