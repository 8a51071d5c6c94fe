"""Every call to Google Cloud: start, find and cancel an execution, and read its status."""

import json
import logging
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

import requests
from airflow.providers.google.cloud.hooks.cloud_run import CloudRunHook
from airflow.providers.google.cloud.hooks.gcs import GCSHook
from google.api_core.client_options import ClientOptions
from google.api_core.exceptions import BadGateway, BadRequest, GatewayTimeout, NotFound
from google.api_core.retry import Retry, if_exception_type, if_transient_error
from google.cloud.run_v2 import Condition, Execution, ExecutionsClient, JobsClient

from .settings import SECRET, VARIABLES, variables
from .verdict import Sight

log = logging.getLogger(__name__)
# Google's own list of passing errors lacks these.
_is_lost_reply = if_exception_type(BadGateway, GatewayTimeout, requests.Timeout)
_RETRY = Retry(lambda error: if_transient_error(error) or _is_lost_reply(error), timeout=300)
# Never used to start an execution: that call is not idempotent.
_PATIENT: dict[str, Any] = {"retry": _RETRY, "timeout": 60}
_CLOCK_SKEW = timedelta(minutes=5)


class CloudRunJob:
    def __init__(
        self,
        project_id: str,
        region: str,
        job_name: str,
        use_regional_endpoint: bool = False,
        transport: Any = None,
        **login: Any,
    ) -> None:
        self._name = f"projects/{project_id}/locations/{region}/jobs/{job_name}"
        hook = CloudRunHook(**login)
        endpoint = f"{region}-run.googleapis.com:443" if use_regional_endpoint else None
        # Only newer providers know of other universes than Google's own.
        has_options = hasattr(hook, "get_client_options")
        options = hook.get_client_options(endpoint) if has_options else ClientOptions(api_endpoint=endpoint)
        client = {"credentials": hook.get_credentials(), "transport": transport or "rest", "client_options": options}
        self._jobs, self._executions = JobsClient(**client), ExecutionsClient(**client)
        self._storage = GCSHook(**login).get_conn()

    def launch(self, texts: Mapping[str, str], extra: Mapping[str, Any], since: datetime | None) -> tuple[Any, str]:
        """An execution with these settings, and its store. One that the task began after `since` is taken over."""
        container = self._jobs.get_job(name=self._name, **_PATIENT).template.template.containers[0]
        first, *sidecars = extra.get("container_overrides") or [{}]
        env = {entry["name"]: entry["value"] for entry in first.get("env", [])}
        args = first.get("args") or ([] if first.get("clear_args") else container.args)
        env |= variables(texts, _env_of(container) | env, [*container.command, *args], overridden=set(env))
        store = env[VARIABLES["store"]]

        for execution in self.running(texts.get("owner", texts["run_key"]), since) if since else ():
            found = _env_of(execution.template.containers[0])
            if all(found.get(name, "") == value for name, value in env.items()):
                log.info("Reattaching to %s.", execution.name)
                return execution, store
            self.cancel(execution.name)

        first = {"name": container.name, **first, "env": [{"name": k, "value": v} for k, v in env.items()]}
        overrides = {**extra, "container_overrides": [first, *sidecars]}
        return self._jobs.run_job(request={"name": self._name, "overrides": overrides}).metadata, store

    def running(self, run_key: str, since: datetime) -> Iterator[Any]:
        """The live executions of the task that has this key, from any round."""
        task = run_key.partition(".")[0] + "."
        for execution in self._executions.list_executions(parent=self._name, **_PATIENT):
            if execution.create_time < since - _CLOCK_SKEW:
                return  # The newest come first.
            env = _env_of(execution.template.containers[0])
            key = env.get(VARIABLES["owner"]) or env.get(VARIABLES["run_key"], "")
            if key.startswith(task) and not execution.completion_time and not _is_cancelled(execution):
                yield execution

    def cancel(self, execution: str) -> None:
        log.info("Cancelling %s.", execution)
        try:
            self._executions.cancel_execution(name=execution, **_PATIENT)
        except BadRequest as refusal:
            log.warning("It was not cancelled, and may have ended already: %s", refusal)

    def look(self, name: str, store: str) -> Sight:
        # The execution comes first: if it has ended, the status read after it is its last.
        execution = self._executions.get_execution(name=name, **_PATIENT)
        bucket, _, folder = store.removeprefix("gs://").partition("/")
        blob = self._storage.bucket(bucket).blob(f"{folder}runs/{name.rpartition('/')[2]}/status.json")
        try:
            status = json.loads(blob.download_as_bytes())
        except NotFound:
            status = {}
        return Sight(
            status=status,
            ended=bool(execution.completion_time),
            cancelled=_is_cancelled(execution),
            exited_well=execution.succeeded_count == execution.task_count,
            max_retries=execution.template.max_retries,
            remarks=" ".join(dict.fromkeys(c.message for c in execution.conditions if c.message)),
            log_uri=execution.log_uri,
        )


def _env_of(container: Any) -> dict[str, str]:
    return {entry.name: SECRET if "value_source" in entry else entry.value for entry in container.env}


def _is_cancelled(execution: Execution) -> bool:
    reasons = (Condition.ExecutionReason.CANCELLING, Condition.ExecutionReason.CANCELLED)
    return execution.cancelled_count > 0 or any(c.execution_reason in reasons for c in execution.conditions)
