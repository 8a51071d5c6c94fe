import pytest

from runner.project.mentions import Mentions
from runner.sql.templates import words_in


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
        ("grant select on orders to analyst", set()),
    ],
)
def test_only_the_target_of_a_statement_is_written(text, written):
    assert words_in(text).written == written


def test_words_are_followed_through_macros_and_vars():
    mentions = Mentions([("look", "{{ run_query(var('asked')) }}")], [("asked", "'select 1 from sales.rates'")], None)
    assert {"rates", "fees"} <= mentions.table_words("{{ look('fees') }}").read
