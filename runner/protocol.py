"""Every message between the supervisor and its worker. Each is one line of JSON on a pipe."""

import json
from typing import Any, Generic, Literal, TypedDict, TypeVar, get_args

import msgspec

from runner.project.node import BEFORE
from runner.project.plan import NodeResult, Plan, Selection, Step
from runner.project.pull_request import Findings, PullRequest, TableChanges
from runner.records import Built, Given, Record, TableRecord, Tokens

T = TypeVar("T")

# The worker ended itself, because the supervisor stopped renewing the lock.
LAPSED_EXIT_CODE = 75

Command = Literal["build", "plan", "prepare", "doctor", "deps", "init"]
Reuse = Literal["upstream", "all", "none"]
# The monotonic and the wall time by which work under the lock must be over.
HardStop = tuple[float, float]


# In place of a table's key: the whole warehouse.
EVERYTHING = "*"


class Claims(msgspec.Struct, frozen=True):
    """The keys of the tables that a run may yet write and read."""

    writes: list[str] = []
    reads: list[str] = []
    # It shares nothing with any other run.
    is_exclusive: bool = False
    # Those that it only adds rows to, which other runs may do at the same time.
    inserts: list[str] = []


class Message(msgspec.Struct, tag=True):
    pass


class BigQueryTarget(TypedDict, total=False):
    """The profile's target, so that the supervisor can act as the same identity as dbt."""

    method: str
    project: str
    location: str | None
    api_endpoint: str | None
    impersonate_service_account: str | None
    keyfile: str | None
    keyfile_json: dict[str, Any] | str | None
    token: str | None
    refresh_token: str | None
    client_id: str | None
    client_secret: str | None
    token_uri: str | None
    scopes: list[str] | None
    quota_project: str | None
    workload_pool_provider_path: str | None
    service_account_impersonation_url: str | None
    token_endpoint: dict[str, str] | None


# From the supervisor.


class Override(msgspec.Struct, frozen=True):
    """How a run differs from its job. It is false for the job's own run."""

    # In words, such as "selection" and "vars".
    settings: tuple[str, ...] = ()
    # The vars that it adds, changes or drops. Likewise, the variables that the project reads.
    vars: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    # The places, from 1, of the steps before the build that it has instead of the job's.
    steps: tuple[int, ...] = ()
    # It has another target, deferral, var or variable, any of which can change how the project is parsed.
    has_values: bool = False
    # It has another target, profile, project or dataset.
    has_other_place: bool = False
    # If that is not the run's.
    jobs_selection: Selection | None = None

    @property
    def step_ids(self) -> tuple[str, ...]:
        """How the ids of `steps` begin."""
        return tuple(f"step.{BEFORE}_{number}." for number in self.steps)

    def __bool__(self) -> bool:
        return bool(self.settings)

    def __str__(self) -> str:
        return f"This run differs from the job in its {' and '.join(self.settings)}"


class BuildOrder(msgspec.Struct, frozen=True):
    run_id: str
    # For each address in DBT_RUN_TRIGGERS: the tokens that it stands for.
    triggers: dict[str, list[str]]
    # Those, and the tokens of the triggers that were set aside.
    pending: Tokens
    # One for whoever asked, and one for their asking with these vars.
    caller: list[str]
    override: Override
    # The variables that its job sets for the project.
    own_variables: tuple[str, ...]
    is_refresh: bool
    request: str
    attempt: int
    first_attempt_at: float
    was_complete: bool
    suspects: dict[str, int]
    matched: dict[str, list[str]]
    reuse: Reuse
    audit_columns: list[str]
    force: bool
    labels: dict[str, str | None]
    hard_stop: HardStop
    # The tokens of the job's pending triggers, if it leaves those alone.
    left_alone: Tokens = {}
    # If the store is a folder.
    store_folder: str | None = None

    @property
    def origin(self) -> str:
        """A digest of the job's trigger setting, if the run serves any."""
        return next(iter(self.pending), "")


class Order(Message):
    """The first message: what this worker is to do."""

    command: Command
    project_dir: str
    target: str | None
    common_args: list[str]
    # As they stand among those.
    vars: str
    build_args: list[str]
    selection: Selection
    # The variables that differ between runs of one project, which a parse cache must not freeze.
    per_run_variables: list[str]
    before: tuple[Step, ...] = ()
    after: tuple[Step, ...] = ()
    pull_request: PullRequest | None = None
    build: BuildOrder | None = None


class Renewal(Message):
    hard_stop: HardStop


class Answer(Message):
    to: int
    value: Any


class Others(Message):
    """What earlier tickets still claim, and what later ones are waiting for."""

    # Nothing at all may begin.
    is_blocked: bool = False
    writes: list[str] = []
    reads: list[str] = []
    wanted: list[str] = []
    inserts: list[str] = []


class Turn(msgspec.Struct, frozen=True):
    others: Others
    # No other run has had a ticket since the worker was ready, so the records that it has read still hold.
    is_alone: bool


class CacheOffer(msgspec.Struct, frozen=True):
    path: str | None
    keep: bool


class BaselineOffer(msgspec.Struct, frozen=True):
    """For tables that the ledger does not know: a complete run's manifest, and what it built that still stands."""

    manifest: str | None = None
    built: list[str] = []


