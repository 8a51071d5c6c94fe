"""Does once what dbt and the runner would do anew in each process. As a command, it is the tests' fork server."""

import gc
import importlib
import multiprocessing
import os
import pkgutil
import socket
import sys
import tempfile
from pathlib import Path

from runner.worker.engine.dbt_core.patches import lean_serialisers, patch, wrap
from tests.rig.forks import Server
from tests.rig.processes import Job

_PROJECT = {
    "seeds/raw.csv": "id\n1\n",
    "models/staged.sql": "select id from {{ ref('raw') }}",
    "models/kept.sql": "{{ config(materialized='table') }} select id from {{ ref('staged') }}",
    "models/schema.yml": """
sources: [{name: outside, tables: [{name: events}]}]
models: [{name: kept, columns: [{name: id, data_tests: [not_null]}]}]
""",
    "snapshots/past.sql": "{% snapshot past %}{{ config(unique_key='id', strategy='check', check_cols='all') }}"
    "select id from {{ ref('kept') }}{% endsnapshot %}",
}


def warm(is_plain):
    """With `is_plain`, dbt is imported as its own command does it, and for DuckDB alone. Otherwise as a worker does."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    gc.disable()
    _use_unnamed_locks()
    if not is_plain:
        lean_serialisers()
        importlib.import_module("dbt.adapters.bigquery")
    # Only now, since it imports dbt.
    from tests.rig import templates

    templates.remember()
    _tune_duckdb()
    _name_no_source_of_flags()
    _import_runner(("bigquery", "google", "gcs", "cloud", "credentials") if is_plain else ())
    # The second command reads the parse of the first.
    _run_once(["build"], ["parse"], *([] if is_plain else [["parse", "--target", "cloud"]]))
    gc.freeze()
    gc.set_threshold(200_000)
    gc.enable()


def _use_unnamed_locks():
    """With any other start method, each lock has a name that a killed fork would leave behind."""
    import dbt.mp_context

    multiprocessing.set_start_method("fork", force=True)
    patch(dbt.mp_context, "_MP_CONTEXT", multiprocessing.get_context())


def _name_no_source_of_flags():
    """For a warning's text, dbt searches all modules for each frame of the stack, which is a tenth of a fork's time."""
    from dbt_common.behavior_flags import BehaviorFlagRendered

    patch(BehaviorFlagRendered, "_default_source", staticmethod(lambda: "dbt"))


def _tune_duckdb():
    import duckdb

    def connect(original, *args, config=None, **named):
        connection = original(*args, config={"threads": 1, **(config or {})}, **named)
        # DuckDB reads TZ once in a process, which was before the fork.
        if zone := os.environ.get("TZ"):
            connection.execute(f"set global TimeZone = '{zone}'")
        return connection

    wrap(duckdb, "connect", connect)


def _import_runner(left_out):
    import sqlglot

    import runner
    from runner.reporting.pages import template

    # DuckDB imports pandas at a process's first bound parameter.
    for name in ("filelock", "pandas"):
        importlib.import_module(name)
    for page in ("report", "overview"):
        template(f"{page}_page.html")
    for module in pkgutil.walk_packages(runner.__path__, "runner."):
        if not any(word in module.name for word in ("__main__", *left_out)):
            importlib.import_module(module.name)
    for dialect in ("duckdb", "bigquery"):
        sqlglot.parse_one("select 1", dialect=dialect).sql(dialect)


def _run_once(*commands):
    """dbt generates much of its code on first use."""
    from dbt.adapters.duckdb.connections import DuckDBConnectionManager
    from dbt.adapters.factory import FACTORY
    from dbt.cli.main import dbtRunner
    from dbt.deprecations import reset_deprecations
    from dbt_common.clients.jinja import template_cache

    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder)).new_project(_PROJECT, "on-run-end: select 1")
        os.environ.update(DBT_DUCKDB_PATH=str(job.database), DBT_BIGQUERY_PROJECT="a", DBT_BIGQUERY_DATASET="b")
        places = ["--project-dir", str(job.project), "--profiles-dir", str(job.project)]
        quiet = ["--log-level", "none", "--log-level-file", "none", "--no-write-json"]
        for command in commands:
            # The static parser, which a unit test also needs, starts threads that a fork would wait for in vain.
            result = dbtRunner().invoke([*command, *places, *quiet, "--no-static-parser"])
            assert result.success, result
        DuckDBConnectionManager.close_all_connections()
    # Each fork loads its own adapter, and no other.
    FACTORY.__init__()
    reset_deprecations()
    template_cache.clear()


if __name__ == "__main__":
    warm(is_plain=False)
    Server([socket.socket(fileno=int(end)) for end in sys.argv[1:]]).serve()
    os._exit(0)
