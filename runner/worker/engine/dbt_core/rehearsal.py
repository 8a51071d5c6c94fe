"""Renders a node as on an ordinary run, when its table exists, without touching the warehouse."""

import contextlib
import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from dbt.clients.jinja import get_rendered
from dbt.context.providers import ModelContext, ParseDatabaseWrapper, RuntimeProvider
from dbt_common.exceptions import DbtBaseException

from runner.worker.engine.dbt_core.patches import require
from runner.worker.engine.dbt_core.scope import ONE_OFF_FLAGS, hiding

# What Jinja can raise when a query's answer is empty.
_RENDER_ERRORS = (DbtBaseException, LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
# Any statement but these may have an answer that the template goes on to use.
_ASKS = re.compile(
    r"(?is)\s*+(?!(grant|revoke|alter|create|comment|analyze|delete|update|insert|merge|truncate|drop)\b)"
)
_NOTHING_RAN: dict[str, Any] = {"results": [], "schemas": [], "database_schemas": []}


@dataclass
class Rehearsal:
    # The SQL that the templates render to, and the queries that their Jinja sends on the way.
    statements: list[str] = field(default_factory=list)
    # False if a template asked the warehouse something, so that a real run may render it otherwise.
    is_exact: bool = True


def rehearse(config: Any, manifest: Any, node: Any, templates: Iterable[str]) -> Rehearsal:
    rehearsal = Rehearsal()

    class Adapter(ParseDatabaseWrapper):  # type: ignore[misc]
        def __getattr__(self, name: str) -> Any:
            rehearsal.is_exact &= name not in require(self._adapter, "_parse_replacements_")
            return super().__getattr__(name)

        def execute(self, sql: str, *args: Any, **named: Any) -> Any:
            rehearsal.statements.append(sql)
            rehearsal.is_exact &= not _ASKS.match(sql)
            return super().__getattr__("execute")(sql, *args, **named)

        def get_relation(self, database: str, schema: str, identifier: str) -> Any:
            rehearsal.is_exact &= (schema, identifier) == (node.schema, node.identifier)
            return self.Relation.create(database=database, schema=schema, identifier=identifier, type="table")

        def commit(self) -> None:
            pass

    class Provider(RuntimeProvider):  # type: ignore[misc]
        DatabaseWrapper = Adapter

    # A template that needs a query's answer stops there, so it gets a second try in which it sends none.
    with hiding(ONE_OFF_FLAGS):
        for template in templates:
            for execute in (True, False):
                stand_in = copy.deepcopy(node)
                context = ModelContext(stand_in, config, manifest, Provider(), None).to_dict()
                context |= {"execute": execute, "log": _say_nothing, "print": _say_nothing, **_NOTHING_RAN}
                context |= {} if execute else {"is_incremental": lambda: True}
                with contextlib.suppress(*_RENDER_ERRORS):
                    rehearsal.statements.append(get_rendered(template, context, stand_in))
                    break
                rehearsal.is_exact = False
    return rehearsal


def _say_nothing(*_: object, **__: object) -> str:
    return ""
