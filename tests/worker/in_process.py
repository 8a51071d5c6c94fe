"""Real dbt inside the test process, for tests that plan or build many times."""

import os
from unittest import mock

from runner import settings
from runner.planning.planner import make_plan
from runner.project.reasons import Explanation, Why
from runner.reuse.currency import Action, Decision
from runner.settings.options import RawSettings
from runner.worker.claims import Turns
from runner.worker.engine.dbt_core.engine import DbtEngine
from runner.worker.engine.dbt_core.events import Events
from runner.worker.engine.dbt_core.task import invoke
from tests.rig import templates

templates.remember()


def with_parsed(job, use, *args, **env):
    """Parse the job's project, and give what `use(engine)` returns while dbt is still set up."""
    answers = []

    def on_parsed(task):
        answers.append(use(DbtEngine(task, Events(mock.Mock(), []), set())))

    folders = ["--project-dir", str(job.project), "--profiles-dir", str(job.project), "--no-write-json"]
    with mock.patch.dict(os.environ, job.environment(**env), clear=True):
        error = invoke(["build", *folders, *args], lambda _: None, on_parsed)
    if error:
        raise error
    return answers[0]


def plan_of(job, project, **env):
    raw = RawSettings({}, {"DBT_PROJECT_DIR": str(job.project), **env})
    return make_plan(project, settings.load_for_project(raw).selection)


def build_all(engine, plan):
    """With no ledger and no other run. Give the status of each node, which runs once."""

    def run_node(task):
        task.run(build, [], mock.Mock(before_statement=lambda *_: ""))

    def build(compiled):
        return Decision(Action.BUILD, Explanation(Why.NAMED), batches=compiled.window)

    conductor = mock.Mock(turns=Turns(mock.Mock(), mock.Mock()), usual_seconds=lambda nodes: dict.fromkeys(nodes, 1))
    engine.trace(mock.Mock())
    with mock.patch.object(Events, "node_finished") as finished:
        engine.execute(plan, 0, conductor, run_node)
    results = [call.args[0] for call in finished.call_args_list if call.args[0].node.resource_type != "operation"]
    statuses = {result.node.unique_id: str(result.status) for result in results}
    assert len(statuses) == len(results)
    return statuses


def build_on_empty_warehouse(job, name, **env):
    """The plan, and the status of everything that dbt ran."""

    def use(engine):
        plan = plan_of(job, engine.project, **env)
        return plan, build_all(engine, plan)

    # A folder each, since DuckDB names its catalog after the file and dbt's parse cache holds that name.
    (job.folder / name).mkdir()
    return with_parsed(job, use, DBT_DUCKDB_PATH=job.folder / name / "warehouse.duckdb")
