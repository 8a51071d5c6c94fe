"""One job's executions take turns, and at most one of them waits on a trigger. All runs take turns at hooks."""

import contextlib
from collections.abc import Callable

from runner.clock import Clock, Task
from runner.coordination.lease import Holder, Lease, Sighting
from runner.coordination.orphans import WarehouseJobs
from runner.coordination.tickets import LEASES, Tickets
from runner.coordination.waits import Waits
from runner.execution import Execution
from runner.outcome import Busy, Ending, RunError
from runner.records import digest
from runner.settings import Settings
from runner.store import Store
from runner.warehouse.base import Invocation

POLL_SECONDS = 1.0
WAITING = "waiting/"
# With no store no other run can take the lock, so no pause is too long.
_NO_ONE_ELSE_TTL = 365 * 86400
# A lock that is free but cannot be written is a fault of storage, however long the run may wait for its turn.
_MOST_FAILED_GRABS = 30
_HOOKS = "hooks.json"


def lease_name(settings: Settings) -> str:
    """Executions are of one job if they have the same trigger or, with none, the same selection."""
    return f"{LEASES}{digest(settings.trigger.id if settings.trigger else settings.selection.identity)}.json"


class Lock:
    def __init__(self, store: Store, settings: Settings, execution: Execution, waits: Waits, tickets: Tickets) -> None:
        self._store = store
        self._execution = execution
        self.waits = waits
        self._ttl = settings.lock_ttl if store.remembers else _NO_ONE_ELSE_TTL
        self.lease = self.lease_on(lease_name(settings))
        self.tickets = tickets

    def lease_on(self, name: str) -> Lease:
        return Lease(self._store, name, self._execution, self._ttl)

    def wait_for(self, what: str, holder: Holder | None) -> None:
        """One round of a wait for a lease."""
        self.waits.update("lease", {what: holder.run_id if holder else "unknown"})
        self.waits.check()
        self._store.clock.idle(POLL_SECONDS)

    def acquire(
        self, queue: str | None, wanted: str, wanted_now: Callable[[], str], on_wait: Callable[[], None]
    ) -> None:
        """Wait for the job's lock, or raise Busy when a live execution already has this work.

        `queue` is the same for executions that would do the same on getting the lock; with None, this one
        always waits its turn. `wanted` names the work that this one has seen, and `wanted_now` looks again.
        """

        def wait_for_store(holder: Holder | None) -> None:
            on_wait()
            self.wait_for("the store's lock", holder)

        self.tickets.open(wait_for_store)
        place, failed_grabs = self.lease_on(f"{WAITING}{queue}.json"), 0
        try:
            while not ((seen := self.lease.look()).is_free and self.lease.acquire(seen)):
                on_wait()
                failed_grabs = failed_grabs + 1 if seen.is_free else 0
                if failed_grabs >= _MOST_FAILED_GRABS:
                    raise RunError(f"Could not write {self._store.uri(self.lease.name)} in {failed_grabs} tries.")
                if queue and not seen.is_free and seen.was_renewed and seen.holder and seen.holder.serving == wanted:
                    # Others may have left their newer triggers to us, so leave the queue and look again.
                    place.release()
                    if (wanted := wanted_now()) == seen.holder.serving:
                        raise Busy(f"{_name(seen)} is already building this request.")
                elif not seen.is_free:
                    if queue:
                        self._queue_up(place)
                    self.wait_for("this job's lock", seen.holder)
                    continue
                self._store.clock.idle(POLL_SECONDS)
        except Ending:
            with contextlib.suppress(Ending):
                place.release()
            raise
        finally:
            self.waits.update("lease", {})
        # Before the triggers are listed again: whoever saw us waiting has its trigger in that listing.
        place.release()

    def _queue_up(self, place: Lease) -> None:
        if place.held:
            try:
                place.check()
                return
            except RunError:
                place.release()
        waiter = place.look()
        if waiter.is_free:
            place.acquire(waiter)
        elif waiter.was_renewed:
            raise Busy(f"{_name(waiter)} is already waiting to build with the same trigger and settings.")


def _name(seen: Sighting) -> str:
    return f"Run {seen.holder.run_id}" if seen.holder else "An unknown run"


class HooksLock:
    """Project hooks run one run at a time. Their holder waits for nothing, so it needs no place in ticket order."""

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
