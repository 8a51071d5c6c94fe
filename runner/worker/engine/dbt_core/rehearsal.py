"""Renders a node as on an ordinary run, when its table exists, without touching the warehouse."""

import contextlib
import copy
import re
import uuid
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from dbt.adapters.base import BaseAdapter
from dbt.artifacts.schemas.results import RunStatus, TestStatus, TimingInfo
from dbt.artifacts.schemas.run import RunResult
from dbt.clients.jinja import get_rendered
from dbt.context.providers import ModelContext, ParseDatabaseWrapper, RuntimeProvider, RuntimeVar
from dbt_common.exceptions import DbtBaseException

from runner.project.node import Templates
from runner.sql.templates import may_have_answer
from runner.worker.engine.base import ORDINARY, Rehearsal, Scene
from runner.worker.engine.dbt_core.patches import overriding, require
from runner.worker.engine.dbt_core.scope import ONE_OFF_FLAGS, hiding

# What Jinja can raise when a query's answer is empty.
_RENDER_ERRORS = (DbtBaseException, LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
# The adapter's methods that neither ask nor change anything.
_PURE = re.compile(
    r"quote|render_|convert_|escape_|parse_(partition_by|index)|standardize_|behavior|external_|is_(duck|moth)"
)
_NOTHING_RAN: dict[str, Any] = {"results": [], "schemas": [], "database_schemas": []}


def rehearse(config: Any, manifest: Any, node: Any, templates: Iterable[str], scene: Scene = ORDINARY) -> Rehearsal:
    rehearsal = Rehearsal()

    @overriding("add_query", of=BaseAdapter)
    class Adapter(ParseDatabaseWrapper):  # type: ignore[misc]
        def __getattr__(self, name: str) -> Any:
            found = super().__getattr__(name)
            if _PURE.match(name):
                return found
            rehearsal.is_exact = False
            # dbt has no stand-in for some that send SQL or change its cache.
            return found if name in require(self._adapter, "_parse_replacements_") else _say_nothing

        def add_query(self, sql: str, *args: Any, **named: Any) -> Any:
            return self.execute(sql)

        def execute(self, sql: str, *args: Any, **named: Any) -> Any:
            rehearsal.statements.append(sql)
            rehearsal.is_exact &= not may_have_answer(str(sql))
            return super().__getattr__("execute")(sql, *args, **named)

        def get_relation(self, database: str, schema: str, identifier: str) -> Any:
            rehearsal.is_exact &= (schema, identifier) == (node.schema, node.identifier)
            return self.Relation.create(database=database, schema=schema, identifier=identifier, type="table")

        def truncate_relation(self, relation: Any) -> None:
            self.execute(f"truncate table {relation}")

        def commit(self) -> None:
            pass

    @overriding()
    class Provider(RuntimeProvider):  # type: ignore[misc]
        DatabaseWrapper = Adapter
        Var = _CopiedVar

    # A template that needs a query's answer stops there, so it gets a second try in which it sends none.
    with hiding({} if scene.has_flags else ONE_OFF_FLAGS):
        for template in templates:
            for execute in (True, False):
                stand_in = copy.deepcopy(node)
                context = ModelContext(stand_in, config, manifest, Provider(), None).to_dict()
                context |= {"execute": execute, "log": _say_nothing, "print": _say_nothing, **_NOTHING_RAN}
                context["graph"] = _Copy(manifest.flat_graph)
                context |= _having_run(manifest, scene.selected) if scene.selected else {}
                context |= _another_run(context["run_started_at"]) if scene.is_another_run else {}
                context |= {} if execute else {"is_incremental": lambda: True}
                with contextlib.suppress(*_RENDER_ERRORS):
                    rehearsal.statements.append(get_rendered(template, context, stand_in))
                    break
                rehearsal.is_exact, rehearsal.has_stopped = False, True
            else:
                rehearsal.statements.append("")
    return rehearsal


@overriding()
class _CopiedVar(RuntimeVar):  # type: ignore[misc]
    def __call__(self, var_name: str, *args: Any, **named: Any) -> Any:
        value = super().__call__(var_name, *args, **named)
        return copy.deepcopy(value) if isinstance(value, dict | list) else value

    def get_missing_var(self, var_name: str) -> str:
        """`init` and `plan` may lack the job's vars, and must still see the model's watermark."""
        return _TextOrNumber("1")


class _TextOrNumber(str):
    def __add__(self, other: object) -> str:
        return f"{self}{other}" if isinstance(other, str) else self

    def __radd__(self, other: object) -> str:
        return f"{other}{self}" if isinstance(other, str) else self

    def _itself(self, *_: object) -> Any:
        return self

    __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __floordiv__ = __mod__ = __neg__ = _itself
    __lt__ = __le__ = __gt__ = __ge__ = _itself


class _Copy(dict[Any, Any]):
    """Macros keep their notes in `graph`, and the build must not find a rehearsal's. Each part is copied when read."""

    def __getitem__(self, key: Any) -> Any:
        value = self[key] = _copied(super().__getitem__(key))
        return value

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        super().setdefault(key, default)
        return self[key]

    def values(self) -> Any:
        return [self[key] for key in self]

    def items(self) -> Any:
        return [(key, self[key]) for key in self]


class _CopiedList(list[Any]):
    pass


def _copied(value: Any) -> Any:
    return _Copy(value) if type(value) is dict else _CopiedList(map(_copied, value)) if type(value) is list else value


def _having_run(manifest: Any, selected: Iterable[str]) -> dict[str, object]:
    nodes = [manifest.nodes[each] for each in selected if each in manifest.nodes]
    places = sorted({(node.database, node.schema) for node in nodes if node.is_relational})
    return {
        "selected_resources": [node.unique_id for node in nodes],
        "results": list(map(_success_of, nodes)),
        "schemas": sorted({schema for _, schema in places}),
        "database_schemas": places,
    }


def _success_of(node: Any) -> Any:
    is_test, now = str(node.resource_type) in ("test", "unit_test"), datetime(2000, 1, 1)
    result = RunResult.from_node(node, TestStatus.Pass if is_test else RunStatus.Success, "")
    result.timing = [TimingInfo(name, now, now) for name in ("compile", "execute")]
    result.adapter_response = {"rows_affected": 1}
    return result


def _another_run(began: datetime) -> dict[str, object]:
    """On the same day."""
    time = began + timedelta(hours=1, minutes=1, seconds=1, milliseconds=1)
    return {"invocation_id": str(uuid.uuid4()), "run_started_at": datetime.combine(began, time.timetz())}


def _say_nothing(*_: object, **__: object) -> str:
    return ""


def templates_of(node: Any) -> Templates:
    language, config = getattr(node, "language", None), node.config
    return Templates(
        sql=node.raw_code if language == "sql" else "",
        python=node.raw_code if language == "python" else "",
        header=config.get("sql_header") or "",
        pre_hooks=[hook.sql for hook in config.get("pre_hook", ())],
        post_hooks=[hook.sql for hook in config.get("post_hook", ())],
    )


def templates_in(value: object, but: tuple[str, ...] = ()) -> list[str]:
    """The strings with Jinja in a config, at any depth, `but` not under the keys that end so."""
    if isinstance(value, dict):
        value = [each for key, each in value.items() if not str(key).endswith(but)]
    if isinstance(value, list | tuple):
        return [text for each in value for text in templates_in(each, but)]
    return [value] if isinstance(value, str) and ("{{" in value or "{%" in value) else []


def with_header(header: str, sql: str) -> str:
    return ";\n".join(filter(None, [header.strip().rstrip(";"), sql]))


def as_list(value: object) -> list[str]:
    return [str(each) for each in value] if isinstance(value, list) else [str(value)] if value else []
