"""One task for one whole run."""

import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

from airflow.providers.google.cloud.operators.cloud_run import CloudRunExecuteJobOperator

from .settings import as_texts
from .task import ExecutionTask
from .verdict import Sight
from .watch import Watch

_SETTINGS = (
    *("select", "exclude", "selector", "upstream", "upstream_stop", "reuse", "audit_columns"),
    *("vars", "target", "full_refresh", "trigger", "wait", "before", "after"),
)
_JOB = ("project_id", "region", "job_name", "gcp_conn_id", "impersonation_chain", "use_regional_endpoint", "transport")


class DbtRunnerOperator(ExecutionTask, CloudRunExecuteJobOperator):
    """Run a dbt-runner job. A retry resumes or reattaches, and killing the task cancels the execution.

    An argument left at None keeps the job's own setting. `trigger` is one or several locations, and `before` and
    `after` one or several dbt commands. Each of the three can also be True for the job's own or False for none, and
    with a selection it defaults to none. `upstream_stop` can be False for none. Other arguments are
    CloudRunExecuteJobOperator's.
    """

    template_fields = (*CloudRunExecuteJobOperator.template_fields, *_SETTINGS)  # type: ignore[assignment]

    def __init__(
        self,
        *,
        select: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        selector: str | None = None,
        upstream: bool | str | None = None,
        upstream_stop: str | Sequence[str] | Literal[False] | None = None,
        reuse: str | None = None,
        audit_columns: str | Sequence[str] | None = None,
        vars: Mapping[str, Any] | str | None = None,
        target: str | None = None,
        full_refresh: bool | str | None = None,
        trigger: bool | str | Sequence[str] | None = None,
        before: bool | str | Sequence[str] | None = None,
        after: bool | str | Sequence[str] | None = None,
        wait: timedelta | int | str | None = None,
        use_regional_endpoint: bool = False,
        transport: Literal["rest", "grpc"] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        # Google's operator takes these two only in newer providers.
        self.use_regional_endpoint = use_regional_endpoint
        self.transport = transport
        self.select = select
        self.exclude = exclude
        self.selector = selector
        self.upstream = upstream
        self.upstream_stop = upstream_stop
        self.reuse = reuse
        self.audit_columns = audit_columns
        self.vars = vars
        self.target = target
        self.full_refresh = full_refresh
        self.trigger = trigger
        self.before = before
        self.after = after
        self.wait = wait
        # Noted before rendering, since a native template can render to None.
        self._given = [name for name in _SETTINGS if getattr(self, name) is not None]

    def deadline(self) -> float | None:
        limits = [super().deadline(), self.timeout_seconds and time.time() + float(self.timeout_seconds)]
        return min(filter(None, limits), default=None)

    def execute(self, context: Any) -> Any:
        given = {name: getattr(self, name) for name in _SETTINGS}
        texts = as_texts({name: value for name, value in given.items() if value is not None or name in self._given})
        job = {name: getattr(self, name) for name in _JOB}
        return self.follow(context, self.launch(context, job, texts, self.overrides or {}))

    def conclude(self, context: Any, watch: Watch, sight: Sight) -> dict[str, Any]:
        # Older providers have no `verbose`.
        if getattr(self, "verbose", False):
            self._log_container_output(watch.short_name)
        summary = {"execution": watch.short_name, **sight.summary}
        context["ti"].xcom_push(key="summary", value=summary)
        sight.require_success()
        self.log.info("%s", summary["message"])
        return summary
