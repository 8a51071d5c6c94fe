"""Objects with conditional writes: all that the runner asks of storage."""

from typing import NamedTuple, Protocol

from runner.outcome import RunError
from runner.store.location import Location

# As a precondition: there must be no such object.
ABSENT = "0"


class Entry(NamedTuple):
    name: str
    generation: str
    size: int


class Stored(NamedTuple):
    data: bytes
    generation: str


class Page(NamedTuple):
    entries: list[Entry]
    next_token: str | None = None


class Conflict(Exception):
    """The object is not at the generation that the call required."""


class Unavailable(RunError):
    """The call may succeed if it is repeated, and may already have taken effect."""


class MissingFolder(RunError):
    pass


class MissingBucket(RunError):
    pass


class Backend(Protocol):
    """One try at each call. Names are relative to `location`. Generations are unique but have no order."""

    location: Location
    # The least time between two writes to one name.
    write_interval: float

    def read(self, name: str) -> Stored | None: ...

    def write(self, name: str, data: bytes, if_generation: str | None) -> str: ...

    def delete(self, name: str, if_generation: str) -> None:
        """An object that is already gone counts as deleted."""

    def page(self, prefix: str, token: str | None, size: int, recursive: bool) -> Page:
        """Entries in name order. A missing bucket or folder is an error, never an empty page."""


class Nowhere:
    """Stands in for the store of a run that has none: it takes every write, and remembers nothing."""

    location = Location(None, "")
    write_interval = 0.0

    def read(self, name: str) -> Stored | None:
        return None

    def write(self, name: str, data: bytes, if_generation: str | None) -> str:
        return "1"

    def delete(self, name: str, if_generation: str) -> None:
        pass

    def page(self, prefix: str, token: str | None, size: int, recursive: bool) -> Page:
        return Page([])
