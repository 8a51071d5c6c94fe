"""Watches what Jinja uses and sends, as dbt compiles and runs the nodes, the project's hooks and the steps."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from dbt.adapters.clients.jinja import QueryStringGenerator
from dbt.adapters.factory import get_adapter, get_adapter_package_names
from dbt.compilation import Compiler
from dbt.context.base import Var
from dbt_common.clients.jinja import CallableMacroGenerator, MacroFuzzEnvironment
from dbt_common.exceptions import DbtRuntimeError
from jinja2.runtime import Context

from runner.project.trace import WATCHED, Use
from runner.records import digest
from runner.sql import code_of
from runner.sql.templates import may_write
from runner.worker.engine.base import Listener, Witness
from runner.worker.engine.dbt_core.patches import overriding, patch, wrap
from runner.worker.engine.dbt_core.scope import showing

# These write with no SQL that could be read.
_OPAQUE_METHODS = ("upload_file", "load_dataframe", "copy_table", "drop_relation", "submit_python_job")
_OPAQUE_STATEMENT = "call adapter()"
_MOST_ANSWER_ROWS = 1000


@dataclass
class Notes:
    """Of one node as it is compiled, of one as it runs, or of a phase of hooks or a step."""

    used: set[str] = field(default_factory=set)
    # What a node's Jinja has asked as it was compiled, or what has been sent under the project's macros since.
    sent: list[str] = field(default_factory=list)
    answers: dict[str, list[list[str]]] = field(default_factory=dict)
    # Set once a node has begun to run: its SQL, and who is told how it goes.
    sql: str | None = None
    witness: Witness | None = None
    # One of the project's macros has had a say in its materialization.
    is_customised: bool = False
    skips_statement: bool = False
    # Its Jinja has sent its writes for this request already.
    skips_writes: bool = False
    has_replied: bool = False


class WouldWrite(DbtRuntimeError):  # type: ignore[misc]
    """Jinja that is only being looked at was about to change the warehouse."""


@dataclass(frozen=True)
class _Place:
    """Where a thread is."""

    tracer: "Tracer"
    holder: str
    notes: Notes
    # The Jinja that is being rendered is the project's, as opposed to dbt's own.
    is_own: bool = True
    is_called_by_own: bool = False
    # It is in a model's SQL or its hooks, and not in the materialization around them.
    is_apart: bool = True
    # The job id that was asked for, while the statement that sends the rows is under way.
    job: str | None = None


_place: ContextVar[_Place | None] = ContextVar("place", default=None)
# The id for the job that this thread is about to start.
job_id: ContextVar[str] = ContextVar("job_id", default="")
_only_reads: ContextVar[bool] = ContextVar("only_reads", default=False)


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def untraced() -> contextlib.AbstractContextManager[None]:
    return _setting(_place, None)


def only_reading() -> contextlib.AbstractContextManager[None]:
    return _setting(_only_reads, True)


def hook_key(template: str) -> str:
    return digest(template)[:12]


def _note(use: Use, name: object) -> None:
    if place := _place.get():
        place.notes.used.add(use.key(str(name)))


class Tracer:
    def __init__(self, config: Any, listener: Listener) -> None:
        adapter = get_adapter(config)
        self._listener = listener
        self.internal = set(get_adapter_package_names(config.credentials.type))
        self.compiles: dict[str, Notes] = {}
        _watch_jinja()
        wrap(adapter, "execute", self._execute)
        wrap(adapter, "commit_if_has_connection", _commit)
        wrap(adapter, "get_relation", self._get_relation)
        wrap(adapter, "get_columns_in_relation", self._get_columns)
        # Each adapter has only some of these.
        for name in (name for name in ("add_query", *_OPAQUE_METHODS) if hasattr(adapter, name)):
            wrap(adapter, name, self._execute if name == "add_query" else self._write_opaquely)

    @contextlib.contextmanager
    def tracing(self, holder: str, notes: Notes | None = None) -> Iterator[None]:
        """With no `notes`, what is used counts towards the compiling of `holder`."""
        place = _Place(self, holder, notes or self.compiles.setdefault(holder, Notes()), is_apart=notes is None)
        with _setting(_place, place), showing({}, lambda name: _note(Use.VARIABLE, name)):
            yield

    def compiling(self, node: Any) -> Notes:
        """dbt compiles an ephemeral model once, for all its readers."""
        holders = [node.unique_id, *(cte.id for cte in getattr(node, "extra_ctes", ()))]
        found = [self.compiles.get(holder, Notes()) for holder in holders]
        answers = {sql: answer for each in found for sql, answer in each.answers.items()}
        return Notes(set().union(*(each.used for each in found)), [sql for each in found for sql in each.sent], answers)

    def _execute(self, execute: Callable[..., Any], sql: str, *args: Any, **named: Any) -> Any:
        if not (place := _place.get()):
            return execute(sql, *args, **named)
        notes = place.notes
        if place.job is not None and notes.skips_statement:
            sql = "select 1"
        elif notes.skips_writes and may_write(code_of(str(sql))):
            notes.sent.append(str(sql))
            sql = "select 1"
        elif place.is_apart:
            self._tell(place, str(sql))
        elif notes.is_customised and not self._is_lookup(place, str(sql)):
            self._tell(place, str(sql).replace(notes.sql, "select 1") if notes.sql else str(sql))
        with _setting(job_id, place.job or ""):
            reply: Any = execute(sql, *args, **named)
        if notes.sql is None and (rows := getattr(reply[1], "rows", ())[:_MOST_ANSWER_ROWS]):
            notes.answers[str(sql)] = [list(map(str, row)) for row in rows]
        return reply

    def _is_lookup(self, place: _Place, sql: str) -> bool:
        """One that dbt's own materialization makes, as of a table's columns or indexes."""
        return not (place.is_called_by_own or place.job is not None or may_write(sql))

    def _write_opaquely(self, write: Callable[..., Any], *args: Any, **named: Any) -> Any:
        if (place := _place.get()) and place.is_own:
            self._tell(place, _OPAQUE_STATEMENT)
        return write(*args, **named)

    def _tell(self, place: _Place, sql: str) -> None:
        if _only_reads.get() and may_write(code_of(sql)):
            raise WouldWrite("It would write.")
        if place.notes.sql is None or not place.is_apart:
            place.notes.sent.append(sql)
        with untraced():
            self._listener.before_query(place.holder, sql, place.notes.used)

    def _get_relation(self, get: Callable[..., Any], database: str, schema: str, identifier: str) -> Any:
        self._look_up(database, schema, identifier)
        return get(database, schema, identifier)

    def _get_columns(self, get: Callable[..., Any], relation: Any) -> Any:
        self._look_up(*(getattr(relation, part, "") for part in ("database", "schema", "identifier")))
        return get(relation)

    def _look_up(self, *parts: str | None) -> None:
        if (place := _place.get()) and place.is_apart:
            with untraced():
                self._listener.before_lookup(place.holder, tuple(str(part) for part in parts if part))


@functools.cache
def _watch_jinja() -> None:
    wrap(CallableMacroGenerator, "call_macro", _call_macro)
    wrap(QueryStringGenerator, "call_macro", _comment_on_query)
    wrap(Var, "has_var", _has_var)
    wrap(Compiler, "_compile_code", _compile)
    patch(MacroFuzzEnvironment, "context_class", _Noting)


def _compile(compile_code: Callable[..., Any], compiler: Any, node: Any, *rest: Any) -> Any:
    if not (place := _place.get()):
        return compile_code(compiler, node, *rest)
    # A batch or a unit test is compiled as it runs, and a project's hook belongs to its phase.
    is_hook = node.unique_id.startswith("operation.")
    if is_hook:
        place.notes.used.clear()
    is_apart = place.notes.sql is None and not is_hook
    notes = place.tracer.compiles.setdefault(node.unique_id, Notes()) if is_apart else place.notes
    with _setting(_place, _Place(place.tracer, place.holder, notes)):
        return compile_code(compiler, node, *rest)


def _call_macro(call: Callable[..., Any], generator: Any, *args: Any, **named: Any) -> Any:
    if not (outer := _place.get()):
        return call(generator, *args, **named)
    notes, name, is_own = outer.notes, generator.macro.name, generator.macro.package_name not in outer.tracer.internal
    notes.used.add(Use.MACRO.key(name))
    place = replace(outer, is_own=is_own, is_apart=outer.is_apart or name == "run_hooks", job=None)
    place = replace(place, is_called_by_own=True) if is_own else place
    notes.is_customised |= is_own and not outer.is_apart
    witness = None if outer.is_apart else notes.witness
    if witness and name == "run_hooks" and notes.has_replied and args and not is_own:
        args = (_reporting(witness, *args, **named), *args[1:])
    if witness and name == "statement" and (args[0] if args else named.get("name")) == "main":
        return _send_rows(
            witness,
            place,
            functools.partial(call, generator, *args, **named),
            generator.context,
            named.get("language", "sql") == "sql",
        )
    with _setting(_place, place):
        return call(generator, *args, **named)


def _send_rows(
    witness: Witness, place: _Place, send: Callable[[], Any], context: Mapping[str, Any], is_sql: bool
) -> Any:
    notes = place.notes
    with untraced():
        job = "" if notes.skips_statement else witness.before_statement(is_sql, frozenset(notes.used))
    with _setting(_place, replace(place, job=job)):
        result = send()
    notes.has_replied = True
    if not notes.skips_statement:
        witness.after_statement(getattr(context["load_result"]("main").response, "rows_affected", None))
    return result


def _commit(commit: Callable[[], None]) -> None:
    commit()
    if (place := _place.get()) and place.notes.witness and place.notes.has_replied:
        place.notes.witness.after_commit()


def _reporting(
    witness: Witness, hooks: Iterable[Mapping[str, Any]], inside_transaction: bool = True
) -> Iterator[Mapping[str, Any]]:
    """dbt's own `run_hooks` asks for the next hook only once the last has finished."""
    for hook in hooks:
        yield hook
        if hook.get("transaction") == inside_transaction:
            witness.after_hook(hook_key(hook["sql"]))


def _comment_on_query(render: Callable[..., str], *args: Any, **named: Any) -> str:
    with untraced():
        return render(*args, **named)


def _has_var(has_var: Callable[..., bool], var: Any, var_name: str) -> bool:
    _note(Use.VAR, var_name)
    return has_var(var, var_name)


@overriding()
class _Noting(Context):
    def resolve_or_missing(self, key: str) -> Any:
        if key in WATCHED and (place := _place.get()) and place.is_own:
            _note(Use.CONTEXT, key)
        return super().resolve_or_missing(key)
