"""A node, as reuse sees it: what the project says of it, and what it rendered to in this run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from runner.records import Batch, Recipe, digest
from runner.sql import Name

Shape = Literal["table", "view", "incremental", "routine", "test", "unit_test"]


def key_of(name: Name, is_routine: bool = False) -> str:
    """A name can hold a secret, so the ledger knows only its digest."""
    return digest([*name, "()"] if is_routine else name)[:16]


def label_of(name: Name) -> str:
    return ".".join(name[-2:])


@dataclass(frozen=True)
class Blueprint:
    unique_id: str
    shape: Shape
    # What it writes. For a test, the table in whose record its pass is kept.
    table: Name
    # What it refs and its sources, through ephemeral models.
    declared: Sequence[Name]
    # The nearest ancestors that have records.
    parents: Sequence[str]
    recipe: Recipe
    # A digest of all that executes besides the SQL: its config, docs, a seed's bytes, the versions.
    setting: str
    never: str | None = None
    # It can read and write anything, as a Python model can.
    is_opaque: bool = False
    reads_clock: bool = False
    stands_for: float = 0
    # No build of it begins with what the last one left.
    starts_afresh: bool = False

    @property
    def is_test(self) -> bool:
        return self.shape in ("test", "unit_test")

    @property
    def key(self) -> str:
        return key_of(self.table, self.shape == "routine")


@dataclass(frozen=True)
class Rendering:
    # With its header.
    sql: str = ""
    hooks: Sequence[str] = ()
    # False when a hook's Jinja needs the warehouse to say what it will do.
    are_hooks_known: bool = True
    # Pieces of SQL in its config, such as `incremental_predicates`, each as a query.
    expressions: Sequence[str] = ()
    # What its Jinja has asked the warehouse.
    queries: Sequence[str] = ()
    # It reads its own table in a way that its SQL does not show.
    reads_itself: bool = False
    is_refresh: bool = False
    backfill: str = ""
    window: Sequence[Batch] = ()
    has_read_triggers: bool = False
