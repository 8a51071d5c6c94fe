"""The one way in which the runner replaces a name of another library. docs/development.md lists each use."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", bound=type)
_PLAIN = (type(None), bool, int, str)


class MissingName(Exception):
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


def overriding(*new: str, of: type | None = None) -> Callable[[T], T]:
    """For a subclass of another library's class. An override of a name that is gone would never be used.

    `new` are the public names that it adds. `of` has the names that its base only forwards.
    """

    def check(subclass: T) -> T:
        for name in (name for name in vars(subclass) if not name.startswith("_") and name not in new):
            require(of if hasattr(of, name) else subclass.__bases__[0], name)
        return subclass

    return check


def lean_serialisers() -> None:
    """Call it before dbt is imported. mashumaro then generates less code, and its results stay the same."""
    from mashumaro.config import BaseConfig

    # dbt asks this for its own classes. The others are defined by the imports below and by dbt's libraries.
    patch(BaseConfig, "lazy_compilation", True)
    from mashumaro.core.meta import helpers
    from mashumaro.mixins import dict as mixin

    wrap(mixin, "compile_mixin_packer", functools.partial(_on_first_use, "to"))
    wrap(mixin, "compile_mixin_unpacker", functools.partial(_on_first_use, "from"))
    from mashumaro.jsonschema import schema

    patch(helpers, "is_dataclass_dict_mixin", functools.cache(helpers.is_dataclass_dict_mixin))
    # It builds a class to serialise each default in a schema, and a plain value serialises to itself.
    wrap(
        schema,
        "_default",
        lambda plain, kind, value, *rest: value if type(value) in _PLAIN else plain(kind, value, *rest),
    )


def _on_first_use(way: str, generate: Callable[..., None], owner: type, **options: object) -> None:
    """Even a lazy method is generated code, for each of hundreds of classes that a run never converts."""
    method = f"{way}_{options.get('format_name', 'dict')}"
    for name in (method, f"__mashumaro_{method}__"):
        setattr(owner, name, _GeneratedOnUse(owner, name, functools.partial(generate, **options)))


class _GeneratedOnUse:
    def __init__(self, owner: type, name: str, generate: Callable[..., None]) -> None:
        self._owner, self._name, self._generate = owner, name, generate

    def __get__(self, instance: object, kind: type) -> Any:
        if vars(self._owner)[self._name] is self:
            self._generate(self._owner)
        return vars(self._owner)[self._name].__get__(instance, kind)
