"""Project hooks run one run at a time. Their holder waits for nothing, so this lock needs no place in ticket order."""

from runner.clock import Clock, Task
from runner.coordination.lock import Lock
from runner.coordination.orphans import WarehouseJobs
from runner.warehouse.base import Invocation

_HOOKS = "hooks.json"


class HooksLock:
    def __init__(self, lock: Lock, clock: Clock) -> None:
        self._lock = lock
        self._own: list[Invocation] = []
        self._clock = clock
        self._lease = lock.lease_on(_HOOKS)
        self._is_in_use = False
        self._releasing: Task[None] | None = None

    def acquire(self, jobs: WarehouseJobs) -> None:
        lease, own = self._lease, self._lock.lease.holder.jobs
        self.finish()
        self._own = own
        while not ((seen := lease.look()).is_free and lease.acquire(seen, own)):
            self._lock.wait_for("the project's hooks", seen.holder)
        self._is_in_use = True
        self._lock.waits.update("lease", {})
        jobs.cancel_orphans(lease, own)

    def check(self) -> None:
        if self._is_in_use:
            self._lease.check()

    def release(self, have_jobs_ended: bool) -> None:
        """In the background, since storage may not take another write for a second."""
        if self._is_in_use:
            self._is_in_use = False
            if have_jobs_ended:
                self._lease.note_later(jobs=[job for job in self._lease.holder.jobs if job not in self._own])
            self._releasing = Task(self._clock, self._lease.release)

    def finish(self) -> None:
        if releasing := self._releasing:
            self._releasing = None
            releasing.result()
