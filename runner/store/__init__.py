"""Storage as the supervisor uses it: retried, paced, and never waited on for too long."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from runner.clock import Clock, Task
from runner.store.base import ABSENT, Backend, Conflict, Entry, MissingFolder, Nowhere, Stored, Unavailable
from runner.store.location import Location

T = TypeVar("T")

_SLOWEST_BYTES_PER_SECOND = 500_000


def backend_for(location: Location) -> Backend:
    if location.bucket:
        from runner.store.gcs import CloudStorage

        return CloudStorage(location)
    from runner.store.local import LocalFolder

    return LocalFolder(location)


@dataclass(frozen=True)
class Store:
    backend: Backend
    clock: Clock
    # How long a call is repeated, and how long one try may take.
    patience: float = 30
    timeout: float = 15
    _written_at: dict[str, float] = field(default_factory=dict)

    @property
    def remembers(self) -> bool:
        return not isinstance(self.backend, Nowhere)

    def nowhere(self) -> "Store":
        return Store(Nowhere(), self.clock)

    def uri(self, name: str = "") -> str:
        return f"{self.backend.location}{name}"

    def read(self, name: str) -> Stored | None:
        return self._call(name, lambda: self.backend.read(name))

    def find(self, name: str) -> Entry | None:
        """Without reading the object. A listing also tells a missing bucket or folder from a missing object."""
        first = next(self.list(name, page_size=1, recursive=False), None)
        return first if first and first.name == name else None

    def generation_of(self, name: str) -> str:
        with contextlib.suppress(MissingFolder):
            if found := self.find(name):
                return found.generation
        return ABSENT

    def write(self, name: str, data: bytes, if_generation: str | None) -> str:
        """Only a run's own files, which no other run writes, go without a generation.

        A Conflict may come from this very write, when its first reply was lost: see `OwnedDocument`.
        """
        self.await_turn(name)
        try:
            return self._call(name, lambda: self.backend.write(name, data, if_generation), len(data))
        finally:
            self._written_at[name] = self.clock.now()

    def await_turn(self, name: str) -> None:
        if name in self._written_at:
            self.clock.pause(self._written_at[name] + self.backend.write_interval - self.clock.now())

    def delete_if_unchanged(self, name: str, generation: str) -> None:
        with contextlib.suppress(Conflict):
            self._call(name, lambda: self.backend.delete(name, generation))

    def list(self, prefix: str, page_size: int = 1000, recursive: bool = True) -> Iterator[Entry]:
        token = None

        while True:
            page = self._call(prefix, functools.partial(self.backend.page, prefix, token, page_size, recursive))
            yield from page.entries
            if not (token := page.next_token):
                return

    def list_own(self, prefix: str, page_size: int = 1000) -> Iterator[Entry]:
        """For what runs have written. A local store is made by its first write, and is empty until then."""
        with contextlib.suppress(MissingFolder):
            yield from self.list(prefix, page_size)

    def _call(self, name: str, call: Callable[[], T], size: int = 0) -> T:
        deadline = self.clock.now() + self.patience
        backoff = 0.25
        while True:
            self.clock.check_grace()
            try:
                return Task(self.clock, call).result(self.timeout + size / _SLOWEST_BYTES_PER_SECOND)
            except TimeoutError as error:
                trouble = Unavailable(f"Could not reach {self.uri(name)}: {error}.")
            except Unavailable as error:
                trouble = error
            if self.clock.now() + backoff > deadline:
                raise trouble
            self.clock.pause(backoff)
            backoff = min(backoff * 2, 4)
