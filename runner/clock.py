"""Time, background work and the stop signal. Every wait in the supervisor goes through here."""

import contextlib
import contextvars
import time
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from threading import Event, Thread
from typing import Generic, TypeVar

from runner.outcome import Stopped

T = TypeVar("T")
R = TypeVar("R")

# A signal handler only sets a flag, so waits look at it this often.
TICK = 0.2


class Grace(Enum):
    """Seconds after a stop signal at which each step gives up. Cloud Run kills at 10."""

    WORK = 2.0
    CLEAN_UP = 5.0
    FAREWELL = 6.8


_grace = contextvars.ContextVar("grace", default=Grace.WORK)


@contextlib.contextmanager
def allowing(grace: Grace) -> Iterator[None]:
    """The waits inside, and the tasks that are started there, go on for this long after a stop signal."""
    token = _grace.set(grace)
    try:
        yield
    finally:
        _grace.reset(token)


class Clock:
    """A simulation replaces `now`, `wall`, `event` and `spawn`."""

    def __init__(self) -> None:
        self._stop: tuple[int, float, str | None] | None = None

    def now(self) -> float:
        return time.monotonic()

    def wall(self) -> float:
        return time.time()

    def event(self) -> Event:
        return Event()

    def spawn(self, work: Callable[[], None]) -> None:
        # A daemon, so that a call which hangs cannot hold up the exit.
        Thread(target=work, daemon=True).start()

    def request_stop(self, signal_number: int, reason: str | None = None) -> None:
        self._stop = self._stop or (signal_number, self.now(), reason)

    def check_stop(self) -> None:
        if self._stop:
            raise Stopped(self._stop[0], self._stop[2])

    def check_grace(self) -> None:
        if self._stop and self.now() - self._stop[1] >= _grace.get().value:
            raise Stopped(self._stop[0], self._stop[2])

    def idle(self, seconds: float) -> None:
        """Sleep with nothing to finish: a stop signal ends it at once."""
        self._wait(self.event(), seconds, self.check_stop)

    def pause(self, seconds: float) -> None:
        """Sleep in the middle of work, which may go on for its grace after a stop signal."""
        self.wait(self.event(), seconds)

    def wait(self, event: Event, seconds: float) -> bool:
        return self._wait(event, seconds, self.check_grace)

    def _wait(self, event: Event, seconds: float, check: Callable[[], None]) -> bool:
        deadline = self.now() + seconds
        while not event.wait(max(0, min(TICK, deadline - self.now()))):
            check()
            if self.now() >= deadline:
                return False
        return True

    def each(self, work: Callable[[T], R], items: Iterable[T], at_once: int = 8) -> list[R]:
        """Do `work` for all items, a few at a time, and give the results in order. The first error is raised."""
        waiting, results = list(enumerate(items)), dict[int, R]()

        def drain() -> None:
            while True:
                try:
                    place, item = waiting.pop()
                except IndexError:
                    return
                results[place] = work(item)

        try:
            for task in [Task(self, drain) for _ in range(min(at_once, len(waiting)))]:
                task.result()
        finally:
            waiting.clear()
        return [results[place] for place in sorted(results)]


class Task(Generic[T]):
    """Work in the background, which the caller can give up on."""

    def __init__(self, clock: Clock, work: Callable[[], T]) -> None:
        self._clock = clock
        self._done = clock.event()
        self._error: Exception | None = None
        context = contextvars.copy_context()
        clock.spawn(lambda: context.run(self._run, work))

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except Exception as error:
            self._error = error
        self._done.set()

    def result(self, timeout: float = float("inf")) -> T:
        if not self._clock.wait(self._done, timeout):
            raise TimeoutError(f"no answer in {timeout:.0f} s")
        if self._error:
            raise self._error
        return self._value
