"""A lookup by key gives what dbt's own scan gives."""

import itertools
import multiprocessing
from types import SimpleNamespace

import pytest
from dbt.adapters.base import BaseAdapter
from dbt.adapters.bigquery import BigQueryAdapter, BigQueryRelation

from runner.worker.engine.dbt_core.relations import look_up_relations_by_key


@pytest.mark.parametrize("is_quoted", [True, False])
def test_it_finds_what_dbt_finds_and_compares_one_table_at_most(monkeypatch, is_quoted):
    quoting = dict.fromkeys(("database", "schema", "identifier"), is_quoted)
    credentials = SimpleNamespace(job_creation_timeout_seconds=1, job_execution_timeout_seconds=1, job_retries=0)
    credentials.job_retry_deadline_seconds = 1
    config = SimpleNamespace(quoting=quoting, log_cache_events=False, credentials=credentials, flags={})
    adapter = BigQueryAdapter(config, multiprocessing.get_context("spawn"))
    for schema, table in [("shop", "orders"), ("shop", "Items"), ("other", "people")]:
        adapter.cache.add(BigQueryRelation.create("p", schema, table, type="table"))
    names = list(itertools.product(["p"], ["shop", "SHOP", "other"], ["orders", "ORDERS", "Items", "items", "people"]))
    scanned = [adapter.get_relation(*name) for name in names]

    # So that the patch ends with the test.
    monkeypatch.setattr(BaseAdapter, "get_relation", BaseAdapter.get_relation)
    look_up_relations_by_key()
    monkeypatch.delattr(type(adapter.cache), "get_relations")
    assert [adapter.get_relation(*name) for name in names] == scanned
    assert any(scanned)
