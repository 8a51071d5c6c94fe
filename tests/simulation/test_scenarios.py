"""The design's rules for the lock, resume and attempts, one scenario each."""

import json
from collections import Counter

import pytest

from runner.records import digest
from runner.store.base import Stored
from tests.simulation.cloud import LEASES, TTL, Cloud
from tests.simulation.warehouse import CHECK, HOOK, MART, STAGE

EVERYTHING = ["stage", "check", "mart", "end"]


@pytest.fixture
def cloud():
    with Cloud() as cloud:
        cloud.upload("a/ready")
        yield cloud
        assert not cloud.violations


def break_node(cloud, broken):
    cloud.warehouse.fails = lambda node: node == broken


def start_and_reach(cloud, node, seconds=30, **named):
    """Start a run, and return while `node` is running for `seconds`."""
    cloud.warehouse.seconds = lambda running: seconds if running == node else 1.5
    run = cloud.start(**named)
    cloud.until(
        lambda: any(q.node == node and q.invocation[:32] == run.execution.token for q in cloud.warehouse.running)
    )
    cloud.warehouse.seconds = lambda _: 1.5
    cloud.advance(2)
    return run


def test_three_tasks_build_once(cloud):
    tasks = [cloud.start(run_id="one", task_index=index) for index in range(3)]
    cloud.finish()
    assert [(task.outcome, task.built) for task in tasks] == [("succeeded", EVERYTHING), ("busy", []), ("busy", [])]
    assert cloud.document("runs/one/status.json")[1]["outcome"] == "succeeded"


def test_a_duplicate_delivery_is_busy_while_the_first_builds(cloud):
    first, second = start_and_reach(cloud, MART), cloud.start()
    cloud.finish()
    assert (first.outcome, second.outcome) == ("succeeded", "busy")
    assert second.ended_at < first.ended_at


def test_a_burst_of_fifty_leaves_one_waiting(cloud):
    start_and_reach(cloud, MART, seconds=60)
    cloud.upload("a/ready")
    burst = [cloud.start() for _ in range(50)]
    cloud.advance(10)
    assert sum(run.process.alive for run in burst) == 1
    cloud.finish()
    assert Counter(run.outcome for run in burst) == {"busy": 49, "succeeded": 1}
    assert not cloud.pending("a/ready")


def test_without_a_trigger_every_caller_waits_its_turn(cloud):
    start_and_reach(cloud, MART, trigger=None)
    others = [cloud.start(None) for _ in range(3)]
    cloud.finish()
    assert [(run.outcome, run.built) for run in others] == [("succeeded", ["mart", "end"])] * 3


def test_another_selection_builds_and_leaves_the_trigger(cloud):
    run = cloud.run(DBT_SELECT="mart", DBT_RUNNER_DEPLOYED='{"trigger": "gs://sim/a/ready", "select": "b"}')
    assert (run.built, run.workers[0].order.triggers, len(cloud.pending("a/ready"))) == (EVERYTHING, {}, 1)


def test_waiting_for_the_lock_ends_in_time(cloud):
    start_and_reach(cloud, MART, seconds=60)
    cloud.upload("b/x.done")
    late = cloud.run("b/", DBT_RUNNER_LOCK_WAIT="10s")
    assert str(late.ending) == "Run run-0 still had stage after 10 s (DBT_RUNNER_LOCK_WAIT)."
    assert (late.outcome, late.ending.exit_code, len(cloud.pending("b/"))) == ("timed_out", 3, 1)


def test_a_dead_holder_is_not_taken_for_busy_and_its_jobs_are_cancelled(cloud):
    cloud.kill(start_and_reach(cloud, MART, seconds=600))
    successor = cloud.run()
    assert (successor.outcome, successor.built) == ("succeeded", ["mart", "end"])
    assert successor.said("cancel") == "Cancelled 1 BigQuery job of an earlier run."
    assert successor.ended_at - successor.started_at > TTL


