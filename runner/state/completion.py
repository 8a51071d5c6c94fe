"""The note that a request is complete, written before its next markers are, and before its triggers are deleted."""

from collections.abc import Callable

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
    # None in a note that does not say.
    was_refresh: bool | None = None
    # For each marker that another job wrote, by its own token: those of the requests that it announced.
    announcements: dict[str, list[str]] = {}
    # The latest requests of other jobs that this build or an earlier one has served.
    heard: list[str] = []
    # The requests that its next markers announce.
    announces: list[str] = []

    @property
    def reused_nodes(self) -> dict[str, NodeResult]:
        return {node: {"status": status, "reused_from": self.run_id} for node, status in self.statuses.items()}


class CompletionNote:
    """With no folder, nothing could ever look for the note, and none is kept."""

    def __init__(self, store: Store, folder: str | None, owner: str, log: Log) -> None:
        self._document = OwnedDocument(store if folder else store.nowhere(), f"{folder}/complete.json", owner, ABSENT)
        self._log = log

    def load(self, will_save: bool = False) -> Completion | None:
        """With `will_save`, the next `save` fails if another run writes the note first."""
        store, name = self._document.store, self._document.name
        found = load(store, name, Completion)
        if found.damaged:
            self._log.warning("resume", f"{store.uri(name)} is damaged, so it does not count as success.")
        if will_save:
            self._document.follow(found.generation)
        return found.body and _respelled(found.body, self._log.mask.unseal)

    def save(self, completion: Completion) -> None:
        self._document.save(_respelled(completion, self._log.mask.seal))


def _respelled(completion: Completion, spell: Callable[[str], str]) -> Completion:
    triggers, set_aside = (
        [entry._replace(name=spell(entry.name)) for entry in entries]
        for entries in (completion.triggers, completion.set_aside)
    )
    return replace(completion, triggers=triggers, set_aside=set_aside)
