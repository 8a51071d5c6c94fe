"""A lease on one stored document, built on conditional writes alone.

No two clocks are compared. The holder counts from the start of its last successful write; a contender counts
from when it first read that write, which is later.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec

from runner.execution import Execution
from runner.outcome import RunError
from runner.phrases import timestamp
from runner.protocol import Claims, HardStop
from runner.store import Store
from runner.store.base import Unavailable
from runner.store.documents import Document, OwnedDocument, TakenOver, load
from runner.store.publisher import Publisher
from runner.warehouse.base import Invocation

# Shares of the lease's life: renew, stop dbt in good order, and have dbt end itself.
_RENEW, _GIVE_UP, _HARD_STOP = 1 / 6, 0.7, 0.9


class Holder(msgspec.Struct, frozen=True):
    """A lease, as it is stored."""

    run_id: str
    task_attempt: int
    job: str | None
    acquired_at: str
    ttl: float
    released: bool = False
    # The id of the request that is being built.
    serving: str | None = None
    # The invocations of dbt whose BigQuery jobs may be running.
    jobs: list[Invocation] = []
    # The build's claims, and its ticket once it has one. They outlast a dead holder until its jobs are cancelled.
    turn: str | None = None
    claims: Claims | None = None
    ticket: int = 0
    # For each table that it is waiting for: its name, and the run that has it.
    awaiting: dict[str, tuple[str, str]] = {}
    # Only to show people whether the holder is alive.
    renewed_at: str | None = None


@dataclass(frozen=True)
class Sighting:
    """What a contender knows of a lease after one more look."""

    document: Document[Holder]
    is_free: bool
    # The present holder has been seen to write, so it was alive after we began to watch.
    was_renewed: bool

    @property
    def holder(self) -> Holder | None:
        return self.document.body


class Lease:
    def __init__(self, store: Store, name: str, execution: Execution, ttl: float) -> None:
        self._store = store
        self._clock = store.clock
        self.name = name
        self._execution = execution
        self._ttl = ttl
        self._last_seen: tuple[Sighting, float] | None = None
        self._document: OwnedDocument | None = None
        self._publisher: Publisher | None = None
        self._mutex = threading.Lock()
        self._confirmed = (0.0, 0.0)
        self.holder = Holder(execution.run_id, execution.task_attempt, execution.job, "", ttl)
        self.on_renewal: Callable[[], None] = lambda: None

    def look(self) -> Sighting:
        document = load(self._store, self.name, Holder)
        holder, since, was_renewed = document.body, self._clock.now(), False
        if self._last_seen:
            earlier, first_seen = self._last_seen
            if earlier.document.generation == document.generation:
                since, was_renewed = first_seen, earlier.was_renewed
            else:
                was_renewed = bool(holder) and document.envelope.owner == earlier.document.envelope.owner
        is_expired = self._clock.now() - since >= (holder.ttl if holder else self._ttl)
        is_vacant = not document.damaged and (not holder or holder.released or self._is_own(holder, document))
        self._last_seen = Sighting(document, is_expired or is_vacant, was_renewed), since
        return self._last_seen[0]

    def _is_own(self, holder: Holder, document: Document[Holder]) -> bool:
        """Ours from a lost reply, or an earlier attempt's, which Cloud Run has ended before retrying."""
        mine = self._execution
        is_earlier_attempt = holder.run_id == mine.run_id and holder.task_attempt < mine.task_attempt
        return is_earlier_attempt or document.envelope.owner == mine.token

    def acquire(self, seen: Sighting, own_jobs: Sequence[Invocation] = ()) -> bool:
        """Take a free lease and keep it renewed. False when someone else was quicker."""
        # The jobs that a dead holder left running stay on record until they are cancelled.
        last = seen.holder or Holder("", 0, None, "", 0)
        inherited = {"jobs": [*last.jobs, *own_jobs], "turn": last.turn, "claims": last.claims, "ticket": last.ticket}
        self.note_later(acquired_at=timestamp(self._clock.wall()), released=False, **inherited)
        # One hung request must not use up the lease, so each try is short and the next one carries on.
        hasty = replace(self._store, patience=0, timeout=max(self._ttl / 4, 2))
        document = self._document = self._document or OwnedDocument(hasty, self.name, self._execution.token, "")
        document.follow(seen.document.generation)
        self._store.await_turn(self.name)
        began = self._clock.now(), self._clock.wall()
        try:
            document.save(self._stamped())
        except (TakenOver, Unavailable):
            return False
        self._confirmed = began
        self._publisher = Publisher(document, self._stamped, self._ttl * _RENEW, self._renewed)
        return True

    def _stamped(self) -> Holder:
        return msgspec.structs.replace(self.holder, renewed_at=timestamp(self._clock.wall()))

    def _renewed(self, monotonic: float, wall: float) -> None:
        self._confirmed = monotonic, wall
        self.on_renewal()

    @property
    def held(self) -> bool:
        return self._publisher is not None

    @property
    def hard_stop(self) -> HardStop:
        monotonic, wall = self._confirmed
        return monotonic + self._ttl * _HARD_STOP, wall + self._ttl * _HARD_STOP

    def check(self) -> None:
        assert self._publisher
        self._publisher.check()
        monotonic, wall = self._confirmed
        # The monotonic clock stands still while a machine is suspended.
        silence = max(self._clock.now() - monotonic, self._clock.wall() - wall)
        if silence >= self._ttl * _GIVE_UP:
            raise self.lapsed()

    def lapsed(self) -> RunError:
        return RunError(
            f"Lost the lock: {self._store.uri(self.name)} was not renewed in time, because storage did not "
            f"answer or this process was paused. DBT_RUNNER_LOCK_TTL is {self._ttl:g}s."
        )

    def note_later(self, **changes: object) -> None:
        """These changes to the `Holder` go out with the next renewal."""
        with self._mutex:
            self.holder = msgspec.structs.replace(self.holder, **changes)

    def note_soon(self, **changes: object) -> None:
        self.note_later(**changes)
        if self._publisher:
            self._publisher.changed()

    def note(self, **changes: object) -> None:
        """Return once other runs can read these changes."""
        assert self._publisher
        self.note_later(**changes)
        self._publisher.flush()

    def release(self) -> None:
        if self._publisher is None:
            return
        try:
            self.note(released=True, awaiting={})
        except TakenOver:
            pass
        finally:
            self._publisher.close()
            self._publisher = None
