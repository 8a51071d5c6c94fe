"""The wait until all of a job's triggers are there."""

from runner.clock import Clock
from runner.outcome import Idle, TimedOut
from runner.phrases import duration
from runner.run.requests import Requests
from runner.store.base import Entry

_LONGEST_POLL_SECONDS = 10


class Arrival:
    """A run may come back to it, and all of its waits share the one limit."""

    def __init__(self, requests: Requests, clock: Clock, seconds: float) -> None:
        self._requests = requests
        self._clock = clock
        self._seconds = seconds
        self._deadline = clock.now() + seconds

    def wait(self) -> list[Entry]:
        """Give the pending triggers, once they are a reason to take the lock."""
        clock, triggers, interval = self._clock, self._requests.triggers, 0.5
        found = triggers.pending()
        missing = self._missing(found)
        while missing:
            rest = " The job builds when all of its triggers are there." if found else ""
            if not self._seconds:
                raise Idle(f"No trigger at {missing}.{rest}")
            if clock.now() >= self._deadline:
                raise TimedOut(f"No trigger came to {missing} in {duration(self._seconds)} (DBT_RUNNER_WAIT).{rest}")
            clock.idle(min(interval, self._deadline - clock.now()))
            interval = min(interval * 1.5, _LONGEST_POLL_SECONDS)
            if (now := triggers.pending()) != found:
                found, missing = now, self._missing(now)
        return found

    def _missing(self, found: list[Entry]) -> str:
        requests = self._requests
        # Some without the others may be what a killed run left: served already, or set aside.
        if found and requests.triggers.missing(found) and requests.already_served(found)[1]:
            return ""
        return " or ".join(map(str, requests.awaited(found)))
