"""Keeping the overview current: its cost, races, damage and kills."""

import json
import re

import pytest

from runner.reporting.overview.keeping import MOST_READ
from tests.rig.past_runs import Past
from tests.simulation.cloud import TTL, Cloud
from tests.simulation.test_scenarios import break_node, start_and_reach
from tests.simulation.warehouse import MART, STAGE

DOCUMENT, PAGE = "_dbt_runner/overview.json", "_dbt_runner/overview.html"


@pytest.fixture
def cloud():
    with Cloud() as cloud:
        yield cloud
        assert not cloud.violations


def past_of(cloud):
    return Past(lambda name, data: cloud.put(f"_dbt_runner/{name}", data), now=1.8e9 - 1000)


def outcomes(cloud):
    rows = json.loads(cloud.objects[DOCUMENT].data)["jobs"].values()
    return {tuple(row["job"]): sorted(run["outcome"] for run in row["runs"]) for row in rows}


def page(cloud):
    return cloud.objects[PAGE].data.decode()


def calls_of_a_run(cloud, **settings):
    """Those that are about the overview or about other runs."""
    calls = []

    def note(run, verb, name):
        if re.search("/(overview|history/|runs/)", name) and run.execution.run_id not in name:
            calls.append((verb, name))

    cloud.advance(2)
    cloud.fault = note
    cloud.run(**{"trigger": None} | settings)
    return calls


@pytest.mark.parametrize(("jobs", "runs"), [(1, 3), (6, 500), (60, 2500)])
def test_the_calls_do_not_grow_with_the_runs_or_the_jobs(cloud, jobs, runs):
    past = past_of(cloud)
    past.run("rare", "all models", 86400 * 30, "failed")
    for number in range(runs):
        past.run(f"job{number % jobs}", "all models", 60 * (number + 1))
    # A rebuild: four pages of the listing, an entry and a status for each run that it reads, and the two files.
    assert len(calls_of_a_run(cloud)) <= 4 + 2 * MOST_READ + 5
    assert ('id="partial"' in page(cloud)) == (runs > MOST_READ)
    assert jobs > MOST_READ or outcomes(cloud)["rare", "all models"] == ["failed"]
    for _ in range(jobs):
        if 'id="partial"' in page(cloud):
            assert len(calls_of_a_run(cloud)) <= 4 + 2 * MOST_READ + 5
    assert len(outcomes(cloud)) == jobs + 2 and 'id="partial"' not in page(cloud)
    assert len(calls_of_a_run(cloud)) <= 6
    assert calls_of_a_run(cloud, trigger="a/ready") == []
    assert not cloud.throttled


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("crowd", [2, 12])
def test_runs_that_end_together_all_appear(seed, crowd):
    with Cloud(seed) as cloud:
        runs = [cloud.start(None, DBT_SELECT=f"part{n}x", DBT_RUNNER_WAIT="soon") for n in range(crowd)]
        cloud.finish()
        assert outcomes(cloud) == {("job", f"part{n}x"): ["refused"] for n in range(crowd)}
        assert all(f"part{n}x" in page(cloud) for n in range(crowd))
        assert not any(run.said("clean_up") for run in runs)


def test_the_success_of_another_selection_does_not_hide_a_failure(cloud):
    break_node(cloud, MART)
    cloud.run(None)
    cloud.run(None, DBT_SELECT="apart")
    assert outcomes(cloud) == {("job", "all models"): ["failed"], ("job", "apart"): ["succeeded"]}
    assert "1 of 2 jobs needs attention" in page(cloud)


def test_a_killed_run_is_running_only_until_its_lease_lapses(cloud):
    run = start_and_reach(cloud, MART, seconds=6000, trigger=None)

    def look():
        # Simulated clocks differ by minutes, and this judgement compares them.
        other = cloud.start(None, DBT_SELECT="other", DBT_RUNNER_WAIT="soon")
        other.process._offsets = run.process._offsets
        cloud.until(lambda: other.ended_at)
        return outcomes(cloud)["job", "all models"]

    cloud.advance(10 * TTL)
    assert look() == ["running"]
    cloud.kill(run)
    cloud.advance(TTL + 1)
    assert look() == ["killed"]
    assert json.loads(cloud.objects[DOCUMENT].data)["tables"][""][STAGE]["run_id"] == run.execution.run_id


@pytest.mark.parametrize("fault", ["error", "hang", "lost reply"])
def test_trouble_with_the_overview_changes_no_outcome_and_the_next_run_mends_it(cloud, fault):
    cloud.fault = lambda _, verb, name: fault if "/overview" in name and verb == "write" else None
    run = cloud.run(None)
    assert (run.outcome, "The overview lacks this run" in run.said("clean_up")) == ("succeeded", fault != "lost reply")
    cloud.fault = lambda *_: None
    cloud.run(None, DBT_SELECT="apart")
    assert outcomes(cloud) == {("job", "all models"): ["succeeded"], ("job", "apart"): ["succeeded"]}
    assert "mart" in page(cloud)


@pytest.mark.parametrize("damage", [b"", b'{"format": 1, "jobs": 3}', None])
def test_a_damaged_or_missing_document_is_rebuilt(cloud, damage):
    first = cloud.run(None)
    cloud.objects.pop(DOCUMENT) if damage is None else cloud.put(DOCUMENT, damage)
    cloud.run(None, DBT_SELECT="apart")
    assert outcomes(cloud) == {("job", "all models"): ["succeeded"], ("job", "apart"): ["succeeded"]}
    assert json.loads(cloud.objects[DOCUMENT].data)["tables"][""][MART]["run_id"] == first.execution.run_id
