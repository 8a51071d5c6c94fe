"""Why a node is built, reused or left alone. A reason is a value, and is put into words last."""

from dataclasses import dataclass
from enum import Enum

from runner.project.plan import WHY_NAMED, WHY_NO_REUSE


class Why(Enum):
    # It is built.
    NAMED = WHY_NAMED
    NO_REUSE = WHY_NO_REUSE
    NO_RECORD = "no complete build of it is on record"
    TABLE_CHANGED = "its table was changed or dropped"
    CODE_CHANGED = "its code or settings changed"
    SQL_CHANGED = "its compiled SQL changed"
    DATE_CHANGED = "the date changed"
    INPUT_CHANGED = "{subject} changed"
    COLUMNS_CHANGED = "the columns of its inputs changed"
    IN_DOUBT = "{subject} {detail}"
    IMPURE = "{detail}"
    WARNED = "it warned last time"
    NOTHING_TO_COMPARE = "its last build left too little to compare with"
    UNSETTLED = "it reads itself, and its last run still changed its rows"
    OWED = "it is owed {detail}"
    APPENDS = "it appends once for each request"
    HOOKS_UNFINISHED = "its rows were added, but its hooks did not finish"
    # No build of it can be shown to be current.
    PYTHON = "it is a Python model"
    FUNCTION = "it is a function"
    UNKNOWN_MATERIALIZATION = "its materialization is not one that dbt-runner knows"
    UNKNOWN_STRATEGY = "its incremental strategy is not one that dbt-runner knows"
    EXPIRES = "its rows expire"
    STORES_FAILURES = "it stores its failures"
    REFRESH = "a full refresh was asked for"
    UNKNOWN_HOOKS = "what its hooks do cannot be told beforehand"
    WRITES_ELSEWHERE = "it also writes {subject}"
    MADE_FROM_ITSELF = "it is made from its own last version"
    NO_DATE = "the warehouse did not give today's date"
    # It is reused.
    CURRENT = "it is current"
    EARLIER_ATTEMPT = "an earlier attempt built it"
    MAY_LAG = "its build_after has not passed"
    HAS_APPENDED = "it has already appended for this request"
    # It is left alone.
    TABLE_LEFT = "the table that it tests was left as it is"
    NO_REAL_DATA = "it exists, and this run builds no real data"
    BUILT_MEANWHILE = "it was missing when the run began, and has been built since"
    LOADED_ELSEWHERE = "something else may load its table"
    # It fails, since building could double rows and not building could lose them.
    ROWS_IN_DOUBT = (
        "This model only appends, and its table has changed in a way that does not show whether the rows for this "
        "request are in it. Look at the table. If they are there, run `dbt-runner build --force`. If they are not, "
        "upload the trigger again, or use another run key."
    )
    RELOADED = (
        "This model only appends, and has done so for this request, but a step has since loaded other rows into a "
        "source above it. To append them, run with a new trigger or run key and a blank DBT_RUNNER_BEFORE. If the "
        "table needs nothing more, run `dbt-runner build --force`."
    )
    OTHER_VARS = (
        "This model only appends, and has already done so for this run key with other vars. To append again, use "
        "another run key. To keep the table as it is, use the earlier vars."
    )
    SAMPLE_IN_DOUBT = (
        "A run was killed while it made a sample or a stand-in for this table, and a table is there now. If it is what "
        "that run left, drop it. If its rows are real, keep them with `dbt-runner build --force --select NAME`."
    )
    BATCHES_IN_DOUBT = (
        "The record of this model's missing batches is damaged, so days may be missing from its table. Fill them "
        "with --event-time-start and --event-time-end, or accept it with `dbt-runner build --force`."
    )


@dataclass(frozen=True)
class Explanation:
    why: Why
    # A table's name, and what the warehouse or the reader of SQL found.
    subject: str = ""
    detail: str = ""

    def __str__(self) -> str:
        return self.why.value.format(subject=self.subject, detail=self.detail)
