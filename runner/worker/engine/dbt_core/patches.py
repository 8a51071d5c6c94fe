"""The one way in which the runner replaces a name of another library. docs/development.md lists each use."""

import functools
from collections.abc import Callable
from typing import Any


class MissingName(RuntimeError):
    """A library has changed under the runner. Carrying on would silently skip what the patch is for."""


def patch(owner: object, name: str, replacement: object) -> Any:
    """Replace a name that must exist, and give what it was."""
    original = require(owner, name)
    setattr(owner, name, replacement)
    return original


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function by `wrapper`, which gets the original before the call's own arguments."""
    original = require(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **named: Any) -> Any:
        return wrapper(original, *args, **named)

    setattr(owner, name, wrapped)


def require(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        place = getattr(owner, "__name__", type(owner).__name__)
        raise MissingName(f"{place} no longer has {name}. Install the versions that dbt-runner declares.")
    return getattr(owner, name)
