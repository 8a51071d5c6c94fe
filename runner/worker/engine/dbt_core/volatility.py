"""Watches Jinja for reads of values that differ from run to run, which a parse cache would freeze.

Every read counts, with one exception. dbt throws away the text that a model or hook prints while it is parsed, so a
value that goes straight into that text changes nothing.
"""

import contextlib
import datetime
from collections.abc import Iterator, Mapping
from typing import Any

from jinja2 import nodes
from jinja2.runtime import Context

_NAMES = frozenset(
    {"run_started_at", "invocation_id", "invocation_args_dict", "flags", "thread_id", "selected_resources"}
)
# The worker's command is always `build`.
_CONSTANTS = {("flags", "WHICH"), ("invocation_args_dict", "which")}
_CLOCKS = ("now", "utcnow", "today")
# An expression made only of these can do nothing but yield a value.
_INERT = _NAMES | {"modules", "env_var", "fromjson", "tojson"}
_CAPTURING = (nodes.AssignBlock, nodes.CallBlock, nodes.FilterBlock, nodes.Block)
# The keyword that marks a call whose result is printed and used for nothing else.
_PRINTED = "_dbt_runner_printed"


def instrument(node: nodes.Node, captured: bool = False) -> nodes.Node:
    """Turn each read of a per-run name into a call, so that `Watch.calling` sees it, and mark the printed calls."""
    captured = isinstance(node, _CAPTURING) or (captured and not isinstance(node, nodes.Macro))
    # A recursive loop hands its text to `loop()`.
    captured = captured or (isinstance(node, nodes.For) and node.recursive)
    if isinstance(node, nodes.Getattr) and (getattr(node.node, "name", None), node.attr) in _CONSTANTS:
        return node
    for field, value in node.iter_fields():
        if isinstance(value, nodes.Node):
            setattr(node, field, instrument(value, captured))
        elif isinstance(value, list):
            value[:] = [instrument(item, captured) if isinstance(item, nodes.Node) else item for item in value]
    if isinstance(node, nodes.Output) and not captured:
        for expression in node.nodes:
            _mark_printed(expression)
    if isinstance(node, nodes.Name) and node.ctx == "load" and node.name in _NAMES:
        return _announced(node.name, node)
    if isinstance(node, nodes.Filter) and node.name == "random" and node.node:
        return _announced(None, node)
    return node


def _announced(name: str | None, value: nodes.Expr) -> nodes.Node:
    function = nodes.ImportedName(f"{__name__}.per_run")
    call = nodes.Call(function, [nodes.Const(name), value], [], None, None)
    return call.set_lineno(value.lineno).set_environment(value.environment)  # type: ignore[arg-type]


def per_run(_name: str | None, value: object) -> object:
    return value


def _mark_printed(expression: nodes.Node) -> None:
    calls = [expression] if isinstance(expression, nodes.Call) else []
    if all(name.name in _INERT for name in expression.find_all(nodes.Name)):
        calls += expression.find_all(nodes.Call)
    elif calls and getattr(calls[0].node, "name", None) == "return":
        for argument in calls[0].args:
            _mark_printed(argument)
    for call in calls:
        call.kwargs.append(nodes.Keyword(_PRINTED, nodes.Const(True)))


def _is_context(value: object) -> bool:
    """dbt also offers its names as the mappings `context` and `builtins`."""
    return isinstance(value, Mapping) and "run_started_at" in value


def _reads_per_run(context: Context, function: object, arguments: list[Any], variables: list[str]) -> bool:
    if function is per_run:
        # A local variable may have the same name.
        return arguments[0] is None or context.parent.get(arguments[0]) is arguments[1]
    name, owner = getattr(function, "__name__", None), getattr(function, "__self__", None)
    first = arguments[0] if arguments and isinstance(arguments[0], str) else None
    if name == "env_var":
        return any(isinstance(argument, str) and argument in variables for argument in arguments)
    if _is_context(owner):
        return name in ("items", "values") or first in _NAMES
    return name in _CLOCKS and (owner in (datetime.date, datetime.datetime) or isinstance(owner, datetime.date))


class Watch:
    def __init__(self, per_run_variables: list[str]) -> None:
        self._variables = per_run_variables
        # Each place in which a per-run value was read.
        self.places: set[str] = set()
        self._place: str | None = None
        self._discarding = False

    @contextlib.contextmanager
    def within(self, place: str) -> Iterator[None]:
        outer, self._place = self._place, place
        try:
            yield
        finally:
            self._place = outer

    @contextlib.contextmanager
    def discarding(self, discarding: bool = True) -> Iterator[None]:
        """Say whether the text that is rendered meanwhile is thrown away."""
        outer, self._discarding = self._discarding, discarding
        try:
            yield
        finally:
            self._discarding = outer

    def calling(
        self, context: Context, function: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> contextlib.AbstractContextManager[None]:
        """The scope in which to make a template's call. It takes the mark out of `kwargs`."""
        discarded = kwargs.pop(_PRINTED, False) and self._discarding
        if not discarded and _reads_per_run(context, function, [*args, *kwargs.values()], self._variables):
            self._note()
        return self.discarding(discarded)

    def looking_up(self, container: object, key: object) -> None:
        if isinstance(key, str) and key in _NAMES and _is_context(container):
            self._note()

    def _note(self) -> None:
        if self._place:
            self.places.add(self._place)
