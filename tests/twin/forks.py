"""Runs dbt-runner and plain dbt in forks of this process, which is warm. Each gives its exit code and its log."""

import faulthandler
import os
import sys
import time
from pathlib import Path

from runner.worker.engine.dbt_core.patches import wrap
from tests.rig.forks import Launch, Server

_HANG_SECONDS = 180
_DBT = "import sys; from dbt.cli.main import dbtRunner; sys.exit(int(not dbtRunner().invoke(sys.argv[1:]).success))"


def run_runner(args, env, project, fault, days_ago):
    return _run(["-m", "runner", *args], env, project, fault, days_ago)


def run_dbt(args, env, project, days_ago):
    return _run(["-c", _DBT, *args], env, project, days_ago=days_ago)


def _run(words, env, project, fault=None, days_ago=0):
    def prepare(launch, workers):
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True, file=2)
        if days_ago:
            wrap(time, "time", lambda original: original() - days_ago * 86400)
        if fault and launch.supervisor:
            fault.arm_worker(launch.supervisor)
        elif fault:
            fault.arm_supervisor(workers)

    launch, log = Launch([sys.executable, *words], env, str(project)), project.with_suffix(".log")
    with Path(os.devnull).open("rb") as nothing, log.open("wb") as file:
        code = Server(prepare=prepare).run(launch, [nothing.fileno(), file.fileno(), file.fileno()])
    return code, log.read_text()
