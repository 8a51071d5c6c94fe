"""The processes that play histories. Each imports and warms dbt once, and forks for every run."""

import concurrent.futures
import gc
import importlib
import multiprocessing
import os
import pkgutil
import tempfile
from pathlib import Path

from tests.rig.processes import clean_environment


def servers(count):
    """An executor. Its processes are new ones, since warming patches dbt and a fork wants no other threads."""
    return concurrent.futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _warm)


def _warm():
    env = clean_environment()
    os.environ.clear()
    os.environ.update(env, OPENBLAS_NUM_THREADS="1")
    gc.disable()
    _tune_dbt()
    _tune_duckdb()
    _import_runner()
    _build_once()
    gc.freeze()
    gc.set_threshold(200_000)
    gc.enable()


def _tune_dbt():
    import dbt.mp_context
    from dbt_common.tests import enable_test_caching

    from runner.worker.dbt.patches import patch
    from tests.twin import templates

    # dbt's own switch, which keeps the syntax trees of macros by their text.
    enable_test_caching()
    templates.share_between_forks()
    # With any other method, each lock has a name that a killed fork would leave behind.
    multiprocessing.set_start_method("fork", force=True)
    patch(dbt.mp_context, "_MP_CONTEXT", multiprocessing.get_context())


def _tune_duckdb():
    import duckdb

    from runner.worker.dbt.patches import wrap

    def connect(original, *args, config=None, **named):
        connection = original(*args, config={**(config or {}), "threads": 1}, **named)
        # DuckDB reads TZ once in a process, which was before the fork.
        connection.execute(f"set global TimeZone = '{os.environ.get('TZ', 'UTC')}'")
        return connection

    wrap(duckdb, "connect", connect)


def _import_runner():
    import sqlglot

    import runner
    from runner.reporting.pages import template

    # DuckDB imports pandas at a process's first bound parameter.
    for name in ("filelock", "pandas"):
        importlib.import_module(name)
    for page in ("report", "overview"):
        template(f"{page}/page.html")
    for module in pkgutil.walk_packages(runner.__path__, "runner."):
        if not any(word in module.name for word in ("__main__", "bigquery", "google", "gcs", "cloud", "credentials")):
            importlib.import_module(module.name)
    sqlglot.parse_one("select 1", dialect="duckdb").sql("duckdb")


def _build_once():
    """dbt generates much of its code on first use. The second command reads the parse of the first."""
    from dbt.adapters.duckdb.connections import DuckDBConnectionManager
    from dbt.adapters.factory import reset_adapters
    from dbt.cli.main import dbtRunner
    from dbt_common.clients.jinja import template_cache

    from tests.twin.project import Node, Project
    from tests.twin.warehouse import Warehouse

    tested = Node("n1", "table", ["n0"], data_test=True)
    project = Project([Node("n0", "seed"), tested, Node("n2", "snapshot", ["n1"])], end_hook=True)
    with tempfile.TemporaryDirectory() as folder:
        warehouse = Warehouse(Path(folder, "real"))
        warehouse.create()
        project.write(Path(folder))
        os.environ["DBT_DUCKDB_PATH"] = str(warehouse.path)
        places = ["--project-dir", folder, "--profiles-dir", folder, "--log-level", "none", "--log-level-file", "none"]
        for command in ("build", "parse"):
            # The static parser, which a unit test also needs, starts threads that a fork would wait for in vain.
            result = dbtRunner().invoke([command, *places, "--no-static-parser"])
            assert result.success, result
        DuckDBConnectionManager.close_all_connections()
    reset_adapters()
    template_cache.clear()