class Writer(msgspec.Struct, frozen=True):
    """The model behind a record. The ledger knows only digests, but what a store held before it may go by these."""

    unique_id: str
    # A digest of its table's name as dbt spells it.
    relation: str
    is_batched: bool


class Production(msgspec.Struct, frozen=True):
    records: dict[str, Record]
    # What the pull request's last check found of each table.
    earlier: dict[str, TableChanges]


# From the worker: questions, each with the type of its answer.


class Question(Message, Generic[T], kw_only=True):
    id: int = 0

    def read(self, answer: Answer) -> T:
        (kind,) = get_args(type(self).__orig_bases__[0])  # type: ignore[attr-defined]
        value: T = msgspec.convert(answer.value, kind)
        return value


class WantCache(Question[CacheOffer]):
    pass


class WantBaseline(Question[BaselineOffer]):
    pass


class WantGiven(Question[Given]):
    """Answered with those of every job that has used the store, this one's included."""

    own: Given


class Ready(Question[None]):
    """It may read the ledger from now on, and query the warehouse once it has a turn."""

    invocation_id: str
    bigquery: BigQueryTarget | None


class Planned(Question[None]):
    plan: Plan
    threads: int
    matched: dict[str, list[str]]
    # A digest of the target's name, database and schema.
    target_digest: str = ""


class WantTurn(Question[Turn]):
    claims: Claims


class WantHooks(Question[None]):
    """Answered once no other run is in the project's hooks."""


class WantRecords(Question[dict[str, Record]]):
    keys: list[str]
    # Of those that append or have batches.
    writers: dict[str, Writer] = {}


class WantProduction(Question[Production]):
    keys: list[str]


class MarkTable(Question[None]):
    """Answered once the record is in the store."""

    key: str
    table: TableRecord


class KeepDocs(Question[None]):
    """Answered once the page is in the store. Its parts are in the worker's folder `docs`."""


# From the worker: news.


class LogLine(Message):
    severity: str
    message: str
    dbt_event: str | None = None


class Secrets(Message):
    values: list[str]


class Parsed(Message):
    used_cache: bool
    # Why no cache was kept.
    obstacle: str | None


class NodeStarted(Message):
    node: str


class NodeFinished(Message):
    node: str
    result: NodeResult


class Billed(Message):
    bytes_billed: int
    slot_ms: int
    is_bound: bool = False


class SaveTable(Message):
    key: str
    table: TableRecord


class SaveTest(Message):
    key: str
    test: str
    passed: Built | None
    # No other planned test has its pass kept in this record.
    is_last: bool


class HooksDone(Message):
    have_succeeded: bool


class ClaimsChanged(Message):
    # What the run has finished with, in each way.
    written: list[str] = []
    read: list[str] = []
    inserted: list[str] = []
    also_reads: list[str] = []


class Awaiting(Message):
    # By key, the name of each table that a node is waiting for.
    tables: dict[str, str]


class Suspects(Message):
    """Sources whose readers a retry builds again if they have moved, such as those upstream of a failed node."""

    keys: list[str]


class Checked(Message):
    """All that a pull request's check has found so far."""

    findings: Findings


class SourceTable(TypedDict):
    project: str
    dataset: str
    table: str
    file: str
    files: list[str]


class Survey(msgspec.Struct, frozen=True):
    """What a plan reads and writes, for `doctor`."""

    bigquery: BigQueryTarget | None
    nodes: int
    refusal: str | None
    datasets: list[tuple[str, str]]
    sources: list[SourceTable]
    # All that the project writes, planned or not.
    tables: list[tuple[str, str, str]]


class Verdict(Message):
    """The worker's last word on an order. `trouble` is about dbt as a whole: the supervisor judges the nodes."""

    trouble: Literal["refused", "error", "out_of_memory"] | None = None
    message: str = ""
    # For a parse that failed at `prepare`: what the job may have that would let it succeed.
    doubt: Literal["values", "environment"] | None = None
    plan: Plan | None = None
    survey: Survey | None = None
    has_python_models: bool = False
    blind_appends: list[str] = []
    # The tables whose hooks empty or mark their input.
    draining: list[str] = []
    # Those that add their rows to a history at each build.
    logged: list[str] = []
    # Nothing was built, because these triggers need a build of their own first.
    serve_first: list[str] = []


class Exited(Message):
    """Always the last. The supervisor's end of the pipe adds it."""

    code: int


ToWorker = Order | Renewal | Answer | Others
AnyQuestion = (
    WantCache
    | WantBaseline
    | WantGiven
    | Ready
    | WantTurn
    | WantHooks
    | Planned
    | WantRecords
    | MarkTable
    | KeepDocs
    | WantProduction
)
News = (
    LogLine
    | Secrets
    | Parsed
    | NodeStarted
    | NodeFinished
    | Billed
    | SaveTable
    | SaveTest
    | Suspects
    | HooksDone
    | ClaimsChanged
    | Awaiting
    | Checked
    | Verdict
    | Exited
)
FromWorker = AnyQuestion | News


def encode(message: Message) -> bytes:
    # Python's own JSON, since a message from dbt can hold a lone surrogate.
    return json.dumps(msgspec.to_builtins(message, enc_hook=str)).encode() + b"\n"


def decode(line: bytes, kind: Any) -> Any:
    """`kind` is `ToWorker` or `FromWorker`."""
    return msgspec.convert(json.loads(line), kind)
