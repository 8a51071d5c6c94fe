"""A node, as reuse sees it: what the project says of it, and what it rendered to in this run."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

from runner.project.reasons import Why
from runner.records import Batch, digest
from runner.sql import Name

START, END, BEFORE, AFTER = "on-run-start", "on-run-end", "before", "after"
Shape = Literal["table", "view", "incremental", "routine", "test", "unit_test"]


def key_of(name: Name, is_routine: bool = False) -> str:
    """A name can hold a secret, so the ledger knows only its digest."""
    return digest([*name, "()"] if is_routine else name)[:16]


def covers(name: Name, table: Name) -> bool:
    """It is that table's, or a wildcard with that shard."""
    return name == table or (name[:-1] == table[:-1] and name[-1][-1:] == "*" and table[-1].startswith(name[-1][:-1]))


def label_of(name: Name) -> str:
    return ".".join(name[-2:])


class Relation(NamedTuple):
    """A table or a routine, which may share a name."""

    name: Name
    is_routine: bool = False

    @property
    def key(self) -> str:
        return key_of(self.name, self.is_routine)


@dataclass(frozen=True)
class Templates:
    """A node's Jinja, as it was written."""

    sql: str = ""
    python: str = ""
    header: str = ""
    pre_hooks: Sequence[str] = ()
    post_hooks: Sequence[str] = ()
    # The names of the macros that dbt calls for its config.
    materialization: str = ""

    @property
    def around(self) -> list[str]:
        return [each for each in (*self.pre_hooks, *self.post_hooks, self.header) if each]

    @property
    def for_rows(self) -> str:
        """Its code, less the hooks that its `config()` holds."""
        hooks = filter(None, (*self.pre_hooks, *self.post_hooks))
        return functools.reduce(lambda code, hook: code.replace(hook, ""), hooks, self.sql or self.python)

    @property
    def all(self) -> list[str]:
        return [self.sql, *self.around] if self.sql else self.around


@dataclass(frozen=True)
class Hook:
    """One of the project's, or a step as a hook that does the same."""

    unique_id: str
    phase: str
    code: str


class Repeat(IntEnum):
    """Whether a second run on the same inputs is sure to add no row."""

    UNSAFE = 0
    # A post-hook moves its watermark, or empties the table that it takes its rows from.
    AFTER_HOOKS = 1
    SAFE = 2


@dataclass(frozen=True)
class Loading:
    """Where an incremental model or a snapshot puts its rows, and the key by which it merges them, if it does."""

    table: Name
    # The database and the schema that a short name leaves out.
    home: Name
    key: Sequence[str] = ()
    # Its hooks and the project's, less what Jinja prints.
    hooks: str = ""


@dataclass(frozen=True)
class NodeSpec:
    unique_id: str
    shape: Shape
    # What it writes. For a test, the table in whose record its pass is kept.
    table: Name
    # What it refs and its sources, through ephemeral models.
    declared: Sequence[Name]
    # The nearest ancestors that have records.
    parents: Sequence[str]
    # A digest of all that executes besides the SQL: its config, docs, a seed's bytes, the versions.
    setting: str
    never: Why | None = None
    # It can read and write anything, as a Python model can.
    is_opaque: bool = False
    # Its config gives its table descriptions, labels or indexes.
    has_fittings: bool = False
    stands_for: float = 0
    forbids_refresh: bool = False
    # It has a `target_schema`, which is the same under every target.
    has_fixed_dataset: bool = False
    # No build of it begins with what the last one left.
    starts_afresh: bool = False
    # Where a test keeps its failures.
    failures_table: Name | None = None

    @property
    def is_test(self) -> bool:
        return self.shape in ("test", "unit_test")

    @property
    def is_custom(self) -> bool:
        return self.never is Why.UNKNOWN_MATERIALIZATION and not self.is_test

    @property
    def may_pass_reads_on(self) -> bool:
        """To read it may be to read its inputs. A custom materialization may make a view or a function."""
        return self.shape in ("view", "routine") or self.is_custom

    @property
    def accumulates(self) -> bool:
        """Its table may keep rows from earlier builds."""
        return self.shape == "incremental" or self.is_custom

    @property
    def relation(self) -> Relation:
        return Relation(self.table, self.shape == "routine")

    @property
    def key(self) -> str:
        return self.relation.key


@dataclass(frozen=True)
class Compiled:
    # With its header.
    sql: str = ""
    # The statements of its hooks. Those of each post-hook stand under a digest of its template.
    pre_hooks: Sequence[str] = ()
    post_hooks: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # False when a hook's Jinja needs the warehouse to say what it will do.
    are_hooks_known: bool = True
    # Pieces of SQL in its config, such as `incremental_predicates`, each as a query, and the SQL of further batches.
    expressions: Sequence[str] = ()
    # What its Jinja has asked the warehouse.
    queries: Sequence[str] = ()
    # The first rows that each of them gave.
    answers: Mapping[str, Sequence[Sequence[str]]] = field(default_factory=dict)
    # It was rendered with no answers.
    is_rehearsed: bool = False
    # It reads its own table in a way that its SQL does not show.
    reads_itself: bool = False
    is_refresh: bool = False
    backfill: str = ""
    window: Sequence[Batch] = ()
    # False if some of its batches were not compiled.
    is_whole: bool = True
    # The table of an incremental model or a snapshot is about to be made anew.
    replaces: bool = False
    # A digest of its config, less its hooks.
    config: str = ""
    # The keys of its trace so far, those of its SQL without its hooks, and those of each post-hook.
    used: frozenset[str] = frozenset()
    used_by_sql: frozenset[str] = frozenset()
    used_by_hook: Mapping[str, frozenset[str]] = field(default_factory=dict)

    @property
    def hooks(self) -> list[str]:
        return [*self.pre_hooks, *(sql for hook in self.post_hooks.values() for sql in hook)]
