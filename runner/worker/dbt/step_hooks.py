"""Each step as a project hook that does the same, so that its tables are claimed in the same way."""

import json
from collections.abc import Collection
from typing import Any

from dbt.artifacts.resources import FileHash
from dbt.contracts.graph.nodes import HookNode
from dbt.node_types import NodeType

from runner.plan import OPERATION, Step


def hook_for(step_id: str, phase: str, step: Step, sources: Collection[Any], config: Any, more_code: str = "") -> Any:
    if step.command == OPERATION:
        code = f"{{{{ {step.macro}(**fromyaml({json.dumps(step.args, ensure_ascii=False)})) }}}}"
    else:
        code = " ".join(f"{{{{ source({each.source_name!r}, {each.name!r}) }}}}" for each in sources)
    return HookNode(
        unique_id=f"operation.{step_id}",
        resource_type=NodeType.Operation,
        name=phase,
        alias=phase,
        fqn=[config.project_name, phase],
        package_name=config.project_name,
        database=config.credentials.database,
        schema=config.credentials.schema,
        path="",
        original_file_path="",
        checksum=FileHash.empty(),
        raw_code=f"{code} {more_code}",
        tags=[phase],
    )
