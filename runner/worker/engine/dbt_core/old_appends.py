"""Finds blind appends: incremental models that add their rows again at every run."""

import functools
import re
from typing import Any

from runner.reuse.blind_appends import is_blind
from runner.worker.engine.dbt_core.rehearsal import rehearse


class Appends:
    def __init__(self, config: Any, manifest: Any) -> None:
        self._config = config
        self._manifest = manifest
        self._dialect: str = config.credentials.type

    def is_blind(self, model: Any) -> bool:
        """For a model with no key: it never reads or clears its own table, in SQL, Jinja or a hook."""
        if model.language == "python":
            if re.search(r"\bdbt\.this\b", re.sub(r"#.*", "", model.raw_code)):
                return False
            body = []
        else:
            body = [model.raw_code, model.config.get("sql_header") or ""]
        first = self._rehearse(model, [*body, *(hook.sql for hook in model.config.pre_hook)])
        # Reading the table once the rows are in it keeps none of them out.
        last = self._rehearse(model, [hook.sql for hook in model.config.post_hook])
        target = self._config.credentials
        table, home = (model.database, model.schema, model.identifier), (target.database, target.schema)
        return is_blind(table, home, first, last, self._project_hooks, self._dialect)

    @functools.cached_property
    def _project_hooks(self) -> list[str]:
        hooks = [node for unique_id, node in self._manifest.nodes.items() if unique_id.startswith("operation.")]
        return [sql for hook in hooks for sql in self._rehearse(hook, [hook.raw_code])]

    def _rehearse(self, node: Any, templates: list[str]) -> list[str]:
        return rehearse(self._config, self._manifest, node, filter(None, templates)).statements
