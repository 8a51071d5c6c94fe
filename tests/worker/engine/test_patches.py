"""A library that changes under the runner is noticed, and never silently gone around."""

import sys

import pytest

START = """
from runner.run import worker_process
worker_process._START = {change!r} + "\\n" + worker_process._START
import runner.__main__
"""


def run_with(job, change, **env):
    job.command = [sys.executable, "-c", START.format(change=change)]
    return job.new_project({"models/a.sql": "select 1 as id"}).run(**env)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("from dbt.parser.manifest import ManifestLoader as M; del M.write_manifest_for_partial_parse", "write_man"),
        ("from dbt.task.run import RunTask; del RunTask.safe_run_hooks", "safe_run_hooks"),
        ("from dbt.graph.queue import GraphQueue; del GraphQueue.mark_done", "mark_done"),
    ],
)
def test_a_name_that_is_gone_ends_the_run_before_it_builds(job, change, name):
    assert f"no longer has {name}" in run_with(job, change).expect("error", 3).finished["message"]
    assert not job.database.exists()


def test_a_bypassed_meter_fails_the_run(job, bigquery):
    change = (
        "from dbt.adapters.bigquery import BigQueryConnectionManager as M; execute = M.execute\n"
        "def bypass(self, *args, **named):\n"
        "    self.raw_execute = M.raw_execute.__get__(self)\n"
        "    return execute(self, *args, **named)\n"
        "M.execute = bypass"
    )
    run = run_with(job, change, DBT_TARGET="cloud")
    assert (run.code != 0, "where they are metered" in run.stdout) == (True, True)
