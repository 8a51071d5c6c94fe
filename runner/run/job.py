"""The whole run, top to bottom. Every end but success leaves as an exception, and the caller releases the lock."""

from runner.outcome import Ending
from runner.run.steps import Run


def run_job(run: Run) -> Ending:
    run.leave_to_first_task()
    pending = None
    while pending is None:
        seen = run.wait_for_triggers()
        run.take_lock(seen)
        # Another run may have served them, or some of them, while this one waited.
        pending = run.list_unserved_triggers()

    # There is more than one part only when one list in DBT_RUN_TRIGGERS cannot serve them all.
    for part in run.parts_of(pending):
        with run.counting_attempt(part) as attempts:
            built = run.build(part, attempts)
            # In this order, so that no crash can lose the next job.
            run.write_next_triggers(built, attempts)
            served = run.record_success(built, attempts)
        run.consume(served)
    return run.success()
