"""Finding, copying and consuming triggers."""

import base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypedDict

from runner.outcome import Refused
from runner.records import trigger_token
from runner.settings.triggers import TriggerSet, is_exact, matches
from runner.store import Store
from runner.store.base import Entry
from runner.store.location import Location
from runner.store.markers import may_list_tokens, sign_of_data, tokens_in

MOST_TRIGGERS = 100_000


class TriggerCopy(TypedDict):
    uri: str
    generation: str
    # In base64. None for a trigger that has been replaced, and so will not be deleted.
    content: str | None


class TriggerCopies(TypedDict):
    triggers: list[TriggerCopy]


def find(folder: Store, name: str) -> Entry | None:
    # A listing tells a missing bucket from a missing object, which a read does not.
    first = next(folder.list(name, page_size=1), None)
    return first if first and first.name == name else None


def announced_by(folder: Store, entry: Entry) -> list[str]:
    """The tokens in a marker that another job wrote. If it has been replaced since, the new one has them too."""
    stored = folder.read(entry.name) if may_list_tokens(entry.size) else None
    return tokens_in(stored.data) if stored else []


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
        found = {}

        def read(entry: Entry) -> None:
            folder, name = self._place_of(entry)
            if tokens := announced_by(folder, entry._replace(name=name)):
                found[self.token(entry)] = tokens

        self._for_each(read, (entry for entry in entries if may_list_tokens(entry.size)))
        return found

    def token(self, entry: Entry) -> str:
        return trigger_token(self.uri(entry), entry.generation)

    def copies(self, entries: Sequence[Entry]) -> TriggerCopies:
        contents: dict[Entry, str | None] = {entry: None if entry.size else "" for entry in entries}

        def fetch(entry: Entry) -> None:
            folder, name = self._place_of(entry)
            stored = folder.read(name)
            if stored and stored.generation == entry.generation:
                contents[entry] = base64.b64encode(stored.data).decode()

        self._for_each(fetch, (entry for entry in entries if entry.size))
        return {
            "triggers": [TriggerCopy(uri=self.uri(e), generation=e.generation, content=contents[e]) for e in entries]
        }

    def consume(self, entries: Iterable[Entry]) -> None:
        def delete(entry: Entry) -> None:
            folder, name = self._place_of(entry)
            folder.delete_if_unchanged(name, entry.generation)

        self._for_each(delete, entries)

    def _for_each(self, work: Callable[[Entry], None], entries: Iterable[Entry]) -> None:
        if folder := next(iter(self._folders.values()), None):
            folder.clock.each(work, entries)

    def _place_of(self, entry: Entry) -> tuple[Store, str]:
        uri = self.uri(entry)
        folder = next(folder for folder in self._folders.values() if uri.startswith(folder.uri()))
        return folder, uri.removeprefix(folder.uri())

    def _list(self, trigger: Location) -> Iterator[Entry]:
        folder, name = self._folders[trigger], trigger.split()[1]
        listed: Iterable[Entry]
        if is_exact(trigger):
            listed = filter(None, [find(folder, name)])
        else:
            listed = folder.list(name.partition("*")[0], recursive=not name or "**" in name or "/" in name)
        for entry in listed:
            if not matches(trigger, uri := folder.uri(entry.name), self._own_store):
                continue
            sign = sign_of_data(entry.name, entry.size, is_named_exactly=is_exact(trigger))
            if sign and not announced_by(folder, entry):
                if may_list_tokens(entry.size) and not find(folder, entry.name):
                    continue  # Another run has just consumed it.
                raise Refused(
                    f"DBT_RUNNER_TRIGGER={str(trigger)!r} matches {uri}, which looks like data: {sign}. Triggers are "
                    "deleted, so match only markers: empty objects, or small ones named like _READY or *.done."
                )
            yield entry._replace(name=uri.removeprefix(self._root))
