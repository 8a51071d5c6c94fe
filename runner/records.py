"""The ledger's records, which the worker decides by and the supervisor stores. They hold digests, and no names."""

import hashlib
import json
from typing import ClassVar, Literal

import msgspec

# The start and end of a microbatch batch, as ISO times.
Batch = tuple[str, str]
# For each trigger setting, or for the callers that have no trigger: a token for each thing to be served.
Tokens = dict[str, list[str]]
CALLERS = "callers"
# The first letter of a token that stands for an earlier job's request. Unlike an upload, that can come twice.
ANNOUNCED = "r"
# That of a token which only says that tables were built again for such a request.
REBUILT = "n"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def trigger_token(uri: str, generation: str) -> str:
    return digest([uri, generation])[:16]


def request_token(*parts: object) -> str:
    return ANNOUNCED + digest(parts)[:15]


class Recipe(msgspec.Struct, frozen=True):
    """What is known of a node without compiling it, in the parts that `state:modified` can ask about."""

    body: str
    configs: str
    relation: str
    macros: str
    persisted_descriptions: str
    contract: str
    # The project's own vars, the target, and --empty or --sample.
    values: str
    # The vars and variables that the run was given.
    given: str = ""

    def has_code_of(self, other: "Recipe") -> bool:
        """Whatever vars and variables their runs were given."""
        return msgspec.structs.replace(self, given=other.given) == other

    @property
    def spelled(self) -> str:
        """Stored digests are made from this text, so it must not follow a change of the class."""
        fields = "body", "configs", "relation", "macros", "persisted_descriptions", "contract", "values", "given"
        return f"Recipe({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"


class Built(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One build of a table, or one pass of a test."""

    recipe: Recipe
    # Empty when nothing shows that the same statement on the same inputs would give the same again.
    statement: str = ""
    # The stamp of each table, view and routine that it read, by its key.
    inputs: dict[str, str] = {}
    # For each source, in a run whose steps may have loaded it: a digest of its rows and of those steps.
    loads: dict[str, str] = {}
    # For a view or a unit test, which need only this much of their inputs.
    input_columns: str = ""
    stamp: str = ""
    # For a model that reads itself: this build left its rows as they were.
    is_settled: bool = False
    # A full refresh, or a backfill's window.
    mode: str = ""
    # The calendar day, for a node that reads the clock.
    day: str = ""
    # It changes whenever the node is built as modified, so that `state:modified+` can find what has not followed.
    revision: str = ""
    parent_revisions: str = ""
    request: str = ""
    attempt: int = 0
    run_id: str = ""
    at: float = 0
    seconds: float = 0
    bytes_billed: int = 0
    has_warned: bool = False
    # It is a backfill, a sample or a stand-in.
    is_one_off: bool = False
    # Its code or its inputs were new to it then, so its own job has yet to build it with them.
    is_behind: bool = False


class Append(msgspec.Struct, frozen=True):
    """The latest statement that added rows to a blind append's table."""

    tokens: Tokens
    state: Literal["begun", "failed", "landed"]
    rows_before: int | None
    content_before: str
    replaces: bool


class Appends(msgspec.Struct, frozen=True, omit_defaults=True):
    # For each token that it has served: whether its rows are known to be there still.
    served: dict[str, dict[str, bool]] = {}
    rows: int | None = None
    latest: Append | None = None
    # Its rows have depended on the list of triggers, so a full refresh does not bring them back.
    reads_triggers: bool = False


class Batches(msgspec.Struct, frozen=True):
    window: list[Batch]
    # Once its table exists dbt looks only at recent batches, so one that failed would stay missing for good.
    owed: list[Batch]


class TableRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    built: Built | None = None
    # A build has begun and not ended well.
    is_dirty: bool = False
    appends: Appends | None = None
    batches: Batches | None = None
    # An earlier record was damaged, and what it owed is not known.
    is_damaged: bool = False
    # The runner made it unasked, as a sample or a stand-in. Its first real build must start from nothing.
    is_sample: bool = False
    # That was at a boundary, for a job's own run, and such jobs may read it until then.
    is_stand_in: bool = False

    def is_still_sample(self, stamp: str) -> bool:
        """If something else has written it since, its rows may be real. A build that was killed left no stamp."""
        return self.is_sample and (self.built.stamp == stamp if self.built and self.built.stamp else self.is_dirty)


class Record(msgspec.Struct, frozen=True):
    FORMAT: ClassVar[int] = 2

    table: TableRecord = TableRecord()
    # The tests that passed, by a digest of their ids. Under "failed", the latest build of the table to fail one.
    tests: dict[str, Built] = {}
