"""Keeps a run's one-off flags from the nodes that nobody named.

dbt has one object for its flags, which Jinja's `flags`, `invocation_args_dict`, `ref` and the microbatch window all
read. Here that object answers according to the node that the asking thread is working on.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from dbt_common.context import _INVOCATION_CONTEXT_VAR, get_invocation_context

from runner.worker.engine.dbt_core.patches import patch

# Each flag with the value that it has when it is not given.
ONE_OFF_FLAGS: Mapping[str, object] = {"full_refresh": False, "event_time_start": None, "event_time_end": None}
_hidden: ContextVar[dict[str, object] | None] = ContextVar("hidden", default=None)


def has_one_off_flags(flags: Any) -> bool:
    return any(getattr(flags, name, None) for name in ONE_OFF_FLAGS)


def scope_flags(flags: Any) -> None:
    class Scoped(type(flags)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            if not (hidden := _hidden.get()):
                return value
            return value | hidden if name == "__dict__" else hidden.get(name, value)

    if has_one_off_flags(flags):
        object.__setattr__(flags, "__class__", Scoped)


@contextlib.contextmanager
def hiding(flags: Mapping[str, object]) -> Iterator[None]:
    token = _hidden.set({spelling: value for name, value in flags.items() for spelling in (name, name.upper())})
    variables = {f"DBT_{prefix}{name.upper()}": None for name in flags for prefix in ("", "ENGINE_")}
    try:
        with showing(variables) if flags else contextlib.nullcontext():
            yield
    finally:
        _hidden.reset(token)


class Environment(dict[str, str]):
    on_lookup: Callable[[object], None] | None = None

    def __contains__(self, name: object) -> bool:
        if self.on_lookup:
            self.on_lookup(name)
        return super().__contains__(name)


@contextlib.contextmanager
def showing(changes: Mapping[str, str | None], on_lookup: Callable[[object], None] | None = None) -> Iterator[None]:
    """`env_var` reads this thread's copy of the environment."""
    context = copy.copy(get_invocation_context())
    env = Environment({name: value for name, value in {**context.env, **changes}.items() if value is not None})
    env.on_lookup = on_lookup or getattr(context.env, "on_lookup", None)
    patch(context, "_env", env)
    token = _INVOCATION_CONTEXT_VAR.set(context)
    try:
        yield
    finally:
        _INVOCATION_CONTEXT_VAR.reset(token)


def with_own_ephemerals(manifest: Any) -> Any:
    """dbt compiles an ephemeral model once for all its readers, so each set of flags needs its own copy."""
    nodes = manifest.nodes.items()
    return with_nodes(manifest, {key: copy.deepcopy(node) if node.is_ephemeral_model else node for key, node in nodes})


def with_nodes(manifest: Any, nodes: dict[str, Any]) -> Any:
    # Not `copy.copy`, which a manifest answers with its lookups in the wrong places.
    twin = object.__new__(type(manifest))
    vars(twin).update(vars(manifest))
    twin.nodes = nodes
    return twin
