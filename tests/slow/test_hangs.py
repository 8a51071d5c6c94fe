"""Nothing that a project, a log's reader or the platform does keeps a run from ending."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.rig.processes import wait_for

pytestmark = pytest.mark.cold

SLEEPER = """
import os, pathlib, time
def model(dbt, session):
    pathlib.Path(os.environ["STARTED"]).touch()
    time.sleep(600)
    return session.sql("select 1")
"""


def start_sleeper(job, **env):
    run = job.new_project({"models/a.py": SLEEPER}).start(STARTED=job.folder / "started", **env)
    wait_for((job.folder / "started").exists)
    return run


def lock(job):
    return json.loads(next(job.store.glob("leases/*.json")).read_bytes())


def test_a_stop_is_heard_by_a_process_that_was_starved(job):
    run = start_sleeper(job)
    run.process.send_signal(signal.SIGSTOP)
    time.sleep(0.5)
    # To the main thread, as the kernel does when a process gets no CPU.
    ctypes.CDLL(None).tgkill(run.process.pid, run.process.pid, signal.SIGTERM)
    run.process.send_signal(signal.SIGCONT)
    run.expect("stopped", 143)


def test_a_notice_of_maintenance_does_not_stop_the_renewals(job):
    # In a group of its own, since the kernel discards SIGTSTP for an orphaned one.
    job.command = [sys.executable, "-c", "import os; os.setpgid(0, 0); import runner.__main__"]
    run = start_sleeper(job, DBT_RUNNER_LOCK_TTL="12s")
    run.process.send_signal(signal.SIGTSTP)
    before = lock(job)["write"]
    wait_for(lambda: lock(job)["write"] > before + 1, 30)


def test_a_stalled_reader_holds_up_neither_the_build_nor_a_stop(job):
    chatter = "{% for i in range(3000) if execute %}{{ log('x' * 100, info=True) }}{% endfor %}"
    job.new_project({"models/a.sql": chatter + "select 1 as id"})
    with subprocess.Popen([*job.command, "build"], env=job.environment(), stdout=subprocess.PIPE) as process:
        wait_for(lambda: any(job.store.glob("leases/*.json")) and lock(job)["released"])
        assert process.poll() is None
        process.terminate()
        assert process.wait(30) == 0


def test_a_closed_stdout_and_many_blank_lines_are_harmless(job):
    job.new_project({"models/a.sql": "{{ log('a' ~ '    \n' * 400000 ~ 'b', info=True) if execute }} select 1 as id"})
    job.command = ["sh", "-c", 'exec "$@" >&-', "sh", *job.command]
    run = job.run(DBT_RUNNER_LOG_FORMAT="text")
    assert (run.code, run.stderr, job.rows("from a")) == (0, "", [(1,)])


def test_a_process_that_a_python_model_leaves_behind_is_ended(job):
    model = """
import builtins, os
from concurrent.futures import ProcessPoolExecutor
def model(dbt, session):
    builtins.pool = pool = ProcessPoolExecutor(1)
    return session.sql(f"select {pool.submit(os.getpid).result()} as pid")
"""
    job.new_project({"models/a.py": model}).run().expect("succeeded", 0)
    ((pid,),) = job.rows("from a")
    wait_for(lambda: not os.path.exists(f"/proc/{pid}/fd/2"))  # noqa: PTH110
