"""The warehouses of the stamps' contract, each with dbt's real adapter and no project."""

import contextlib
import json
import os
import types
import uuid
from unittest import mock

from dbt.adapters.factory import adapter_management, get_adapter, register_adapter
from dbt.config import RuntimeConfig
from dbt.flags import set_from_args
from dbt.mp_context import get_mp_context
from dbt_common.behavior_flags import BehaviorFlagRendered
from dbt_common.context import set_invocation_context

from runner.warehouse import warehouse_behind
from runner.worker.engine.dbt_core.adapter import DbtConnection
from tests.rig.bigquery import PROJECT, BigQuery


def catalog_for(config):
    return warehouse_behind(DbtConnection(config, mock.Mock()))


class Warehouse:
    """`{s}` in SQL is the test's own schema. `rig` is the proxy, if that is what stands behind it."""

    def __init__(self, config, rig=None):
        self.config, self.rig = config, rig
        self.adapter, self.catalog = get_adapter(config), catalog_for(config)
        self.is_duckdb = config.credentials.type == "duckdb"
        self.database, self.schema = config.credentials.database, config.credentials.schema

    def run(self, *statements):
        for sql in statements:
            self.adapter.connections.set_connection_name("test")
            self.adapter.execute(sql.replace("{s}", self.schema))

    def name(self, name):
        return self.catalog.resolve((self.schema, name))

    def table(self, name, count_rows=False):
        return self.catalog.table(self.name(name), count_rows)

    def routine(self, name):
        return self.catalog.routine(self.name(name))

    @property
    def client(self):
        return self.adapter.connections.set_connection_name("test").handle


@contextlib.contextmanager
def opened(folder, target, rig=None):
    (folder / "dbt_project.yml").write_text("name: stamps\nprofile: stamps")
    (folder / "profiles.yml").write_text(json.dumps({"stamps": {"target": "t", "outputs": {"t": target}}}))
    places = {"project_dir": str(folder), "profiles_dir": str(folder)}
    args = types.SimpleNamespace(**places, profile=None, target=None, threads=4, vars={})
    set_invocation_context(os.environ)
    set_from_args(args, None)
    with adapter_management():
        config = RuntimeConfig.from_args(args)
        # dbt walks the whole stack for each of an adapter's flags, only to name its source.
        with mock.patch.object(BehaviorFlagRendered, "_default_source", return_value="dbt"):
            register_adapter(config, get_mp_context())
        yield Warehouse(config, rig)


@contextlib.contextmanager
def on_duckdb(folder, **settings):
    target = {"type": "duckdb", "path": str(folder / "Shop.duckdb"), "schema": "analytics", **settings}
    with opened(folder, target) as warehouse:
        warehouse.run("create schema if not exists {s}")
        yield warehouse
    warehouse.adapter.connections.close_all_connections()


@contextlib.contextmanager
def on_rig(folder, emulator_port, metadata_only=False):
    with BigQuery(emulator_port, folder) as rig:
        rig.metadata_only = metadata_only
        target = {"type": "bigquery", "method": "oauth-secrets", "token": "dummy", "api_endpoint": rig.url}
        target |= {"project": PROJECT, "dataset": rig.dataset, "location": "US", "job_retries": 0}
        with opened(folder, target, rig) as warehouse:
            warehouse.run("create schema {s}")
            yield warehouse


@contextlib.contextmanager
def on_live_bigquery(folder, project):
    """With the application default credentials, in a dataset that is dropped afterwards."""
    target = {"type": "bigquery", "method": "oauth", "project": project, "dataset": f"stamps_{uuid.uuid4().hex[:8]}"}
    with mock.patch.dict(os.environ):
        # The tests hide gcloud's login.
        os.environ.pop("CLOUDSDK_CONFIG", None)
        with opened(folder, target | {"location": "US"}) as warehouse:
            warehouse.run("create schema {s}")
            try:
                yield warehouse
            finally:
                warehouse.run("drop schema {s} cascade")
