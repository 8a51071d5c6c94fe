"""The JSON documents in the store. Each has a type, and a field that the type does not know is passed over."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from runner.outcome import Refused, RunError
from runner.records import digest
from runner.store import Store
from runner.store.base import ABSENT, Conflict, Unavailable

T = TypeVar("T")

# A document is written as `FORMAT`, unless its type has a `FORMAT` of its own.
FORMAT, NEWEST_FORMAT = 1, 2


class Envelope(msgspec.Struct, frozen=True, omit_defaults=True):
    """The fields that stand beside a document's own."""

    format: int
    checksum: str | None = None
    # For an `OwnedDocument`: who wrote it, and which of that owner's writes this is.
    owner: str | None = None
    write: int = 0


@dataclass(frozen=True)
class Document(Generic[T]):
    """`body` is None when the document is absent or damaged."""

    body: T | None
    generation: str
    envelope: Envelope = Envelope(FORMAT)  # noqa: RUF009

    @property
    def damaged(self) -> bool:
        return self.body is None and self.generation != ABSENT


def _encode(body: object, owner: str | None = None, write: int = 0) -> bytes:
    envelope = Envelope(getattr(body, "FORMAT", FORMAT), owner=owner, write=write)
    fields: dict[str, Any] = msgspec.to_builtins(envelope) | msgspec.to_builtins(body)
    return json.dumps(fields | {"checksum": digest(fields)}).encode()


def load(store: Store, name: str, kind: type[T]) -> Document[T]:
    if (stored := store.read(name)) is None:
        return Document(None, ABSENT)
    try:
        fields = json.loads(stored.data)
        envelope = msgspec.convert(fields, Envelope)
        fields.pop("checksum", None)
        is_intact = envelope.checksum == digest(fields)
        # A format number that fails its own checksum is damage, not a message from the future.
        if envelope.format > NEWEST_FORMAT and (is_intact or envelope.checksum is None):
            raise Refused(
                f"{store.uri(name)} has format {envelope.format}, from a newer dbt-runner; this one reads format "
                f"{NEWEST_FORMAT}. Upgrade this job, or give it another DBT_RUNNER_STORE."
            )
        if is_intact:
            return Document(msgspec.convert(fields, kind), stored.generation, envelope)
    except (ValueError, RecursionError, msgspec.ValidationError):
        pass
    return Document(None, stored.generation)


def load_all(store: Store, names: Iterable[str], kind: type[T]) -> dict[str, T]:
    """In the same order, without those that are damaged or gone."""
    found = store.clock.each(lambda name: (name, load(store, name, kind).body), names)
    return {name: body for name, body in found if body is not None}


def save(store: Store, name: str, body: object, if_generation: str | None) -> None:
    store.write(name, _encode(body), if_generation)


class TakenOver(RunError):
    """Another run has written a document that this one owned."""


@dataclass
class OwnedDocument:
    """A document with one writer at a time. Each write requires that no one else has written since."""

    store: Store
    name: str
    _owner: str
    _generation: str
    _writes: int = 0

    def follow(self, generation: str) -> None:
        """Carry on from another run's write, once that has been read and allowed for."""
        self._generation = generation

    def save(self, body: object) -> None:
        self._writes += 1
        data = _encode(body, self._owner, self._writes)
        while True:
            try:
                self._generation = self.store.write(self.name, data, self._generation)
                return
            except (Conflict, Unavailable) as trouble:
                # Either may come from a write of our own that landed though its reply was lost.
                found = load(self.store, self.name, Envelope)
                is_ours = found.envelope.owner == self._owner
                if is_ours:
                    self._generation = found.generation
                if is_ours and found.envelope.write == self._writes:
                    return
                if isinstance(trouble, Unavailable):
                    raise
                if not is_ours:
                    raise TakenOver(f"Lost the lock: another run wrote {self.store.uri(self.name)}.") from None
