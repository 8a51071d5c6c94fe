"""One invocation of dbt: it parses once, and the runner then plans and builds on that manifest."""

import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import dbt.task.run
from dbt.adapters.factory import get_adapter
from dbt.artifacts.exceptions import IncompatibleSchemaError
from dbt.artifacts.resources import FileHash
from dbt.contracts.graph.nodes import HookNode
from dbt.contracts.state import PreviousState
from dbt.graph.selector_methods import StateSelectorMethod
from dbt.node_types import NodeType
from dbt.parser.manifest import ManifestLoader, write_semantic_manifest
from dbt_common.exceptions import DbtRuntimeError
from dbt_common.invocation import get_invocation_id

from runner.planning.one_off import reads_one_off_flag
from runner.project.names import SECRET_PREFIX, TRIGGERS_VARIABLE
from runner.project.node import END, START, Hook, Templates
from runner.project.plan import NodeResult, Plan, kind_of
from runner.protocol import Order, Secrets, SourceTable, Survey, Verdict
from runner.sql import Name
from runner.warehouse import warehouse_behind
from runner.warehouse.base import Warehouse
from runner.worker.channel import Channel
from runner.worker.engine.base import ORDINARY, Conductor, Engine, Execution, Failure, Listener, Rehearsal, Scene, Task
from runner.worker.engine.dbt_core.adapter import DbtConnection
from runner.worker.engine.dbt_core.commands import DbtCommands, write_manifest
from runner.worker.engine.dbt_core.errors import explain
from runner.worker.engine.dbt_core.events import Events
from runner.worker.engine.dbt_core.moving import DbtRelocation
from runner.worker.engine.dbt_core.packages import adapt_packages
from runner.worker.engine.dbt_core.parse_cache import manage_parse_cache
from runner.worker.engine.dbt_core.patches import patch, require
from runner.worker.engine.dbt_core.project import DbtProject
from runner.worker.engine.dbt_core.rehearsal import rehearse, templates_in, templates_of
from runner.worker.engine.dbt_core.relations import RelationCache
from runner.worker.engine.dbt_core.runner import execution_of
from runner.worker.engine.dbt_core.scope import ONE_OFF_FLAGS, has_one_off_flags, hiding, scope_flags
from runner.worker.engine.dbt_core.specs import DbtSpecs
from runner.worker.engine.dbt_core.task import PlannedTask, invoke
from runner.worker.engine.dbt_core.tracer import Tracer, untraced

# Linux starts no process with a variable over 128 KiB.
_MOST_INHERITED = 100_000


def with_parsed(order: Order, channel: Channel, scratch: Path, use: Callable[[Engine], Verdict]) -> Verdict:
    _set_variables(order, scratch)
    # Importing dbt 1.12 has loaded `.env`, of which the supervisor knows nothing.
    channel.send(Secrets([value for name, value in os.environ.items() if name.startswith(SECRET_PREFIX)]))
    events, watch = Events(channel, order.build_args), manage_parse_cache(channel, scratch, order.per_run_variables)
    adapt_packages(installing=order.command == "deps")
    command, *selection = order.selection.as_command()
    args = [command, *order.common_args, *selection, *order.build_args]
    if order.pull_request and order.pull_request.cleans:
        args += ["--project-dir", str(_empty_project(order, scratch)), "--no-partial-parse"]
    verdicts: list[Verdict] = []

    def on_parsed(task: PlannedTask) -> None:
        verdicts.append(Verdict())
        verdicts.append(use(DbtEngine(task, events, watch.places)))

    error = invoke(["deps", *order.common_args] if order.command == "deps" else args, events.forward, on_parsed)
    if error is None:
        return verdicts[-1] if verdicts else Verdict()
    # A plugin's own errors need not be an `Exception`.
    if isinstance(error, KeyboardInterrupt | SystemExit):
        raise KeyboardInterrupt
    return explain(error, order, is_parsed=bool(verdicts), is_building=channel.is_building)


def _set_variables(order: Order, scratch: Path) -> None:
    """Defaults go in as variables, so that the user's own variables and flags win."""

    def is_set(name: str) -> bool:
        return bool(os.environ.get(f"DBT_ENGINE_{name}") or os.environ.get(f"DBT_{name}"))

    defaults = {
        "TARGET_PATH": str(scratch / "target"),
        "LOG_PATH": str(scratch / "logs"),
        # In a container a file is memory. Naming a folder for the log turns it on.
        "LOG_LEVEL_FILE": "debug" if is_set("LOG_PATH") else "none",
        # The artifacts are written once, at the end.
        "WRITE_JSON": "false",
        "USE_COLORS": "false",
    }
    os.environ.update({f"DBT_{name}": value for name, value in defaults.items() if not is_set(name)})
    text = os.environ[TRIGGERS_VARIABLE] = json.dumps(list(order.build.triggers if order.build else ()))
    if len(text) > _MOST_INHERITED:
        # Jinja and Python models read `os.environ`, which keeps it.
        os.unsetenv(TRIGGERS_VARIABLE)