def test_a_cloud_run_retry_does_not_wait_for_its_own_lease(cloud):
    cloud.kill(start_and_reach(cloud, MART, run_id="one", DBT_RUNNER_LOCK_TTL="1h"))
    retry = cloud.run(run_id="one", task_attempt=1, DBT_RUNNER_LOCK_TTL="1h")
    assert retry.outcome == "succeeded"
    assert retry.ended_at - retry.started_at < 60


def test_every_first_reply_may_be_lost(cloud):
    turns = Counter()

    def lose_every_other(run, verb, name):
        turns[verb, name] += 1
        return "lost reply" if verb != "read" and turns[verb, name] % 2 else None

    cloud.fault = lose_every_other
    assert (cloud.run().built, cloud.pending("a/ready")) == (EVERYTHING, [])


def test_a_holder_that_cannot_renew_stops_dbt_before_the_lease_ends(cloud):
    run = start_and_reach(cloud, MART, seconds=600)
    cloud.fault = lambda *_: "error"
    cloud.advance(TTL - 1.5)
    assert not cloud.warehouse.running
    cloud.finish()
    assert (run.outcome, len(cloud.pending("a/ready"))) == ("error", 1)
    assert str(run.ending).startswith("Lost the lock")


@pytest.mark.parametrize(("pause", "outcome"), [(TTL / 3, "succeeded"), (TTL * 2, "error")])
def test_a_pause_is_survived_or_is_a_lost_lock(cloud, pause, outcome):
    run = start_and_reach(cloud, STAGE, seconds=4)
    run.process.paused_until = cloud.time + pause
    cloud.finish()
    assert run.outcome == outcome


@pytest.mark.parametrize("storage", [None, "hang", "error"])
def test_a_stop_ends_within_eight_seconds_whatever_storage_does(cloud, storage):
    run = start_and_reach(cloud, MART, seconds=600, DBT_RUNNER_LOCK_TTL="60")
    cloud.fault = lambda *_: storage
    signalled_at = cloud.time
    cloud.stop(run)
    cloud.finish()
    assert (run.outcome, run.ending.exit_code, cloud.warehouse.running) == ("stopped", 143, [])
    assert run.ended_at - signalled_at < 7.2
    assert json.loads(cloud.objects[cloud.names(LEASES)[0]].data)["released"] == (storage is None)


def test_a_broken_model_is_held_without_starting_dbt(cloud):
    break_node(cloud, MART)
    runs = [cloud.run() for _ in range(4)]
    assert [(run.outcome, len(run.workers)) for run in runs] == [("failed", 1)] * 3 + [("held", 0)]
    assert "1 node failed: mart." in str(runs[-1].ending)


@pytest.mark.parametrize(
    ("change", "built"),
    [
        ("upload", EVERYTHING),
        ("code", ["mart", "end"]),
        ("vars", EVERYTHING),
        ("a day", ["mart", "end"]),
        ("force", ["mart", "end"]),
    ],
)
def test_what_ends_a_hold(cloud, change, built):
    break_node(cloud, MART)
    assert [cloud.run(DBT_RUNNER_MAX_ATTEMPTS="1").outcome for _ in range(2)] == ["failed", "held"]
    break_node(cloud, None)
    if change == "upload":
        cloud.upload("a/ready")
    cloud.edited = {MART} if change == "code" else set()
    cloud.advance(25 * 3600 if change == "a day" else 0)
    run = cloud.run(force=change == "force", DBT_VARS="a: 1" * (change == "vars"), DBT_RUNNER_MAX_ATTEMPTS="1")
    assert (run.outcome, run.built) == ("succeeded", built)
    reasons = {"upload": "the trigger changed", "vars": "vars changed", "a day": "24 hours"}
    assert reasons.get(change, "Carrying on") in run.said("resume")


