"""What an execution and its status.json mean for a task. Nothing here calls out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .plan_file import sha256_of
from .versions import AirflowException, AirflowFailException, AirflowSkipException

_GOOD = ("success", "pass", "warn", "no-op")
_OPEN = ("pending", "running")
_UNDONE = (*_OPEN, "skipped", "cancelled")
_SUMMARY = ("outcome", "message", "counts", "reused", "failed", "seconds", "bytes_billed", "report")
_SAVINGS = ("saved_bytes", "saved_usd", "saved_seconds")


@dataclass(frozen=True)
class Sight:
    """One look at an execution. `status` is empty until the runner has written it."""

    status: dict[str, Any]
    ended: bool
    cancelled: bool
    exited_well: bool
    max_retries: int
    remarks: str
    log_uri: str

    def __post_init__(self) -> None:
        if self.status.get("format", 1) != 1:
            raise AirflowFailException(f"status.json has format {self.status['format']}. Update dbt_runner_airflow.")

    @property
    def nodes(self) -> dict[str, dict[str, Any]]:
        return self.status.get("nodes") or {}

    @property
    def summary(self) -> dict[str, Any]:
        return {key: self.status.get(key) for key in (*_SUMMARY, *_SAVINGS)}

    def knowing(self, nodes: Iterable[str]) -> "Sight":
        """With these nodes under their true ids, if the runner has masked a secret in them."""
        if not (ids := {sha256_of(node): node for node in nodes if node not in self.nodes}):
            return self
        named = {ids.get(result.get("id_sha256", ""), node): result for node, result in self.nodes.items()}
        return replace(self, status=self.status | {"nodes": named})

    def status_of(self, node: str) -> str:
        return str(self.nodes.get(node, {}).get("status", "pending"))

    def unbuilt(self, nodes: Iterable[str]) -> list[str]:
        return [node for node in nodes if self.status_of(node) not in _GOOD]

    def failed(self, nodes: Iterable[str]) -> list[str]:
        return [node for node in self.unbuilt(nodes) if self.status_of(node) not in _UNDONE]

    def settles(self, nodes: Sequence[str]) -> bool:
        """Whether there is no more to wait for. With no `nodes`, the wait is for the execution's end."""
        if self.ended or not (nodes and self.nodes):
            return self.ended
        seen = self.knowing(nodes)
        if not seen.unbuilt(nodes) or any(node not in seen.nodes for node in nodes):
            return True
        # Cloud Run's next attempt may yet build what this one did not.
        is_last_attempt = self.status["task_attempt"] >= self.max_retries
        return is_last_attempt and bool(seen.failed(nodes)) and all(seen.status_of(n) not in _OPEN for n in nodes)

    def explain(self, nodes: Iterable[str]) -> str:
        """Why the run did not succeed, with the failures among `nodes`."""
        outcome = self.status.get("outcome", "running")
        if self.cancelled:
            lines = ["The execution was cancelled."]
        elif outcome != "running":
            lines = [f"The run's outcome is {outcome}: {self.status.get('message')}"]
        else:
            lines = ["The execution ended without recording an outcome." if self.ended else "The build goes on."]
        if self.ended and self.remarks:
            lines.append(f"Cloud Run: {self.remarks}")
        for node in self.failed(nodes):
            result = self.nodes[node]
            lines.append(f"{node} ({result.get('file')}): {result['status']}: {result.get('message')}")
        if report := self.status.get("report"):
            lines.append(f"Report: {report}")
        return "\n".join([*lines, f"Cloud Logging: {self.log_uri}"])

    def require_success(self) -> None:
        """Return only if the ended execution built its whole plan. Exit code 0 also covers idle and busy."""
        outcome = self.status.get("outcome") if self.exited_well and not self.cancelled else None
        if outcome == "idle":
            raise AirflowSkipException(self.status["message"])
        if outcome != "succeeded":
            raise AirflowException(self.explain(self.nodes))
