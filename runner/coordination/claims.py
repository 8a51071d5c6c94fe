"""One build's turn among the runs on a store: it publishes its own claims, and watches those of earlier tickets."""

import functools
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass

from runner.clock import Task
from runner.coordination.lease import Lease
from runner.coordination.lock import POLL_SECONDS, Lock
from runner.coordination.orphans import WarehouseJobs
from runner.coordination.tickets import Ticket
from runner.logs import Log
from runner.outcome import RunError
from runner.protocol import EVERYTHING, Awaiting, Claims, ClaimsChanged, Others, Turn
from runner.store import Store
from runner.store.base import Unavailable

_EAGER_POLL_SECONDS = 0.25
# With no later ticket, claims that have ended are published no more often than this.
_LAZY_SECONDS = 5


@dataclass
class _Earlier:
    ticket: Ticket
    lease: Lease
    run_id: str = "unknown"
    # Until its lease has been read.
    claims: Claims = Claims(is_exclusive=True)  # noqa: RUF009
    looked_at: float = float("-inf")


@dataclass
class OwnTurn:
    _store: Store
    _lock: Lock
    _jobs: WarehouseJobs
    _log: Log
    # It returns once the records of some tables are in the store.
    _settle: Callable[[Collection[str]], None]
    _tell_worker: Callable[[Others], None]

    def __post_init__(self) -> None:
        self._clock = self._store.clock
        self._number = 0
        self._is_exclusive = False
        self._writes: set[str] = set()
        self._reads: set[str] = set()
        self._inserts: set[str] = set()
        self._earlier: list[_Earlier] = []
        self._later: dict[Ticket, list[str]] = {}
        self._awaited: dict[str, str] = {}
        self._held_by: dict[str, tuple[str, str]] = {}
        self._told = Others()
        self._wake = self._clock.event()
        self._is_over = False
        self._fault: Exception | None = None

    def claim(self, claims: Claims) -> Turn:
        """Take a ticket. A second call narrows a claim on everything, and keeps the ticket."""
        self._is_exclusive, self._writes, self._reads = claims.is_exclusive, set(claims.writes), set(claims.reads)
        self._inserts = set(claims.inserts)
        if self._number:
            return Turn(self._told, is_alone=True)
        lease, turn = self._lock.lease, uuid.uuid4().hex
        lease.note(turn=turn, ticket=0, claims=claims)
        wait_for = functools.partial(self._lock.wait_for, "the store's lock")
        self._number, tickets, is_alone = self._lock.tickets.take(lease.name, turn, wait_for)
        self._lock.waits.update("lease", {})
        lease.note_later(ticket=self._number)
        self._earlier = [_Earlier(ticket, self._lock.lease_on(ticket.lease)) for ticket in tickets]
        self._clock.each(self._look_at, self._earlier)
        self._told = self._others()
        if self._store.remembers:
            Task(self._clock, self._watch)
        return Turn(self._told, is_alone)

    def change(self, change: ClaimsChanged) -> None:
        self._writes.difference_update(change.written)
        self._reads.difference_update(change.read)
        self._inserts.difference_update(change.inserted)
        self._reads.update(change.also_reads)

    def await_tables(self, news: Awaiting) -> None:
        self._awaited = news.tables
        self._note_waits()
        self._wake.set()

    def check(self) -> None:
        if self._fault:
            raise self._fault
        self._lock.waits.check()

    def end(self) -> None:
        """The claims that are left stay in the lease, until the run's jobs have ended and its records are saved."""
        self._is_over = True
        self._wake.set()
        self._lock.waits.end_all()

    def _watch(self) -> None:
        published_at = board_read_at = self._clock.now()
        while True:
            self._wake.wait(_EAGER_POLL_SECONDS if self._awaited or self._later else POLL_SECONDS)
            self._wake.clear()
            if self._is_over:
                return
            try:
                self._clock.each(self._look_at, list(filter(self._is_due, self._earlier)))
                if self._clock.now() - board_read_at >= POLL_SECONDS:
                    board_read_at = self._clock.now()
                    self._look_behind()
                self._pass_on_news()
                is_urgent = self._later or self._awaited or self._lock.lease.holder.awaiting
                if (is_urgent or self._clock.now() - published_at >= _LAZY_SECONDS) and self._publish():
                    published_at = self._clock.now()
            except Unavailable:
                # Nothing is given up or taken meanwhile. If it lasts, the lease runs out.
                continue
            except Exception as fault:
                self._fault = fault
                return

    def _is_due(self, other: _Earlier) -> bool:
        """A run that is not in the way is looked at only to see whether it has died."""
        seconds = 0 if self._awaited else POLL_SECONDS
        seconds = seconds if self._conflicts(other.claims) else self._lock.lease.holder.ttl / 2
        return self._clock.now() - other.looked_at >= seconds

    def _conflicts(self, claims: Claims) -> bool:
        if self._is_exclusive or claims.is_exclusive:
            return True
        writes, reads, inserts = self._writes.copy(), self._reads.copy(), self._inserts.copy()
        return not (
            (writes | inserts).isdisjoint(claims.reads)
            and (writes | reads).isdisjoint(claims.inserts)
            and (writes | reads | inserts).isdisjoint(claims.writes)
        )

    def _look_at(self, other: _Earlier) -> None:
        seen = other.lease.look()
        holder, other.looked_at = seen.holder, self._clock.now()
        if holder and holder.turn == other.ticket.turn and holder.ticket <= self._number:
            other.run_id, other.claims = holder.run_id, holder.claims or Claims()
        elif not seen.document.damaged:
            self._earlier.remove(other)
            return
        # Writing its lease fences a holder that is only paused.
        if seen.is_free and other.lease.acquire(seen):
            self._clear(other)

    def _clear(self, other: _Earlier) -> None:
        try:
            self._jobs.cancel_orphans(other.lease)
        except RunError as trouble:
            if self._conflicts(other.claims):
                raise
            self._log.warning("cancel", f"Run {other.run_id} has died, and its jobs may be running. {trouble}")
        finally:
            other.lease.release()
        self._earlier.remove(other)

    def _look_behind(self) -> None:
        """At the later tickets, to learn which of our tables they are waiting for."""
        board = self._lock.tickets.read()
        later = [ticket for ticket in board.tickets if ticket.number > self._number] if board else list(self._later)
        self._later = {ticket: list(holder.awaiting) for ticket, holder in self._lock.tickets.holders(later).items()}

    def _others(self) -> Others:
        claims = [other.claims for other in self._earlier]
        return Others(
            is_blocked=bool(claims) if self._is_exclusive else any(each.is_exclusive for each in claims),
            writes=sorted({key for each in claims for key in each.writes}),
            reads=sorted({key for each in claims for key in each.reads}),
            inserts=sorted({key for each in claims for key in each.inserts}),
            wanted=sorted({key for keys in self._later.values() for key in keys}),
        )

    def _pass_on_news(self) -> None:
        if (others := self._others()) != self._told:
            self._told = others
            self._tell_worker(others)
        self._note_waits()

    def _note_waits(self) -> None:
        def has(other: _Earlier, key: str) -> bool:
            claims = other.claims
            is_claimed = any(key in keys for keys in (claims.writes, claims.reads, claims.inserts))
            return key == EVERYTHING or claims.is_exclusive or is_claimed

        earlier, awaited = self._earlier.copy(), self._awaited
        writers_first = sorted(earlier, key=lambda other: awaited.keys().isdisjoint(other.claims.writes))
        runs = {key: next((other.run_id for other in writers_first if has(other, key)), None) for key in awaited}
        self._held_by = {key: (self._log.mask(awaited[key]), run) for key, run in runs.items() if run}
        if not self._is_over:
            self._lock.waits.update("table", dict(self._held_by.values()))

    def _publish(self) -> bool:
        lease = self._lock.lease
        before = lease.holder
        writes, reads, inserts = (sorted(keys.copy()) for keys in (self._writes, self._reads, self._inserts))
        claims = Claims(writes, reads, self._is_exclusive, inserts)
        if (claims, self._held_by) == (before.claims, before.awaiting):
            return False
        # The next run must find the record of a table that it is let at.
        self._settle(set(before.claims.writes if before.claims else ()).difference(claims.writes))
        if not self._is_over:
            lease.note_soon(claims=claims, awaiting=self._held_by)
        return True
