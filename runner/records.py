"""The ledger's records, which the worker decides by and the supervisor stores. They name no table or node."""

import hashlib
import json
from typing import ClassVar, Literal

import msgspec

# The start and end of a microbatch batch, as ISO times.
Batch = tuple[str, str]
# For each trigger setting, or for the callers that have no trigger: a token for each thing to be served.
Tokens = dict[str, list[str]]
CALLERS = "callers"
# In place of a trigger setting: the tokens for a marker and a request that it has announced.
MARKERS = "markers"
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
    """A node's code and all that its trace names, in the parts that `state:modified` can ask about."""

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


class Trace(msgspec.Struct, frozen=True):
    """The keys of the macros, vars and variables that a node used: as it was compiled, and from then on."""

    compiling: frozenset[str] = frozenset()
    running: frozenset[str] = frozenset()
    # A digest of what those of `running` stood for. The others have had their say in the compiled SQL.
    values: str = ""

    @property
    def keys(self) -> frozenset[str]:
        return self.compiling | self.running


class Values(msgspec.Struct, frozen=True):
    """Some of the vars, variables and steps of a run."""

    keys: frozenset[str]
    digest: str


class Uptake(msgspec.Struct, frozen=True):
    """What a table has taken up with certain values. Each job that gives it other values must do so too."""

    values: Values | None
    # As in `Built`.
    inputs: dict[str, str]
    stamp: str
    at: float


