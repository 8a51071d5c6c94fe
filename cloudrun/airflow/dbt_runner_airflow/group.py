"""A task per node, all fed by one execution."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from . import plan_file
from .settings import AROUND_THE_BUILD, as_texts, run_key
from .task import ExecutionTask
from .verdict import Sight
from .versions import AirflowException, AirflowFailException, TaskGroup, XCom
from .watch import Watch

_INHERITED = ("vars", "target", "full_refresh", "reuse", "audit_columns")
# They apply only to what the selection names, and the runner takes a node that is built alone as named.
_NO_ONE_OFF_FLAGS = {"full_refresh": "false", "empty": "", "sample": "", "event_time_start": "", "event_time_end": ""}


class DbtRunnerTaskGroup(TaskGroup):
    """`start`, a task for each node of the `plan` file with its tests, and `finish`.

    The selection is the plan file's, and so is `upstream_stop`. The other settings are as in DbtRunnerOperator,
    and other arguments are TaskGroup's. `group.task("orders")` is a node's task.
    """

    def __init__(
        self,
        group_id: str,
        *,
        plan: str | Path,
        project_id: str,
        region: str,
        job_name: str,
        reuse: str | None = None,
        audit_columns: str | Sequence[str] | None = None,
        vars: Mapping[str, Any] | str | None = None,
        target: str | None = None,
        full_refresh: bool | str | None = None,
        trigger: bool | str | Sequence[str] | None = None,
        before: bool | str | Sequence[str] | None = None,
        after: bool | str | Sequence[str] | None = None,
        wait: timedelta | int | str | None = None,
        overrides: Mapping[str, Any] | None = None,
        gcp_conn_id: str = "google_cloud_default",
        impersonation_chain: str | Sequence[str] | None = None,
        use_regional_endpoint: bool = False,
        transport: str | None = None,
        deferrable: bool = True,
        polling_period_seconds: float = 15,
        **kwargs: Any,
    ) -> None:
        super().__init__(group_id=group_id, **kwargs)
        planned = plan_file.read(Path(plan))
        given: dict[str, Any] = {
            "vars": vars,
            "target": target,
            "full_refresh": full_refresh,
            "trigger": trigger,
            "wait": wait,
        }
        given |= {"reuse": reuse, "audit_columns": audit_columns, "before": before, "after": after}
        job = {
            "project_id": project_id,
            "region": region,
            "job_name": job_name,
            "gcp_conn_id": gcp_conn_id,
            "impersonation_chain": impersonation_chain,
            "use_regional_endpoint": use_regional_endpoint,
            "transport": transport,
        }
        settings = planned.selection | {name: value for name, value in given.items() if value is not None}
        place: dict[str, Any] = {"dag": self.dag, "task_group": self}

        start = DbtStart(task_id="start", job=job, settings=settings, overrides=overrides or {}, **place)
        start.polling_period_seconds = polling_period_seconds

        expected = _Expected(planned.fingerprint, planned.nodes, planned.stops)

        def add(kind: type[_Follower], name: str, step: plan_file.Step, **more: Any) -> _Follower:
            task = kind(task_id=name, **place, **more)
            # Past Airflow's __setattr__, which is slow and has nothing to do for these.
            task.__dict__.update(
                start_id=start.task_id,
                step=step,
                expected=expected,
                deferrable=deferrable,
                polling_period_seconds=polling_period_seconds,
            )
            return task

        tasks = {node: add(DbtNode, step.name, step) for node, step in planned.steps.items()}
        for node, step in planned.steps.items():
            tasks[node].set_upstream([tasks[parent] for parent in step.after] or [start])
        leaves = [task for task in tasks.values() if not task.downstream_task_ids]
        appends = [node for node, step in planned.steps.items() if step.appends]
        add(DbtFinish, "finish", plan_file.Step(appends, []), trigger_rule="all_success").set_upstream(
            leaves or [start]
        )

    def task(self, name: str) -> Any:
        return self.get_child_by_label(name)


def _has_trigger(texts: Mapping[str, str]) -> bool:
    return texts.get("trigger", "false").lower() != "false"


class DbtStart(ExecutionTask):
    """Starts the execution and ends at once. Its XCom is what the group's other tasks go by."""

    template_fields = ("job", "settings", "overrides")

    def __init__(
        self, *, job: dict[str, Any], settings: dict[str, Any], overrides: Mapping[str, Any], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.job = job
        self.settings = settings
        self.overrides = overrides

    def execute(self, context: Any) -> None:
        texts = as_texts(self.settings)
        watch = self.launch(context, self.job, texts, self.overrides)
        shared = {"watch": asdict(watch), "texts": texts, "extra": self.overrides, "run_key": run_key(context)}
        context["ti"].xcom_push(key="shared", value=shared)


@dataclass(frozen=True)
class _Expected:
    """What the plan file says that the shared execution will be."""

    fingerprint: str
    nodes: frozenset[str]
    stops: frozenset[str]

    def has_nodes_of(self, sight: Sight) -> bool:
        found = set(filter(plan_file.has_task, sight.knowing(self.nodes | self.stops).nodes))
        # A stop whose table is missing is built with all that it needs, which no plan file can foresee.
        return found >= self.nodes if found & self.stops else found == self.nodes


class _Follower(ExecutionTask):
    start_id: str
    step: plan_file.Step
    expected: _Expected

    def shared(self, context: Any) -> Any:
        if shared := context["ti"].xcom_pull(task_ids=self.start_id, key="shared"):
            return shared
        raise AirflowFailException(f"{self.start_id} started no execution. Clear it with its downstream tasks.")

    def awaited(self) -> list[str]:
        return self.step.nodes

    def execute(self, context: Any) -> Any:
        watch = replace(Watch(**self.shared(context)["watch"]), nodes=self.awaited(), deadline=self.deadline())
        return self.follow(context, watch)

    def require_current_plan(self, sight: Sight, is_whole: bool) -> None:
        fingerprint = self.expected.fingerprint
        if sight.status.get("fingerprint") not in (None, fingerprint):
            problem = f"it is for the code {fingerprint}, and the image has {sight.status['fingerprint']}"
        elif is_whole and sight.nodes and not self.expected.has_nodes_of(sight):
            problem = "the execution planned other nodes, as other vars, another target or a default selector can cause"
        else:
            return
        raise AirflowFailException(
            f"The plan file is out of date: {problem}. Write it again with `dbt-runner plan --json`, "
            f"then clear {self.start_id} with its downstream tasks.\nCloud Logging: {sight.log_uri}"
        )


@dataclass(frozen=True)
class _Report:
    """What the shared execution made of a task's node, and the task's own run key when it said so."""

    status: str | None = None
    run_key: str | None = None


class DbtNode(_Follower):
    """Reports the shared execution's result once. Any later try builds the node in an execution of its own."""

    def execute(self, context: Any) -> Any:
        if context["ti"].try_number > 1 and (report := self._report(context)) and self._may_build_alone(report):
            return self._build_alone(context, report)
        return super().execute(context)

    def conclude(self, context: Any, watch: Watch, sight: Sight) -> Any:
        nodes, is_shared = self.step.nodes, bool(watch.nodes)
        sight = sight.knowing(nodes)
        self.require_current_plan(sight, is_whole=is_shared)
        report = self._note_report(context, sight) if is_shared and sight.nodes else None
        # As with the shared execution, one that holds other tasks' nodes is judged by this task's alone.
        is_own = not is_shared and all(node in nodes for node in filter(plan_file.has_task, sight.nodes))
        if is_own or (sight.ended and not sight.nodes and sight.exited_well):
            sight.require_success()
        if sight.failed(nodes):
            raise AirflowException(sight.explain(nodes))
        if unbuilt := sight.unbuilt(nodes):
            if report and self._follows_a_rebuild(context) and self._may_build_alone(report):
                return self._build_alone(context, report)
            # No retry: after a cancel or a crash, that would start an execution for every node.
            raise AirflowFailException(f"Not built: {', '.join(unbuilt)}. {sight.explain(sight.nodes)}")
        verdict = "Reused" if "reused_from" in sight.nodes[nodes[0]] else "Built"
        verdict = "Left as it is" if sight.status_of(nodes[0]) == "no-op" else verdict
        self.log.info("%s by %s. Cloud Logging: %s", verdict, watch.short_name, sight.log_uri)
        return {"execution": watch.short_name, "nodes": {node: sight.status_of(node) for node in nodes}}

    def _may_build_alone(self, report: _Report) -> bool:
        """Naming a seed behind a source would load it over whatever else has filled that table."""
        return report.status != "no-op" and (report.status == "error" or not self.step.is_behind_source)

    def _build_alone(self, context: Any, report: _Report) -> Any:
        shared = self.shared(context)
        settings, shared_key = shared["texts"], {"run_key": shared["run_key"]} if "run_key" in shared else {}
        if self.step.appends and report.status != "success" and _has_trigger(settings):
            # Rows that were added without the trigger would be added again by the run that serves it.
            texts = settings | shared_key | {"wait": "0"}
        else:
            texts = {name: text for name, text in settings.items() if name in _INHERITED}
            texts |= dict.fromkeys(AROUND_THE_BUILD, "false")
            texts["nodes"] = json.dumps(self.step.nodes)
            texts |= {} if self.step.is_selected else _NO_ONE_OFF_FLAGS
            # A model appends once for each run key. A retry is the shared run's work still, and a clear is new work.
            texts |= shared_key if report.run_key in (None, run_key(context)) else {}
        return self.follow(context, self.launch(context, shared["watch"]["job"], texts, shared["extra"]))

    def _follows_a_rebuild(self, context: Any) -> bool:
        """Whether what held this node back has since been built, by a task with an execution of its own."""
        parents = self.upstream_task_ids - {self.start_id}
        return any(context["ti"].xcom_pull(task_ids=parent, key="execution") for parent in parents)

    # The note is kept with `start`: a task's own XCom is erased at each try, and this must last as long as
    # the shared execution is the current one.
    def _report(self, context: Any) -> _Report | None:
        note = context["ti"].xcom_pull(task_ids=self.start_id, key=f"reported.{self.task_id}")
        # Version 0.1 noted only that there was one.
        return _Report(**note) if isinstance(note, dict) else _Report() if note else None

    def _note_report(self, context: Any, sight: Sight) -> _Report:
        if report := self._report(context):
            return report
        ti, report = context["ti"], _Report(sight.status_of(self.step.nodes[0]), run_key(context))
        place = {"dag_id": ti.dag_id, "task_id": self.start_id, "run_id": ti.run_id}
        XCom.set(key=f"reported.{self.task_id}", value=asdict(report), **place)
        return report


class DbtFinish(_Follower):
    """Waits for the execution's end, and answers for what no node's task does, such as the hooks.

    Its `step` names the models that only append.
    """

    def awaited(self) -> list[str]:
        return []

    def conclude(self, context: Any, watch: Watch, sight: Sight) -> Any:
        self.require_current_plan(sight, is_whole=True)
        sight = sight.knowing(self.expected.nodes)
        shared = self.shared(context)
        is_shared = watch.execution == shared["watch"]["execution"]
        # Every node's task has succeeded by now, so what this execution left was built by another.
        left = [node for node in sight.unbuilt(sight.nodes) if is_shared and node in self.expected.nodes]
        if not left or not self.expected.nodes.issuperset(sight.failed(sight.nodes)):
            sight.require_success()
        elif any(map(plan_file.is_dbt_command, sight.unbuilt(sight.nodes))):
            return self._resume(context, shared, left)
        return {"execution": watch.short_name, **sight.summary}

    def _resume(self, context: Any, shared: Any, left: list[str]) -> Any:
        """The steps after the build are still owed, and only a run of the whole request has them."""
        # A model appends once for each trigger. With none, a cleared task has appended under a run key of its own.
        if not _has_trigger(shared["texts"]) and not set(left).isdisjoint(self.step.nodes):
            raise AirflowFailException(
                "The steps after the build have not run, and resuming it could append the same rows again. "
                f"To run them, clear {self.start_id} with its downstream tasks."
            )
        texts = shared["texts"] | {"run_key": shared["run_key"], "wait": "0"}
        return self.follow(context, self.launch(context, shared["watch"]["job"], texts, shared["extra"]))
