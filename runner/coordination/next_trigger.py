"""Writing the marker that starts the next job."""

import contextlib

from runner.coordination.trigger import find
from runner.location import Location
from runner.markers import sign_of_data
from runner.outcome import RunError
from runner.store import Store
from runner.store.base import ABSENT, Conflict

_MOST_TRIES = 5


class NextTrigger:
    """`folder` is the one that `location.split()` gives."""

    def __init__(self, location: Location, folder: Store) -> None:
        self._location = location
        self._folder = folder
        self._name = location.split()[1]

    def look(self) -> str:
        """The generation of the marker that is there, which may be replaced."""
        found = find(self._folder, self._name)
        # Nothing shows that a job takes this very name for its trigger, so the stricter rule holds.
        if found and (sign := sign_of_data(found.name, found.size, is_named_exactly=False)):
            raise RunError(
                f"{self._location} (DBT_RUNNER_NEXT_TRIGGER) exists and looks like data: {sign}. It was left as it "
                "is. Give the marker another name, or move that object."
            )
        return found.generation if found else ABSENT

    def write(self) -> None:
        """A pending marker is replaced: a job that is building for it may delete only the generation that it saw."""
        before = self.look()
        for _ in range(_MOST_TRIES):
            with contextlib.suppress(Conflict):
                self._folder.write(self._name, b"", before)
                return
            # Any marker that came after the build will do, and it may be our own, from a write whose reply was lost.
            if (now := self.look()) not in (before, ABSENT):
                return
            before = now
        raise RunError(f"Could not write {self._location} (DBT_RUNNER_NEXT_TRIGGER) in {_MOST_TRIES} tries.")
