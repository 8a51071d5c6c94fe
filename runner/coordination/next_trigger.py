"""Writing the marker that starts the next job."""

import contextlib

from runner.coordination.trigger import announced_by, find
from runner.outcome import RunError
from runner.records import trigger_token
from runner.store import Store
from runner.store.base import ABSENT, Conflict
from runner.store.location import Location
from runner.store.markers import marker_for, sign_of_data

_MOST_TRIES = 5


class NextTrigger:
    """`folder` is the one that `location.split()` gives."""

    def __init__(self, location: Location, folder: Store) -> None:
        self._location = location
        self._folder = folder
        self._name = location.split()[1]

    def look(self) -> tuple[str, list[str]]:
        """The generation of the marker that is there, which may be replaced, and the tokens that it stands for."""
        if not (found := find(self._folder, self._name)):
            return ABSENT, []
        if tokens := announced_by(self._folder, found):
            return found.generation, tokens
        # Nothing shows that a job takes this very name for its trigger, so the stricter rule holds.
        if (sign := sign_of_data(found.name, found.size, is_named_exactly=False)) and find(self._folder, self._name):
            raise RunError(
                f"{self._location} (DBT_RUNNER_NEXT_TRIGGER) exists and looks like data: {sign}. It was left as it "
                "is. Give the marker another name, or move that object."
            )
        return found.generation, [trigger_token(str(self._location), found.generation)]

    def write(self, own: list[str]) -> None:
        """A pending marker is replaced: a job that is building for it may delete only the generation that it saw."""
        first, pending = self.look()
        generation = first
        for _ in range(_MOST_TRIES):
            with contextlib.suppress(Conflict):
                self._folder.write(self._name, marker_for([*(t for t in pending if t not in own), *own]), generation)
                return
            generation, pending = self.look()
            # The reply to our own write may have been lost.
            if generation != first and set(own) <= set(pending):
                return
        raise RunError(f"Could not write {self._location} (DBT_RUNNER_NEXT_TRIGGER) in {_MOST_TRIES} tries.")
