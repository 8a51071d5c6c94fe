"""What a run is waiting for, for its log, its status and its time limit."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from runner.clock import Clock
from runner.logs import Log
from runner.outcome import TimedOut
from runner.phrases import duration
from runner.project.plan import Wait


@dataclass
class Waits:
    _clock: Clock
    _most_seconds: float
    _log: Log
    _tell: Callable[[list[Wait]], None]

    def __post_init__(self) -> None:
        # By kind, thing and run: the wait, and the monotonic time at which it began.
        self._open: dict[tuple[str, str, str], tuple[Wait, float]] = {}
        self._mutex = threading.Lock()
        self._ended: list[Wait] = []
        self._since: dict[tuple[str, str], float] = {}

    def update(self, kind: str, awaited: Mapping[str, str]) -> None:
        """Replace the waits of one kind. `awaited` gives, for each thing, the run that has it."""
        with self._mutex:
            now, wanted = self._clock.now(), {(kind, self._log.mask(what), run) for what, run in awaited.items()}
            still_open = self._open.copy()
            ended = [still_open.pop(key) for key in self._open if key[0] == kind and key not in wanted]
            begun = sorted(wanted - self._open.keys())
            self._ended += [wait | {"seconds": round(now - began, 3)} for wait, began in ended]
            for _, what, run in begun:
                self._log.info("lock", f"Waiting for {what}. Run {run} has it.", awaited=what, held_by=run)
                still_open[kind, what, run] = Wait(what=what, run_id=run, started_at=round(self._clock.wall(), 3)), now
            # A wait goes on, and its limit with it, when the thing passes to another run that is ahead of this one.
            self._since = {key[:2]: self._since.get(key[:2], now) for key in still_open}
            self._open = still_open
            if ended or begun:
                self._tell([*self._ended, *(wait for wait, _ in still_open.values())])

    def check(self) -> None:
        for kind, what, run in self._open:
            if self._clock.now() - self._since.get((kind, what), float("inf")) >= self._most_seconds:
                raise TimedOut(
                    f"Run {run} still had {what} after {duration(self._most_seconds)} (DBT_RUNNER_LOCK_WAIT)."
                )

    def end_all(self) -> None:
        for kind in {key[0] for key in self._open}:
            self.update(kind, {})
