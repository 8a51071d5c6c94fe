import duckdb
import pytest

from runner.outcome import Refused
from runner.project.pull_request import PullRequest
from runner.worker.ci.datasets import BigQueryShelf, DuckDbShelf, Mark, clean, provide
from tests.rig.bigquery import PROJECT


@pytest.fixture(params=["duckdb", "bigquery"])
def shelf(request):
    """It starts with a dataset that someone else has named like a pull request's."""
    if request.param == "duckdb":
        database = duckdb.connect().execute("create schema dbt_pr_1__theirs")
        return DuckDbShelf(lambda sql: database.execute(sql).fetchall(), "memory")
    bigquery = request.getfixturevalue("bigquery")
    bigquery.rows("create schema dbt_pr_1__theirs")
    target = {"method": "service-account", "keyfile": str(bigquery.key_file), "api_endpoint": bigquery.url}
    return BigQueryShelf(target, PROJECT)


def test_only_marked_datasets_are_used_cleaned_or_left_to_expire(shelf):
    def left():
        return sorted(name.removeprefix("dbt_pr_") for name in shelf.marks() if name[7:9] in ("1_", "2_", "3_"))

    ours = PullRequest("1", "production")
    shelf.put("dbt_pr_1__a", Mark("production", "1", expires=1), is_new=True)
    shelf.put("dbt_pr_1__staging", Mark("staging", "1", expires=1), is_new=True)
    shelf.put("dbt_pr_2__a", Mark("production", "2", expires=1), is_new=True)
    for name in ("dbt_pr_1__theirs", "dbt_pr_1__staging"):
        with pytest.raises(Refused, match="was not made for this pull request"):
            provide(shelf, ours, [name])
    provide(shelf, ours, ["dbt_pr_1__a", "dbt_pr_1__b"])
    provide(shelf, PullRequest("3", "production"), ["dbt_pr_3__a"])
    assert left() == ["1__a", "1__b", "1__staging", "1__theirs", "3__a"]
    assert clean(shelf, ours) == ["dbt_pr_1__a", "dbt_pr_1__b"]
    assert left() == ["1__staging", "1__theirs", "3__a"]
