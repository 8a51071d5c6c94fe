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
    REVISED_ABOVE = "a table above it has new code, has failed a test or was mended"
    SQL_CHANGED = "its compiled SQL changed"
    DATE_CHANGED = "the date changed"
    INPUT_CHANGED = "{subject} changed"
    COLUMNS_CHANGED = "the columns of its inputs changed"
    IN_DOUBT = "{subject} {detail}"
    IMPURE = "{detail}"
    WARNED = "it warned last time"
    FITTINGS_CHANGED = "a description, label or index of its table was changed"
    NO_STAMP = "its table could not be checked after its last build"
    NO_TRACE = "its record does not say what its last build used"
    FIRST_INCREMENT = "its last build made it from nothing, and it has yet to run incrementally"
    SCRATCH_NEEDED = "{subject} reads a table that its hooks fill, and another run may have filled it since"
    HOOKS_UNDONE = "a start hook or a step may have undone what its hooks wrote"
    RUN_VALUE_NEEDED = "it holds the id or the time of an earlier attempt, and {subject} reads this attempt's"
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
        "This model is not safe to repeat, and the warehouse does not show whether the rows for this request are in "
        "its table. Look at the table. If they are there, run `dbt-runner build --force`. If they are not, "
        "upload the trigger again, or use another run key."
    )
    RELOADED = (
        "This model has appended for this request, but a step or a hook has since loaded other rows into a "
        "source above it. To append them, run with a new trigger or run key and a blank DBT_RUNNER_BEFORE. If the "
        "table needs nothing more, run `dbt-runner build --force`."
    )
    UNDONE_AT_START = (
        "This model has appended for this request, but a start hook or a step has since rewritten {subject}, which "
        "its own hooks had written. Do their work by hand, and then run `dbt-runner build --force`."
    )
    MARKED_AT_END = (
        "This model has appended for this request, but its inputs have changed since, and a hook at the end of the "
        "run would pass over the new rows. To append again, upload the trigger or use another run key. If the table "
        "needs nothing more, run `dbt-runner build --force`."
    )
    OTHER_VARS = (
        "This model has already appended for this run key with other vars or variables. To append again, use "
        "another run key. To keep the table as it is, use the earlier values."
    )
    WATERMARK_BEHIND = (
        "This model's rows were added, but the post-hook that notes how far it has come did not finish, and its "
        "inputs have changed since. The hook would now pass over new rows, and the model would add old ones again. "
        "Do the hook's work by hand for the rows that are in the table, and then run `dbt-runner build --force`."
    )
    HOOK_VALUES = (
        "This model's rows were added, but a post-hook did not finish, and the vars or variables that it reads have "
        "changed since. Run the job with the earlier values, or with `dbt-runner build --force` to use these."
    )
    STALE_RUN_VALUE = (
        "This model has appended for this request, with the id or the time of an earlier attempt, and {subject} "
        "looks for this attempt's. Delete those rows and upload the trigger again, or use another run key. To go on "
        "as it is, run `dbt-runner build --force`."
    )
    NOT_TO_BE_ADDED = (
        "The selection does not name this model, and it is not safe to repeat: each run would add its rows again. "
        "Name it or exclude it. If it is safe, give it the config meta: {{dbt_runner: {{safe_to_repeat: true}}}}."
    )
    ONE_OFF_VALUES = (
        "The selection does not name this model, and this run would rebuild it with one-off values, through {subject}. "
        "To allow that, add it to the selection. To leave what is there, exclude it."
    )
    ADDS_TO_ITSELF = (
        "The selection does not name this model, which reads its own table, so a one-off run could double its rows. "
        "To allow that, add it to the selection. To leave what is there, exclude it."
    )
    STOP_LOST = (
        "This node reads {subject} at the boundary, and another run has left that table unfinished or without its real "
        "rows since this one was planned. Run the job again, and it will build that table."
    )
    OVERTAKEN = (
        "This node reads {subject} by a name that could not be told before the build, and another run has begun to "
        "rebuild that table since this one did. Run the job again. To prevent it, name the table with ref()."
    )
    SAMPLE_IN_DOUBT = (
        "A run was killed while it made a sample for this table, and a table is there now. If it is what "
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
    # The other reasons that apply.
    also: tuple["Explanation", ...] = ()

    def __str__(self) -> str:
        return "; ".join([self.why.value.format(subject=self.subject, detail=self.detail), *map(str, self.also)])