def _empty_project(order: Order, scratch: Path) -> Path:
    """Cleaning needs only the profile, and a pull request that was given up may not parse."""
    import yaml

    own, folder = yaml.safe_load(Path(order.project_dir, "dbt_project.yml").read_bytes()), scratch / "project"
    folder.mkdir()
    (folder / "dbt_project.yml").write_text(yaml.safe_dump({key: own.get(key) for key in ("name", "profile")}))
    return folder


class DbtEngine:
    """`volatile_files` are those whose parse depended on the run."""

    def __init__(self, task: PlannedTask, events: Events, volatile_files: set[str]) -> None:
        scope_flags(task.args)
        self.task, self._events, self._volatile_files = task, events, volatile_files
        self._starts_from: Mapping[str, Name | None] = {}
        self._connection = DbtConnection(task.config, events)
        self._relations = RelationCache(lambda: get_adapter(task.config))
        self.project, self.commands = DbtProject(task), DbtCommands(task)
        self.report, self.note_written = events.step_finished, self._relations.note_written
        self.invocation_id: str = get_invocation_id()
        self.run_values = self.project.run_values
        self.threads: int = task.config.threads
        self.var_names = list(map(str, task.config.cli_vars))
        self.home = self._connection.home
        self.has_window = bool(getattr(task.args, "EVENT_TIME_START", None))
        self.has_one_off_flags = has_one_off_flags(task.args)
        self.has_state = task.previous_state is not None
        self.selection_words = [*task.args.select, *task.args.exclude, *filter(None, [task.args.selector])]
        events.shows_debug |= bool(task.args.DEBUG or self.project.project_flags.log_level == "debug")

    @functools.cached_property
    def warehouse(self) -> Warehouse:
        return warehouse_behind(self._connection)

    @functools.cached_property
    def specs(self) -> DbtSpecs:
        return DbtSpecs(self.project, self.task, self.warehouse, self._starts_from)

    @functools.cached_property
    def relocation(self) -> DbtRelocation:
        def read_again(writer_behind: Mapping[str, str], starts_from: Mapping[str, Name | None]) -> DbtProject:
            self.project, self._starts_from = DbtProject(self.task, writer_behind), starts_from
            vars(self).pop("specs", None)
            return self.project

        assert self.warehouse.sandbox
        return DbtRelocation(self.task, self.project, self.warehouse.sandbox, read_again)

    @property
    def hooks(self) -> list[Hook]:
        nodes = map(self.project.resources.__getitem__, self.project.hooks)
        return [Hook(node.unique_id, START if START in node.tags else END, node.raw_code) for node in nodes]

    def templates(self, unique_id: str) -> Templates:
        node = self.project.resources[unique_id]
        return replace(templates_of(node), materialization=self.specs.implied_by(node.config))

    def rehearse(self, unique_id: str, templates: Sequence[str], scene: Scene = ORDINARY) -> Rehearsal:
        node = self.project.resources.get(unique_id) or self._stand_in(unique_id, templates[0])
        with untraced():
            return rehearse(self.task.config, self.task.manifest, node, templates, scene)

    def trace(self, listener: Listener) -> None:
        self._listener, self.task.tracer = listener, Tracer(self.task.config, self)

    def before_query(self, holder: str, sql: str, used: Collection[str]) -> None:
        try:
            self._listener.before_query(holder, sql, used)
        except Failure as failure:
            raise DbtRuntimeError(str(failure)) from None
        self._relations.mend()

    def before_lookup(self, holder: str, table: Name) -> None:
        self._listener.before_lookup(holder, table)
        self._relations.mend()

    @contextlib.contextmanager
    def as_step(self, step_id: str) -> Iterator[None]:
        with self._events.attributing_to(step_id), self.task.tracer.tracing(step_id):
            yield

    def _stand_in(self, unique_id: str, code: str) -> Any:
        """For a step."""
        config, name = self.task.config, "step"
        return HookNode(
            unique_id=unique_id,
            resource_type=NodeType.Operation,
            name=name,
            alias=name,
            fqn=[config.project_name, name],
            package_name=config.project_name,
            database=config.credentials.database,
            schema=config.credentials.schema,
            path="",
            original_file_path="",
            checksum=FileHash.empty(),
            raw_code=code,
        )

    def survey(self, nodes: Collection[str], refusal: str | None) -> Survey:
        resources, project = self.project.resources, self.project
        written = [resources[node] for node in nodes if getattr(resources[node], "relation_name", None)]
        read = {parent for node in nodes for parent in project.nodes[node].parents if kind_of(parent) == "source"}
        sources = [
            SourceTable(
                project=source.database,
                dataset=source.schema,
                table=source.identifier,
                file=source.original_file_path,
                files=[source.external.location] if source.external and source.external.location else [],
            )
            for source in map(resources.__getitem__, sorted(read))
        ]
        own = (node for node in self.task.manifest.nodes.values() if node.is_relational and node.relation_name)
        tables = [(node.database, node.schema, node.identifier) for node in own if not node.is_external_node]
        datasets = sorted({(place.database, place.schema) for place in written or [self.task.config.credentials]})
        try:
            require(self.task, "_get_deferred_manifest")()
        except DbtRuntimeError as error:
            refusal = refusal or f"The run defers, and its state cannot be read: {error.msg}"
        return Survey(self.warehouse.jobs_target, len(nodes), refusal, datasets, sources, tables)

    def load_times_in_state(self) -> dict[str, datetime | None] | None:
        artifact = self.task.previous_state.sources
        return {each.unique_id: getattr(each, "max_loaded_at", None) for each in artifact.results} if artifact else None

    def modified_since(self, manifest: Path) -> set[str] | None:
        task = self.task
        try:
            state = PreviousState(manifest.parent, Path(task.config.target_path), Path(task.config.project_root))
        except IncompatibleSchemaError:
            return None
        return set(StateSelectorMethod(task.manifest, state, []).search(set(task.graph.nodes()), "modified"))

    def spare_from_one_off_flags(self, nodes: Collection[str]) -> list[str]:
        """A config such as `pre_hook='truncate ...' if flags.FULL_REFRESH` was decided while parsing."""
        task, volatile, spared = self.task, self._volatile_files, [self.project.resources[node] for node in nodes]
        is_general = not volatile <= task.manifest.files.keys()

        def with_inputs(node: Any) -> list[Any]:
            return [node, *filter(None, map(self.project.resources.get, node.depends_on_nodes))]

        def files_of(node: Any) -> set[str | None]:
            return {name for each in with_inputs(node) for name in (each.file_id, getattr(each, "patch_path", None))}

        doubtful = [node for node in spared if is_general or files_of(node) & volatile]
        # dbt_project.yml is rendered once, so another parse would give the same.
        stuck = [node.unique_id for node in spared if self.has_one_off_flags and self._has_flag_from_folder(node)]
        if task.args.FULL_REFRESH and any(name.endswith("FULL_REFRESH") for name in task.config.project_env_vars):
            for node in (node for node in spared if node.config.get("full_refresh")):
                task.override_refresh(node, False)
        elif doubtful and self.has_one_off_flags:
            with hiding(ONE_OFF_FLAGS):
                manifest = ManifestLoader.get_full_manifest(task.config)
            usual = {**manifest.nodes, **manifest.sources}
            for node in (node for node in doubtful if node.unique_id in usual):
                node.config = usual[node.unique_id].config
                has_others = {*usual[node.unique_id].depends_on_nodes} - {*node.depends_on_nodes}
                known = (each for each in with_inputs(node) if each.unique_id in usual)
                is_moved = any(each.relation_name != usual[each.unique_id].relation_name for each in known)
                stuck += [node.unique_id] * bool(has_others or is_moved)
        return stuck

    def _has_flag_from_folder(self, node: Any) -> bool:
        """A hook is rendered as it runs, and `full_refresh` is put right."""
        templates = templates_in(getattr(node, "unrendered_config", {}), but=("hook", "full_refresh"))
        return any(reads_one_off_flag(each) and each in self.specs.project_settings for each in templates)

    def execute(
        self, plan: Plan, began: float, conductor: Conductor, run_node: Callable[[Task], NodeResult | None]
    ) -> dict[str, Execution]:
        # A resumed microbatch model ends its window where the first attempt would have.
        window_end = datetime.fromtimestamp(began, UTC).replace(tzinfo=None)
        patch(dbt.task.run, "get_invocation_started_at", lambda: window_end)
        self.task.run_plan(plan, self.project, self._events, self._relations, conductor, run_node)
        return {result.node.unique_id: execution_of(result) for result in self.task.node_results}

    def write_artifacts(self) -> Path:
        task, folder = self.task, self.commands.folder
        folder.mkdir(parents=True, exist_ok=True)
        write_manifest(task.manifest, folder / "manifest.json")
        if task.manifest.semantic_models:
            write_semantic_manifest(task.manifest, str(folder))
        elapsed = time.time() - task.started_at if task.started_at else 0
        task.get_result(task.node_results, elapsed, datetime.now(UTC).replace(tzinfo=None)).write(task.result_path())
        return folder