def test_the_retries_of_one_execution_are_one_attempt(cloud):
    break_node(cloud, MART)
    outcomes = [
        cloud.run(run_id="one", task_attempt=number, DBT_RUNNER_MAX_ATTEMPTS="2").outcome for number in range(4)
    ]
    assert outcomes + [cloud.run(DBT_RUNNER_MAX_ATTEMPTS="2").outcome for _ in range(2)] == ["failed"] * 5 + ["held"]


@pytest.mark.parametrize("end", [Cloud.kill, Cloud.stop])
def test_an_interrupted_attempt_is_given_back_only_if_it_advanced(cloud, end):
    for node in (CHECK, MART, MART):
        end(cloud, start_and_reach(cloud, node, DBT_RUNNER_MAX_ATTEMPTS="1"))
        cloud.finish()
    assert cloud.run(DBT_RUNNER_MAX_ATTEMPTS="1").outcome == "held"


def test_a_source_is_read_again_only_if_it_may_have_been_mended(cloud):
    cloud.kill(start_and_reach(cloud, MART))
    cloud.warehouse.load_source()
    break_node(cloud, HOOK)
    assert cloud.run().built == ["mart", "end"]

    cloud.upload("a/ready")
    break_node(cloud, CHECK)
    cloud.run()
    break_node(cloud, None)
    cloud.warehouse.load_source()
    cloud.kill(start_and_reach(cloud, STAGE))
    assert cloud.run().built == EVERYTHING


def test_a_failed_end_hook_runs_again_alone(cloud):
    break_node(cloud, HOOK)
    assert cloud.run().outcome == "failed"
    break_node(cloud, None)
    assert cloud.run().built == ["end"]


def test_leftover_triggers_are_only_deleted_whatever_their_age(cloud):
    for name in "xyz":
        cloud.upload(f"b/{name}.done")
    cloud.fault = lambda run, verb, name: "crash before" if verb == "delete" else None
    assert cloud.run("b/").outcome == "killed"
    cloud.fault = lambda *_: None
    cloud.advance(72 * 3600)
    cloud.upload("b/y.done")
    run = cloud.run("b/")
    assert ([[*worker.order.triggers] for worker in run.workers], cloud.pending("b/")) == ([["gs://sim/b/y.done"]], [])


def test_a_completed_run_key_checks_its_tables_and_serves_a_new_trigger(cloud):
    cloud.run(DBT_RUNNER_RUN_KEY="monday")
    assert cloud.run(DBT_RUNNER_RUN_KEY="monday").built == ["end"]
    assert cloud.document("run-1/status.json")[1]["nodes"][MART]["reused_from"] == "run-0"
    del cloud.warehouse.tables[MART]
    assert cloud.run(DBT_RUNNER_RUN_KEY="monday").built == ["mart", "end"]
    cloud.warehouse.load_source()
    assert cloud.run(DBT_RUNNER_RUN_KEY="monday").built == EVERYTHING
    cloud.upload("a/ready")
    assert (cloud.run(DBT_RUNNER_RUN_KEY="monday").built, cloud.pending("a/ready")) == (EVERYTHING, [])
    assert cloud.run(DBT_RUNNER_RUN_KEY="tuesday").outcome == "idle"


def test_a_run_key_resumes_without_a_trigger(cloud):
    break_node(cloud, HOOK)
    cloud.run(None, DBT_RUNNER_RUN_KEY="monday")
    break_node(cloud, None)
    assert cloud.run(None, DBT_RUNNER_RUN_KEY="monday").built == ["end"]
    assert cloud.run(None).built == ["mart", "end"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:40],
        lambda data: b"[]",
        lambda data: data.replace(b"sim.stage", b"sim.mart"),
        lambda data: data.replace(b'"format": 2', b'"format": 7'),
    ],
)
def test_a_damaged_record_of_attempts_starts_afresh_with_a_warning(cloud, damage):
    break_node(cloud, MART)
    cloud.run()
    break_node(cloud, None)
    name, _ = cloud.document("/attempts.json")
    cloud.put(name, damage(cloud.objects[name].data))
    run = cloud.run()
    assert (run.outcome, run.built) == ("succeeded", ["mart", "end"])
    assert any(record["severity"] == "WARNING" and "damaged" in record["message"] for record in run.records)


