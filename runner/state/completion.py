"""The note that a request is complete, written before its triggers are deleted."""

import re
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from runner.logs import Log
from runner.project.plan import NodeResult
from runner.state.request import Request
from runner.store import Store
from runner.store.base import ABSENT, Entry
from runner.store.documents import OwnedDocument, load


class Completion(msgspec.Struct, frozen=True):
    run_id: str
    # A digest of the code and settings that it was built with.
    setup: str = msgspec.field(name="recipe")
    triggers: list[Entry]
    statuses: dict[str, str]
    # The triggers that came with those, and were set aside for a build of their own.
    set_aside: list[Entry] = msgspec.field(default_factory=list, name="backlog")
    request: Request | None = None
    # It served triggers that had been set aside, and so left out the full refresh.
    kept_rows: bool = msgspec.field(default=False, name="followed_another")
    was_refresh: bool = True
    # For each marker that another job wrote, by its own token: those of the requests that it announced.
    announcements: dict[str, list[str]] = {}

    @property
    def reused_nodes(self) -> dict[str, NodeResult]:
        return {node: {"status": status, "reused_from": self.run_id} for node, status in self.statuses.items()}


class CompletionNote:
    """With no folder, nothing could ever look for the note, and none is kept."""

    def __init__(self, store: Store, folder: str | None, owner: str, secrets: Mapping[str, str], log: Log) -> None:
        self._document = OwnedDocument(store if folder else store.nowhere(), f"{folder}/complete.json", owner, ABSENT)
        # A trigger's name must come back whole, so a secret in it is stored as its variable's name.
        self._secrets = {f"\0{name}\0": value for name, value in secrets.items()}
        self._log = log

    def load(self, will_save: bool = False) -> Completion | None:
        """With `will_save`, the next `save` fails if another run writes the note first."""
        store, name = self._document.store, self._document.name
        found = load(store, name, Completion)
        if found.damaged:
            self._log.warning("resume", f"{store.uri(name)} is damaged, so it does not count as success.")
        if will_save:
            self._document.follow(found.generation)
        return found.body and _respelled(found.body, self._secrets)

    def save(self, completion: Completion) -> None:
        self._document.save(_respelled(completion, {value: name for name, value in self._secrets.items()}))


def _respelled(completion: Completion, spellings: Mapping[str, str]) -> Completion:
    if not spellings:
        return completion
    pattern = re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))))

    def respell(entries: list[Entry]) -> list[Entry]:
        return [entry._replace(name=pattern.sub(lambda found: spellings[found[0]], entry.name)) for entry in entries]

    return replace(completion, triggers=respell(completion.triggers), set_aside=respell(completion.set_aside))
