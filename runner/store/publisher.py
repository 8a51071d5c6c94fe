"""Keeps a stored document current from the background, so that a build never waits on storage."""

from collections.abc import Callable
from dataclasses import dataclass

from runner.clock import Grace, allowing
from runner.store.base import Unavailable
from runner.store.documents import OwnedDocument

_FLUSH_SECONDS = 40
_RETRY_SECONDS = 0.25


@dataclass
class Publisher:
    """Changes that come faster than storage takes writes are saved together.

    With `every`, the document is also written when nothing has changed. `on_saved` is told the monotonic and
    the wall time at which each successful write began. `rest` spaces out writes that no one is waiting for, so
    that one which is waited for seldom has to queue behind them.
    """

    document: OwnedDocument
    snapshot: Callable[[], object]
    every: float | None = None
    on_saved: Callable[[float, float], None] = lambda *_: None
    rest: float = 0

    def __post_init__(self) -> None:
        self._clock = self.document.store.clock
        self._wake = self._clock.event()
        self._settled = self._clock.event()
        self._awaited = self._clock.event()
        self._version = self._saved_version = 0
        self._closed = False
        self._fatal: Exception | None = None
        self._trouble: Exception | None = None
        self._clock.spawn(self._publish)

    def changed(self) -> None:
        self._version += 1
        self._wake.set()

    def check(self) -> None:
        if self._fatal:
            raise self._fatal

    def flush(self) -> None:
        """Return once the present state is in storage."""
        self.changed()
        self.settle()

    def settle(self) -> None:
        """Return once every change announced so far is in storage."""
        wanted, deadline = self._version, self._clock.now() + _FLUSH_SECONDS
        self._awaited.set()
        while True:
            self._settled.clear()
            self.check()
            if self._saved_version >= wanted:
                return
            if not self._clock.wait(self._settled, deadline - self._clock.now()):
                uri = self.document.store.uri(self.document.name)
                raise self._trouble or Unavailable(f"Could not write {uri}: no answer.")

    def finish(self) -> None:
        try:
            self.settle()
        finally:
            self.close()

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    # Whoever waits for a write gives up by their own grace.
    @allowing(Grace.FAREWELL)
    def _publish(self) -> None:
        while not self._closed and not self._fatal:
            woken = self._wake.wait(self.every or 3600)
            self._wake.clear()
            due = self._saved_version < self._version or (self.every and not woken)
            while due and not self._closed and not self._fatal and not self._try_to_save():
                self._clock.event().wait(_RETRY_SECONDS)
            self._settled.set()
            if self.rest:
                self._awaited.wait(self.rest)

    def _try_to_save(self) -> bool:
        try:
            self.document.store.await_turn(self.document.name)
            if self._closed:
                return False
            version, began = self._version, (self._clock.now(), self._clock.wall())
            self.document.save(self.snapshot())
        except Unavailable as trouble:
            self._trouble = trouble
        except Exception as fatal:
            self._fatal = fatal
        else:
            self.on_saved(*began)
            self._saved_version = version
            return True
        return False