def test_a_field_from_a_later_version_is_passed_over(cloud):
    break_node(cloud, MART)
    cloud.run()
    break_node(cloud, None)
    name, fields = cloud.document("/attempts.json")
    del fields["checksum"]
    fields["novelty"] = 1
    cloud.put(name, json.dumps(fields | {"checksum": digest(fields)}).encode())
    assert cloud.run().built == ["mart", "end"]


@pytest.mark.parametrize("name", ["lock.json", "/attempts.json"])
def test_a_newer_format_is_refused_and_left_alone(cloud, name):
    break_node(cloud, MART)
    cloud.run()
    name, _ = cloud.document(name)
    newer = Stored(b'{"format": 3}', cloud.put(name, b'{"format": 3}'))
    assert (cloud.run().outcome, cloud.objects[name]) == ("refused", newer)


def test_a_budget_covers_a_killed_attempt(cloud):
    cloud.warehouse.billed = 400
    cloud.kill(start_and_reach(cloud, MART, DBT_RUNNER_MAX_BYTES_BILLED="1kB"))
    retry = cloud.run(DBT_RUNNER_MAX_BYTES_BILLED="1kB")
    assert (retry.outcome, len(cloud.pending("a/ready"))) == ("failed", 1)
    assert "800 B of it in earlier attempts" in str(retry.ending)


def test_a_backlog_drains_in_calls_proportional_to_its_size():
    calls = {}
    for size in (1_000, 10_000):
        with Cloud() as cloud:
            names = [f"b/{number:06}.ready" for number in range(size)]
            for name in names:
                cloud.upload(name)
            (worker,) = cloud.run("b/").workers
            assert list(worker.order.triggers) == [f"gs://sim/{name}" for name in names]
            copies = [json.loads(cloud.objects[n].data) for n in cloud.names("_dbt_runner/runs/run-0/triggers/")]
            assert (sum(len(copy["triggers"]) for copy in copies), cloud.pending("b/")) == (size, [])
            calls[size] = cloud.calls
    assert calls[10_000] <= 10 * calls[1_000]


def test_a_backlog_past_the_limit_is_refused_whole(cloud, monkeypatch):
    monkeypatch.setattr("runner.coordination.trigger.MOST_TRIGGERS", 3)
    for number in range(4):
        cloud.upload(f"b/{number}.ready")
    run = cloud.run("b/")
    assert (run.outcome, run.workers, len(cloud.pending("b/"))) == ("refused", [], 4)
    assert "More than 3 objects" in str(run.ending)


def test_a_paused_run_cannot_write_over_its_successors_completion(cloud):
    def pause(run, verb, name):
        if (verb, run) == ("write", first) and name.endswith("complete.json"):
            run.process.paused_until = cloud.time + 100

    cloud.upload("b/x.done")
    cloud.fault, first = pause, cloud.start("b/", DBT_RUNNER_RUN_KEY="one")
    cloud.until(lambda: first.process.paused_until > cloud.time)
    cloud.fault = lambda *_: None
    cloud.upload("b/y.done")
    second = cloud.run("b/", DBT_RUNNER_RUN_KEY="two")
    again = cloud.run("b/", DBT_RUNNER_RUN_KEY="two")
    assert (first.outcome, second.outcome) == ("error", "succeeded")
    assert list(again.workers[0].order.triggers) == ["gs://sim/b/x.done", "gs://sim/b/y.done"]


def test_the_status_is_current_while_the_run_goes_on(cloud):
    cloud.warehouse.seconds = lambda node: 60 if node == HOOK else 0.7
    cloud.start()
    cloud.until(lambda: len(cloud.warehouse.queries) == 4)
    cloud.advance(5)
    status = cloud.document("status.json")[1]
    assert (status["outcome"], status["nodes"][MART]["status"]) == ("running", "success")
