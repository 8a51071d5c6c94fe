import contextlib
from types import SimpleNamespace

import duckdb
import pytest

from runner.clock import Clock
from runner.outcome import Refused
from runner.project.pull_request import PullRequest
from runner.warehouse.base import DatasetLabel
from runner.warehouse.bigquery.client import BigQuery
from runner.warehouse.bigquery.sandbox import BigQuerySandbox
from runner.warehouse.duckdb import DuckDbSandbox
from runner.worker.ci.isolation import clean, provide
from tests.rig.bigquery import PROJECT


@pytest.fixture(params=["duckdb", "bigquery"])
def sandbox(request):
    """It starts with a dataset that someone else has named like a pull request's."""
    if request.param == "duckdb":
        database = duckdb.connect().execute("create schema dbt_pr_1__theirs")
        return DuckDbSandbox(SimpleNamespace(home=("memory",), duckdb_cursor=lambda: contextlib.nullcontext(database)))
    bigquery = request.getfixturevalue("bigquery")
    bigquery.rows("create schema dbt_pr_1__theirs")
    target = {"method": "service-account", "keyfile": str(bigquery.key_file), "api_endpoint": bigquery.url}
    return BigQuerySandbox(BigQuery(target, Clock()), SimpleNamespace(home=(PROJECT,)), None)


def test_only_marked_datasets_are_used_cleaned_or_left_to_expire(sandbox):
    def left():
        return sorted(name.removeprefix("dbt_pr_") for name in sandbox.labels() if name[7:9] in ("1_", "2_", "3_"))

    ours = PullRequest("1", "production")
    sandbox.put("dbt_pr_1__a", DatasetLabel("production", "1", expires=1), is_new=True)
    sandbox.put("dbt_pr_1__staging", DatasetLabel("staging", "1", expires=1), is_new=True)
    sandbox.put("dbt_pr_2__a", DatasetLabel("production", "2", expires=1), is_new=True)
    for name in ("dbt_pr_1__theirs", "dbt_pr_1__staging"):
        with pytest.raises(Refused, match="was not made for this pull request"):
            provide(sandbox, ours, [name])
    provide(sandbox, ours, ["dbt_pr_1__a", "dbt_pr_1__b"])
    provide(sandbox, PullRequest("3", "production"), ["dbt_pr_3__a"])
    assert left() == ["1__a", "1__b", "1__staging", "1__theirs", "3__a"]
    assert clean(sandbox, ours) == ["dbt_pr_1__a", "dbt_pr_1__b"]
    assert left() == ["1__staging", "1__theirs", "3__a"]
