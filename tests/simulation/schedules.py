"""Random schedules of uploads, executions and faults, with the design's promises checked throughout."""

from tests.simulation.cloud import FEEDS, NEXT, TTL, Cloud
from tests.simulation.warehouse import MART

FAULTS = ["error", "lost reply"] * 3 + ["crash before", "crash after", "slow"]
# Jobs on one store. Their plans overlap in the staging table, and their vars differ.
ORDERS = {"trigger": "a/ready"}
FILES = {"trigger": "b/", "DBT_SELECT": "other log", "DBT_VARS": "region: eu"}
KEYED = {"trigger": None, "DBT_RUNNER_RUN_KEY": "k", "DBT_SELECT": "mart apart"}
JOBS = [ORDERS] * 3 + [FILES] * 3 + [KEYED, KEYED | {"DBT_SELECT": "other", "DBT_VARS": "region: us"}]
# It waits for two feeds and then starts ORDERS.
CHAINED = {"trigger": FEEDS, "DBT_SELECT": "other log", "DBT_RUNNER_NEXT_TRIGGER": f"gs://sim/{NEXT}"}
CHAIN = [CHAINED] * 3 + [ORDERS]


def play(seed, jobs=JOBS):
    with Cloud(seed) as cloud:
        _arrange_trouble(cloud, jobs)
        cloud.advance(12)
        cloud.finish()
        troubled = list(cloud.runs)
        for run in troubled:
            _check_exit(cloud, run)

        cloud.fault = lambda *_: None
        broken = cloud.random.random() < 0.05
        cloud.warehouse.fails = lambda node: broken and node == MART
        for job in (CHAINED, ORDERS, FILES):
            _check_drains(cloud, job)
        return cloud.violations, [run.outcome for run in cloud.runs]


def _arrange_trouble(cloud, jobs):
    chance = cloud.random
    fault_rate, failure_rate = chance.choice([0, 0.02, 0.05, 0.15]), chance.choice([0, 0, 0.15])
    cloud.fault = lambda *_: chance.choice(FAULTS) if chance.random() < fault_rate else None
    cloud.warehouse.fails = lambda node: chance.random() < failure_rate
    cloud.warehouse.seconds = lambda node: 12 if chance.random() < 0.04 else chance.uniform(0.1, 0.6)

    def arrive():
        job = chance.choice(jobs)
        for feed in FEEDS if job is CHAINED else filter(None, [job["trigger"]]):
            if chance.random() < (0.6 if job is CHAINED else 0.8):
                cloud.upload(feed + (chance.choice(["x.done", "y.done"]) if feed.endswith("/") else ""))
        run = cloud.start(**job)
        if chance.random() < 0.35:
            cloud.scheduler.at(cloud.time + chance.uniform(0, 5), lambda: disturb(run, job))

    def disturb(run, job):
        match chance.choice(["stop", "kill", "kill and retry", "pause", "out of memory"]):
            case "stop":
                cloud.stop(run)
            case "kill":
                cloud.kill(run)
            case "kill and retry":
                cloud.kill(run)
                cloud.start(**job, run_id=run.execution.run_id, task_attempt=1)
            case "pause":
                run.process.paused_until = cloud.time + chance.uniform(1, 2 * TTL)
            case "out of memory" if run.workers:
                run.workers[-1].kill()

    for _ in range(chance.randint(2, 4)):
        cloud.scheduler.at(chance.uniform(0, 6), arrive)


def _check_exit(cloud, run):
    """Exit 0 leaves nothing undone that was waiting at the start, unless a run that took it on went red."""
    if "stack_trace" in (run.records[-1] if run.records else {}):
        cloud.violations.append(run.records[-1]["stack_trace"])
    if run.outcome == "timed_out":
        cloud.violations.append(f"{run.execution.run_id} waited for ever")
    if not run.ending or run.ending.exit_code:
        return
    # Once one feed has been served, what came for the other must wait for the next round.
    served = any(all(map(cloud.warehouse.has_served, feed)) for feed in run.pending_at_start)
    done = served if run.env["DBT_RUNNER_TRIGGER"] else cloud.warehouse.has_built()
    peers = [other for other in cloud.runs if other.env == run.env and other.ended_at >= run.started_at]
    excused = (
        run.outcome == "busy"
        and run.env["DBT_RUNNER_TRIGGER"]
        and any(not other.ending or other.ending.exit_code for other in peers)
    )
    if not done and not excused:
        cloud.violations.append(f"{run.execution.run_id} ended {run.outcome} with work undone")


def _check_drains(cloud, job):
    trigger = job["trigger"]
    for _ in range(4):
        if not cloud.due(trigger):
            return
        run = cloud.start(**job)
        cloud.finish()
        if run.outcome == "held":
            return
    if cloud.due(trigger):
        cloud.violations.append(f"{trigger} is neither consumed nor held")
