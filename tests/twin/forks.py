"""Runs dbt-runner and plain dbt in forks of this process, which is warm. Each gives its exit code and its log."""

import faulthandler
import os
import sys
from pathlib import Path

from tests.rig.forks import Launch, Server

_HANG_SECONDS = 180
_DBT = "import sys; from dbt.cli.main import dbtRunner; sys.exit(int(not dbtRunner().invoke(sys.argv[1:]).success))"


def run_runner(args, env, folder, fault=None):
    return _run(["-m", "runner", *args], env, folder / "runner.log", fault)


def run_dbt(args, env, folder):
    return _run(["-c", _DBT, *args], env, folder / "dbt.log")


def _run(words, env, log, fault=None):
    def prepare(launch, workers):
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True, file=2)
        if fault and launch.supervisor:
            fault.arm_worker(launch.supervisor)
        elif fault:
            fault.arm_supervisor(workers)

    launch = Launch([sys.executable, *words], env, str(log.parent / "project"))
    with Path(os.devnull).open("rb") as nothing, log.open("wb") as file:
        code = Server(prepare=prepare).run(launch, [nothing.fileno(), file.fileno(), file.fileno()])
    return code, log.read_text()
