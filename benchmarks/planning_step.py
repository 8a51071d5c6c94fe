"""Prints the seconds that one plan takes in a new process, from a parsed project and as the worker makes it."""

import gc
import os
import sys
import time
from pathlib import Path

from runner.planning.planner import make_plan
from runner.project.names import CACHE_FILE, PREPARED_FOLDER
from runner.project.plan import Selection
from runner.worker.engine.dbt_core.project import DbtProject
from runner.worker.engine.dbt_core.task import PlannedTask, invoke


def time_plan(task: PlannedTask) -> None:
    began = time.perf_counter()
    # It links the graph, which is part of planning.
    make_plan(DbtProject(task), Selection(select=tuple(sys.argv[1:])))
    print(time.perf_counter() - began, flush=True)
    os._exit(0)


if __name__ == "__main__":
    gc.disable()
    project = Path(os.environ["DBT_PROJECT_DIR"])
    cache = project / PREPARED_FOLDER / CACHE_FILE
    args = ["--profiles-dir", str(project), "--no-write-json", "--partial-parse-file-path", str(cache)]
    sys.exit(str(invoke(["build", *args], lambda _: None, time_plan)))
