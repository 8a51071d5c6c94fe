"""Puts off import-time work that most runs never use."""

import contextlib
import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from runner.worker.engine.dbt_core.patches import patch, wrap

# The adapter takes a few classes from these, and uses them only to submit a Python model.
_DATAPROC = ("google.cloud.dataproc_v1", "google.cloud.dataproc_v1.types.batches")
# These bring pydantic's models, for a full parse, a semantic manifest and an upload to dbt's own service.
_SELDOM_USED = ("dbt.contracts.graph.semantic_manifest", "dbt.utils.artifact_upload")
# The BigQuery client imports these if they are installed, for features that dbt does not use.
_DATA_FRAMES = ("pandas", "pandas_gbq", "pyarrow", "db_dtypes", "numpy", "geopandas")
_PLAIN = (type(None), bool, int, str)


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


class _ImportedOnUse:
    def __init__(self, module: str, name: str) -> None:
        self._place = module, name

    def _load(self) -> Any:
        return getattr(importlib.import_module(self._place[0]), self._place[1])

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._load()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._load(), name)


class _Deferred(types.ModuleType):
    def __getattr__(self, name: str) -> _ImportedOnUse:
        if name.startswith("_"):
            raise AttributeError(name)
        return _ImportedOnUse(self.__name__, name)


def lean_dbt() -> contextlib.AbstractContextManager[None]:
    return _importing_on_use(_SELDOM_USED)


def lean_bigquery() -> contextlib.AbstractContextManager[None]:
    return _importing_on_use(_DATAPROC, hidden=_DATA_FRAMES)


@contextlib.contextmanager
def _importing_on_use(deferred: Iterable[str], hidden: Iterable[str] = ()) -> Iterator[None]:
    """Code imported meanwhile finds stand-ins for the `deferred` modules, and none of the `hidden` ones."""
    wanted: dict[str, Any] = {name: _Deferred(name) for name in deferred} | dict.fromkeys(hidden)
    stand_ins = {name: module for name, module in wanted.items() if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del sys.modules[name]
