"""dbt's own commands, run on the manifest that is already parsed, and its artifacts."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dbt.adapters.factory import get_adapter
from dbt.compilation import Linker
from dbt.graph import GraphQueue, parse_difference
from dbt_common.exceptions import DbtRuntimeError
from dbt_common.utils.encoding import JSONEncoder

from runner.phrases import duration
from runner.project.plan import NodeResult, Step
from runner.worker.engine.base import Freshness
from runner.worker.engine.dbt_core.events import tidy
from runner.worker.engine.dbt_core.patches import overriding, patch
from runner.worker.engine.dbt_core.scope import with_nodes

# These are the build's, and a command of its own would not have them.
_FLAGS_OF_THE_BUILD: dict[str, object] = {
    **dict.fromkeys(["full_refresh", "empty", "fail_fast", "write_json"], False),
    **dict.fromkeys(["sample", "event_time_start", "event_time_end", "output", "selector"]),
    **dict.fromkeys(["select", "exclude"], ()),
}
_AS_ARTIFACT = {"omit_none": False, "context": {"artifact": True}}
# Nearly all of a manifest. dbt converts each of these to a dict, to another class, and to a dict again.
_LARGE_PARTS = ("nodes", "macros")
_AT_ONCE = 100


class DbtCommands:
    def __init__(self, build_task: Any) -> None:
        self._build = build_task
        self._config, self._manifest = build_task.config, build_task.manifest
        self._adapter = get_adapter(self._config)
        self.folder = Path(self._config.project_target_path)
        self._freshness: dict[str, Any] = {}

    @property
    def macro_names(self) -> list[str]:
        macros = self._manifest.macros.values()
        return [name for macro in macros for name in (macro.name, f"{macro.package_name}.{macro.name}")]

    def run_operation(self, step: Step) -> None:
        from dbt.config.utils import parse_cli_vars

        package, _, macro = step.macro.rpartition(".")
        args, adapter = parse_cli_vars(step.args), self._adapter
        # As under dbt, its `ref` never stands for production's table.
        with (
            self._as("run-operation", macro=step.macro, args=args, defer=False),
            adapter.connection_named(f"macro_{macro}"),
        ):
            adapter.clear_transaction()
            adapter.execute_macro(macro, project=package or None, kwargs=args, macro_resolver=self._manifest)

    def check_freshness(self, sources: Collection[str], with_hooks: bool = False) -> dict[str, Freshness]:
        from dbt.task.freshness import FreshnessTask

        @overriding()
        class Check(FreshnessTask):  # type: ignore[misc]
            def get_graph_queue(self) -> Any:
                return GraphQueue(self.graph.graph.subgraph(wanted).copy(), self.manifest, wanted)

            def get_hooks_by_type(self, phase: object) -> list[Any]:
                return list(super().get_hooks_by_type(phase)) if with_hooks else []

            def get_model_schemas(self, *_: object) -> set[object]:
                return set()

            def populate_adapter_cache(self, *_: object) -> None:
                pass  # It would list every dataset of the project.

            def populate_metadata_freshness_cache(self, *args: Any) -> Any:
                # Before 1.12, dbt then skips every source, though it means to ask about each in turn.
                status = super().populate_metadata_freshness_cache(*args)
                return type(status).Success

        if not (wanted := {source for source in sources if self._manifest.sources[source].has_freshness}):
            return {}
        with self._as("freshness"):
            task = self._task(Check, self._manifest)
            task.run()
        results = {each.node.unique_id: each for each in task.node_results}
        self._freshness |= results
        return {
            node: Freshness(_as_result(each), getattr(each, "max_loaded_at", None)) for node, each in results.items()
        }

    def write_freshness(self, sources: Collection[str], path: Path) -> None:
        from dbt.artifacts.schemas.freshness import FreshnessResult

        results, now = [self._freshness[source] for source in sources], datetime.now(UTC).replace(tzinfo=None)
        FreshnessResult.from_node_results(results, sum(each.execution_time for each in results), now).write(
            str(path.absolute())
        )

    def generate_docs(self, step: Step, is_alone: bool) -> None:
        """A selection limits what is compiled, and never the catalog."""
        from dbt.task.compile import CompileTask
        from dbt.task.docs.generate import GenerateTask

        manifest, chosen = self._manifest, step.selection

        @overriding()
        class Compile(CompileTask):  # type: ignore[misc]
            def get_selection_spec(self) -> Any:
                if chosen.selector:
                    return self.config.get_selector(chosen.selector)
                return parse_difference(list(chosen.select) or None, list(chosen.exclude) or None)

        self.folder.mkdir(parents=True, exist_ok=True)
        with self._as("generate", compile=False, static=step.is_static, empty_catalog=False):
            if step.compiles:
                manifest = _uncompiled_copy(manifest)
                self._task(Compile, manifest).run()
            if is_alone:
                # It is then the run's artifact too.
                self._build.manifest = manifest
            write_manifest(manifest, self.folder / "manifest.json")
            errors = self._task(GenerateTask, manifest).run().errors
        if errors:
            raise DbtRuntimeError(f"Part of the catalog could not be read: {errors[0]}")

    def _task(self, kind: Any, manifest: Any) -> Any:
        since_1_12 = {"catalogs": self._build.catalogs} if hasattr(self._build, "catalogs") else {}
        task = kind(self._build.args, self._config, manifest, **since_1_12)
        patch(task, "compile_manifest", lambda: setattr(task, "graph", Linker().get_graph(manifest)))
        return task

    @contextlib.contextmanager
    def _as(self, which: str, **own: object) -> Iterator[None]:
        """Jinja sees the flags of that command. No node is running meanwhile."""
        flags = vars(self._build.args)
        before = dict(flags)
        changes = {**_FLAGS_OF_THE_BUILD, "which": which, **own}
        flags.update({spelling: value for name, value in changes.items() for spelling in (name, name.upper())})
        # Each command of dbt starts with no list of relations, and a macro's own SQL does not keep one true.
        self._adapter.cache.clear()
        try:
            yield
        finally:
            self._adapter.cache.clear()
            flags.update(before)
            for name in flags.keys() - before.keys():
                del flags[name]


def _uncompiled_copy(manifest: Any) -> Any:
    """dbt compiles an ephemeral model only once, and the build must not find one that was compiled for the docs."""
    twin = with_nodes(manifest, copy.deepcopy(manifest.nodes))
    for node in twin.nodes.values():
        if getattr(node, "compiled", False):
            node.compiled, node.extra_ctes_injected, node.extra_ctes = False, False, []
    return twin


def _as_result(found: Any) -> NodeResult:
    source, status = found.node, str(found.status)
    result = NodeResult(
        status=status,
        seconds=round(found.execution_time, 3),
        file=source.original_file_path,
    )
    if status in ("warn", "error") and hasattr(source, "freshness"):
        limit = getattr(source.freshness, f"{status}_after")
        # dbt dates an empty table to the year 1.
        age = "It has no rows" if found.max_loaded_at.year == 1 else f"Its newest row is {duration(found.age)} old"
        result["message"] = (
            f"{age}, and {status}_after is {limit.count} {limit.period}{'' if limit.count == 1 else 's'}."
        )
    elif status != "pass":
        result["message"] = tidy(found.message or status)
    return result


def write_manifest(manifest: Any, path: Path) -> None:
    """What dbt would write, in a third of the time and without holding it in memory."""
    manifest.build_parent_and_child_maps()
    manifest.build_group_map()
    shell = copy.copy(manifest)
    for part in _LARGE_PARTS:
        setattr(shell, part, {})
    rest = shell.writable_manifest().to_dict(**_AS_ARTIFACT)
    rest |= {name: getattr(manifest, name) for name in ("parent_map", "child_map", "group_map")}
    encode = JSONEncoder(check_circular=False).encode
    with path.open("w", encoding="utf-8") as file:
        file.write(encode({name: value for name, value in rest.items() if name not in _LARGE_PARTS})[:-1])
        for part in _LARGE_PARTS:
            file.write(f', "{part}": {{')
            items = list(getattr(manifest, part).items())
            for at in range(0, len(items), _AT_ONCE):
                text = encode({unique_id: _as_artifact(node) for unique_id, node in items[at : at + _AT_ONCE]})
                file.write(f", {text[1:-1]}" if at else text[1:-1])
            file.write("}")
        file.write("}")


def _as_artifact(node: Any) -> dict[str, Any]:
    fields: dict[str, Any] = node.to_dict(**_AS_ARTIFACT)
    for name in fields.keys() - _public_fields(node.resource_class()):
        del fields[name]
    return fields


@functools.cache
def _public_fields(resource_class: type) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(resource_class))
