import pytest

from runner.sql.own_table import Table, reads_only_watermark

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
    assert reads_only_watermark(statements, Table("sales", "orders"), "bigquery") is expected
