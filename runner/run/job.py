"""The whole run, top to bottom. Every end but success leaves as an exception, and the caller releases the lock."""

from runner.outcome import Ending
from runner.run.stages import Run


def run_job(run: Run) -> Ending:
    run.leave_to_first_task()
    pending = None
    while pending is None:
        seen = run.wait_for_triggers()
        run.take_lock(seen)
        # Another run may have served them, or some of them, while this one waited.
        pending = run.list_unserved_triggers()

    while True:
        serving = run.serving(pending)
        with run.counting_attempt(serving) as attempts:
            served = run.build(serving, attempts)
            # In this order, no crash can lose the next job, or announce a trigger as part of two requests.
            run.record_success(served)
            run.write_next_triggers(served, attempts)
        run.consume(served)
        if not (pending := served.set_aside):
            return run.success()
