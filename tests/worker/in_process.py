"""Real dbt inside the test process, for tests that plan or build many times."""

import os
from unittest import mock

from runner import settings
from runner.settings.options import RawSettings
from runner.worker.dbt.build import invoke
from runner.worker.planning.planner import make_plan
from runner.worker.turns import Turns
from tests.rig import templates

templates.remember()


def with_parsed(job, use, *args, **env):
    """Parse the job's project, and give what `use(build)` returns while dbt is still set up."""
    answers = []
    folders = ["--project-dir", str(job.project), "--profiles-dir", str(job.project), "--no-write-json"]
    with mock.patch.dict(os.environ, job.environment(**env), clear=True):
        error = invoke(["build", *folders, *args], lambda _: None, lambda build: answers.append(use(build)))
    if error:
        raise error
    return answers[0]


def plan_of(job, project, **env):
    raw = RawSettings({}, {"DBT_PROJECT_DIR": str(job.project), **env})
    return make_plan(project, settings.load_for_project(raw).selection)


class Results(dict):
    """Stands where the supervisor and the ledger would, and keeps each node's status."""

    def node_started(self, node):
        assert node.unique_id not in self

    def build(self, build, plan):
        build.run(plan, 0, self, self, Turns(mock.Mock(), mock.Mock()))

    def usual_seconds(self, nodes):
        return dict.fromkeys(nodes, 1)

    def after_start_hooks(self):
        pass

    def attend(self, runner, call):
        return call(), {}

    def node_finished(self, result, started_at, notes=None):
        if not result.node.unique_id.startswith("operation."):
            self[result.node.unique_id] = str(result.status)


def build_on_empty_warehouse(job, name, **env):
    """The plan, and the status of everything that dbt ran."""

    def use(build):
        plan, results = plan_of(job, build.project, **env), Results()
        results.build(build, plan)
        return plan, results

    # A folder each, since DuckDB names its catalog after the file and dbt's parse cache holds that name.
    (job.folder / name).mkdir()
    return with_parsed(job, use, DBT_DUCKDB_PATH=job.folder / name / "warehouse.duckdb")