class Built(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One build of a table, or one pass of a test."""

    recipe: Recipe
    trace: Trace | None = None
    # A digest of its own SQL alone.
    sql: str = ""
    # Empty when nothing shows that the same statement on the same inputs would give the same again.
    statement: str = ""
    # The stamp of each table, view and routine that it read, by its key.
    inputs: dict[str, str] = {}
    # For a view or a unit test, which need only this much of their inputs.
    input_columns: str = ""
    stamp: str = ""
    # For a sample: a digest of its rows alone, which a new label or grant leaves as it was.
    content: str = ""
    # A digest of each description, label and index that it left on its table.
    fittings: frozenset[str] = frozenset()
    # An incremental model's table was made from nothing.
    is_anew: bool = False
    # For a model that reads itself: this build left its rows as they were.
    is_settled: bool = False
    # A full refresh, or a backfill's window.
    mode: str = ""
    # The calendar day, for a node that reads the clock.
    day: str = ""
    # It ranked an input's rows, so the next build may lack those that it has.
    ranks_input: bool = False
    # It changes whenever the node is built as modified or mended, so that what has not followed can be found.
    revision: str = ""
    parent_revisions: str = ""
    # For a table that may lag: a digest of those of all tables above it, and of which have failed.
    revisions_above: str = ""
    request: str = ""
    attempt: int = 0
    run_id: str = ""
    at: float = 0
    seconds: float = 0
    bytes_billed: int = 0
    has_warned: bool = False
    # A digest of the selection and vars of the job that built it. Empty for an override.
    job: str = ""
    # A digest of its run's target.
    target: str = ""
    # Digests of the paths of the file that holds the table, where its name does not tell.
    paths: tuple[str, ...] = ()
    # It is a backfill or a sample.
    is_one_off: bool = False
    # It was made with --empty or --sample, which can cost even an incremental model its rows.
    is_sampled: bool = False
    # All that reached it: through its own code, the tables above it, and what start hooks and steps wrote.
    values: Values | None = None
    # Those with which start hooks and steps wrote its own inputs.
    loaded_with: Values | None = None
    # The last build with each other set of values, oldest first.
    others: tuple[Uptake, ...] = ()
    # If a list of triggers shaped its rows: a digest of the trigger setting of their job.
    origin: str = ""


class Receipt(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The latest statement that was sent to add rows to an incremental model or a snapshot."""

    tokens: Tokens
    # Until it is `committed`, a transaction may take its rows back. It has `landed` if it has also changed a row.
    state: Literal["begun", "replied", "committed", "failed", "landed"]
    # The table just before it was sent.
    rows_before: int | None
    content_before: str
    replaces: bool
    request: str = ""
    attempt: int = 0
    # Digests of its SQL, and of the code and config that this came from.
    sql: str = ""
    code: str = ""
    # The keys of what its materialization used, and a digest of what they stood for.
    used: frozenset[str] = frozenset()
    values: str = ""
    inputs: dict[str, str] = {}
    # By which the warehouse can be asked how it ended.
    job: str = ""
    rows_affected: int | None = None
    # A digest of each post-hook that has finished.
    hooks: list[str] = []
    # For each post-hook that reads vars or variables: a digest of their values.
    hook_values: dict[str, str] = {}


class Appends(msgspec.Struct, frozen=True, omit_defaults=True):
    # For each token that it has served: whether its rows are known to be there still.
    served: dict[str, dict[str, bool]] = {}
    rows: int | None = None
    latest: Receipt | None = None
    # Its rows have depended on the list of triggers, so a full refresh does not bring them back.
    reads_triggers: bool = False
    # Earlier receipts whose rows landed and whose hooks did not finish.
    unfinished: list[Receipt] = []
    # For each caller that it has served: a digest of each variable that it read then.
    variables: dict[str, dict[str, str]] = {}


class Batches(msgspec.Struct, frozen=True, omit_defaults=True):
    window: list[Batch]
    # Once its table exists dbt looks only at recent batches, so one that failed would stay missing for good.
    owed: list[Batch]
    # The last batch of the latest window that was no backfill's.
    latest: Batch | None = None
    # The spans that it paid late, which its microbatch readers owe in turn, and those of its parents' that it knows of.
    late: dict[str, Batch] = {}
    heard: list[str] = []
    # When it began to pay each of `late`.
    paid_at: dict[str, float] = {}
    # For each of its parents' that is still on its way: since when each table in between has held it.
    passing: dict[str, dict[str, float]] = {}
    # Those of `owed` that an override asked for. They lapse with its request.
    one_off: list[Batch] = []
    # The spans that backfills have loaded since `latest`, which an outage does not owe.
    filled: list[Batch] = []
    # For each of its parents' `late`: what backfills have loaded of that since it arrived.
    taken: dict[str, list[Batch]] = {}


class TableRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    built: Built | None = None
    # A build has begun and not ended well.
    is_dirty: bool = False
    # Its Jinja or its first batch has begun to take rows out of it, and no build has ended well since.
    is_cleared: bool = False
    appends: Appends | None = None
    batches: Batches | None = None
    # An earlier record was damaged, and what it owed is not known.
    is_damaged: bool = False
    # The runner made it unasked, as a sample. Its first real build must start from nothing.
    is_sample: bool = False
    # A job that stops at it made it, or a run with one-off values did, because it was missing.
    is_stand_in: bool = False
    # For a stand-in: a digest of the id of each test that it has yet to pass.
    tests_due: list[str] = []

    @property
    def is_whole(self) -> bool:
        """Nothing on record says that it may lack rows."""
        is_sampled = self.is_sample or (self.built and self.built.is_sampled)
        return not (self.is_dirty or self.is_cleared or self.is_stand_in or is_sampled)

    def is_still_sample(self, stamp: str, content: str) -> bool:
        """If something else has changed its rows since, they may be real. A build that was killed left no stamp."""
        if not (self.built and self.built.stamp):
            return self.is_sample and self.is_dirty
        return self.is_sample and (self.built.stamp == stamp or self.built.content == content != "")


class Record(msgspec.Struct, frozen=True):
    FORMAT: ClassVar[int] = 2

    table: TableRecord = TableRecord()
    # The tests that passed, by a digest of their ids. Under "failed", the latest build of the table to fail one.
    tests: dict[str, Built] = {}


class Given(msgspec.Struct, frozen=True):
    """The names of a job's own vars and recorded variables, without their values."""

    vars: list[str] = []
    variables: list[str] = []
