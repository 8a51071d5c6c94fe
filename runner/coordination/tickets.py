"""The order of the runs on one store. Each takes a ticket with one conditional write; its claims are in its lease."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import ClassVar

import msgspec

from runner.coordination.lease import Holder, Sighting
from runner.outcome import RunError
from runner.protocol import Claims
from runner.store import Store
from runner.store.base import ABSENT, Conflict, Unavailable
from runner.store.documents import load, load_all, save

BOARD = "lock.json"
LEASES = "leases/"
# A board that cannot be written is a fault of storage, however long the run may wait for its turn.
_MOST_FAILED_WRITES = 30
# Runs that had a ticket on a lost board, and had not yet said which, must still come before all new ones.
_GAP_AFTER_LOSS = 1000


class Ticket(msgspec.Struct, frozen=True):
    number: int
    lease: str
    # It stands for as long as the lease names this turn.
    turn: str


class Board(msgspec.Struct, frozen=True):
    FORMAT: ClassVar[int] = 2

    next_number: int
    tickets: list[Ticket]


def holder_of(store: Store, ticket: Ticket) -> Holder | None:
    """None once the ticket's run has given up all of its claims. A damaged lease claims everything."""
    found = load(store, ticket.lease, Holder)
    if found.damaged:
        return Holder("unknown", 0, None, "", 0, turn=ticket.turn, claims=Claims(is_exclusive=True))
    return found.body if found.body and found.body.turn == ticket.turn else None


class Tickets:
    def __init__(self, store: Store, look_in_its_place: Callable[[], Sighting]) -> None:
        """`look_in_its_place` says whether what stands where the board belongs may be replaced."""
        self._store = store
        self._clock = store.clock
        self._look_in_its_place = look_in_its_place
        self._hasty = replace(store, patience=0)
        self._generation, self._first_seen_at = "", 0.0
        self._finished: set[str] = set()
        self._failed_writes = 0
        self._number_when_alone: int | None = None

    def open(self, wait_for: Callable[[Holder | None], None]) -> None:
        """Put a board in the store, if it has none."""
        while not self.read():
            if not (seen := self._look_in_its_place()).is_free:
                wait_for(seen.holder)
            elif seen.document.generation == self._generation and self._write(self._from_leases()):
                # From now, the second that must pass before the next write can be counted.
                self.read()
                return

    def read(self) -> Board | None:
        found = load(self._store, BOARD, Board)
        if found.generation != self._generation:
            self._generation, self._first_seen_at = found.generation, self._clock.now()
        return found.body

    def look_around(self) -> None:
        """Before reading the ledger, so that `take` can say whether anyone may have written it since."""
        board = self.read() or self._from_leases()
        self._number_when_alone = None if self.holders(board.tickets) else board.next_number

    def take(self, lease: str, turn: str, wait_for: Callable[[Holder | None], None]) -> tuple[int, list[Ticket], bool]:
        """Give the number, the earlier tickets, and whether no other run has been about since `look_around`."""
        while True:
            if (board := self.read()) is None and self._store.remembers:
                self.open(wait_for)
                continue
            board = board or self._from_leases()
            # Ours is there already if the reply to our write was lost.
            if own := next((ticket for ticket in board.tickets if ticket.turn == turn and ticket.number), None):
                return own.number, [ticket for ticket in board.tickets if ticket.number < own.number], False
            number = board.next_number
            is_alone = number == self._number_when_alone
            earlier = [ticket for ticket in ([] if is_alone else self.holders(board.tickets)) if ticket.turn != turn]
            if self._write(Board(number + 1, [*earlier, Ticket(number, lease, turn)])):
                return number, earlier, is_alone

    def holders(self, tickets: Iterable[Ticket]) -> dict[Ticket, Holder]:
        """Of the tickets that still stand. One that has ended is never looked at again."""
        unsure = [ticket for ticket in tickets if ticket.turn not in self._finished]
        found = dict(self._clock.each(lambda ticket: (ticket, holder_of(self._store, ticket)), unsure))
        self._finished.update(ticket.turn for ticket, holder in found.items() if holder is None)
        return {ticket: holder for ticket, holder in found.items() if holder}

    def _from_leases(self) -> Board:
        """For a store whose board is new, damaged or deleted, while runs may be going."""
        holders = load_all(self._store, (entry.name for entry in self._store.list_own(LEASES)), Holder)
        tickets = [Ticket(holder.ticket, name, holder.turn) for name, holder in holders.items() if holder.turn]
        return Board(max((ticket.number + _GAP_AFTER_LOSS for ticket in tickets), default=1), tickets)

    def _write(self, board: Board) -> bool:
        # Storage takes one write a second, and the last one was no later than when we first saw it.
        if self._generation != ABSENT:
            self._clock.idle(self._first_seen_at + self._store.backend.write_interval - self._clock.now())
        try:
            save(self._hasty, BOARD, board, self._generation)
        except Conflict:
            return False
        except Unavailable as trouble:
            self._failed_writes += 1
            if self._failed_writes >= _MOST_FAILED_WRITES:
                raise RunError(
                    f"Could not write {self._store.uri(BOARD)} in {self._failed_writes} tries. {trouble}"
                ) from None
            self._clock.idle(1)
            return False
        return True
