"""Finding, copying and consuming a job's triggers, and writing the marker that starts the next job."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from runner.outcome import Refused, RunError
from runner.records import trigger_token
from runner.settings.triggers import TriggerSet, is_exact, matches
from runner.store import Store
from runner.store.base import ABSENT, Conflict, Entry
from runner.store.location import Location
from runner.store.markers import marker_for, may_list_tokens, sign_of_data, tokens_in

T = TypeVar("T")
MOST_TRIGGERS = 100_000
_MOST_TRIES = 5


def announced_by(folder: Store, entry: Entry) -> list[str]:
    """The tokens in a marker that another job wrote. If it has been replaced since, the new one has them too."""
    stored = folder.read(entry.name) if may_list_tokens(entry.size) else None
    return tokens_in(stored.data) if stored else []


def _content(folder: Store, entry: Entry) -> bytes | None:
    stored = folder.read(entry.name)
    return stored.data if stored and stored.generation == entry.generation else None


class Triggers:
    """With no `wanted`, the job builds whenever it is started: nothing is ever pending, and nothing is missing."""

    def __init__(
        self, wanted: TriggerSet | None, open_folder: Callable[[Location], Store], own_store: Location | None
    ) -> None:
        self._folders = {each: open_folder(each.split()[0]) for each in (wanted.locations if wanted else ())}
        self._own_store = own_store
        # An entry is named within its folder. Several triggers share none, so there its name is its whole address.
        self._root = next(iter(self._folders.values())).uri() if len(self._folders) == 1 else ""

    def uri(self, entry: Entry) -> str:
        return self._root + entry.name

    def uris(self, entries: Sequence[Entry]) -> list[str]:
        return [self.uri(entry) for entry in entries]

    def pending(self) -> list[Entry]:
        """In name order. An object that two triggers match is listed once."""
        found: dict[str, Entry] = {}
        for entry in (entry for trigger in self._folders for entry in self._list(trigger)):
            found[entry.name] = entry
            if len(found) > MOST_TRIGGERS:
                raise Refused(
                    f"More than {MOST_TRIGGERS:,} objects match DBT_RUNNER_TRIGGER, and one run serves at most that "
                    "many. Move the newest aside, and move them back once the others are served."
                )
        return sorted(found.values())

    def missing(self, entries: Sequence[Entry]) -> list[Location]:
        uris = self.uris(entries)
        return [each for each in self._folders if not any(matches(each, uri, self._own_store) for uri in uris)]

    def announcements(self, entries: Sequence[Entry]) -> dict[str, list[str]]:
        """For each marker that another job wrote, by its own token: those of the requests that it announces."""
        markers = [entry for entry in entries if may_list_tokens(entry.size)]
        return {self.token(entry): tokens for entry, tokens in self._for_each(announced_by, markers).items() if tokens}

    def token(self, entry: Entry) -> str:
        return trigger_token(self.uri(entry), entry.generation)

    def contents(self, entries: Sequence[Entry]) -> dict[Entry, bytes | None]:
        """None for a trigger that has been replaced, and so will not be deleted."""
        return dict.fromkeys(entries, b"") | self._for_each(_content, [entry for entry in entries if entry.size])

    def consume(self, entries: Sequence[Entry]) -> None:
        self._for_each(lambda folder, entry: folder.delete_if_unchanged(entry.name, entry.generation), entries)

    def _for_each(self, work: Callable[[Store, Entry], T], entries: Sequence[Entry]) -> dict[Entry, T]:
        """`work` is given each entry's folder, and the entry as it is named there."""
        folders = list(self._folders.values())

        def in_its_folder(entry: Entry) -> tuple[Entry, T]:
            uri = self.uri(entry)
            folder = next(folder for folder in folders if uri.startswith(folder.uri()))
            return entry, work(folder, entry._replace(name=uri.removeprefix(folder.uri())))

        return dict(folders[0].clock.each(in_its_folder, entries)) if folders else {}

    def _list(self, trigger: Location) -> Iterator[Entry]:
        folder, name = self._folders[trigger], trigger.split()[1]
        listed: Iterable[Entry]
        if is_exact(trigger):
            listed = filter(None, [folder.find(name)])
        else:
            listed = folder.list(name.partition("*")[0], recursive=not name or "**" in name or "/" in name)
        for entry in listed:
            if not matches(trigger, uri := folder.uri(entry.name), self._own_store):
                continue
            sign = sign_of_data(entry.name, entry.size, is_named_exactly=is_exact(trigger))
            if sign and not announced_by(folder, entry):
                if may_list_tokens(entry.size) and not folder.find(entry.name):
                    continue  # Another run has just consumed it.
                raise Refused(
                    f"DBT_RUNNER_TRIGGER={str(trigger)!r} matches {uri}, which looks like data: {sign}. Triggers are "
                    "deleted, so match only markers: empty objects, or small ones named like _READY or *.done."
                )
            yield entry._replace(name=uri.removeprefix(self._root))


class NextTrigger:
    def __init__(self, location: Location, open_folder: Callable[[Location], Store]) -> None:
        folder, self._name = location.split()
        self._location, self._folder = location, open_folder(folder)

    def look(self) -> tuple[str, list[str]]:
        """The generation of the marker that is there, which may be replaced, and the tokens that it stands for."""
        if not (found := self._folder.find(self._name)):
            return ABSENT, []
        if tokens := announced_by(self._folder, found):
            return found.generation, tokens
        if (sign := sign_of_data(found.name, found.size, is_named_exactly=True)) and self._folder.find(self._name):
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
