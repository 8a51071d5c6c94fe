"""What a run publishes about itself. docs/status.schema.json is made from `RunStatus`."""

import json
from typing import Literal

import msgspec

from runner.outcome import Outcome
from runner.phrases import dollars, duration, size
from runner.project.plan import NodeResult, Wait

HISTORY = "history/"
STATUS, PLAN, REPORT = "status.json", "plan.json", "report.html"
DOCS_PAGE = "docs/index.html"

Stage = Literal["running", Outcome]


def run_file(run_id: str, name: str) -> str:
    return f"runs/{run_id}/{name}"


class RunSummary(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A run's line in the history. `exit_code`, `message`, `finished_at` and `seconds` come when it ends."""

    run_id: str
    job: str | None
    started_at: str
    outcome: Stage
    exit_code: int | None = None
    message: str | None = None
    finished_at: str | None = None
    seconds: float | None = None
    counts: dict[str, int]
    reused: int
    failed: list[str]
    bytes_billed: int
    slot_ms: int
    estimated_usd: float
    request_bytes_billed: int
    report: str | None
    # What the reused nodes took when they were built.
    saved_bytes: int | None = None
    saved_usd: float | None = None
    saved_seconds: float | None = None
    # For each column that alone kept models from being reused: how many.
    audit_candidates: dict[str, int] = {}
    # How many steps ran, and how many of `counts` are steps that warned and sources whose freshness was checked.
    steps: int = 0
    steps_warned: int = 0
    sources_checked: int = 0
    # The link to dbt's docs, if this run wrote them.
    docs: str | None = None
    # The figure is an upper bound: it holds the sizes of tables, in place of bytes that BigQuery hid.
    bytes_billed_is_bound: bool = False
    request_bytes_billed_is_bound: bool = False

    @property
    def savings(self) -> str:
        """What reuse saved, in words. Empty when nothing was."""
        parts = [f"{size(self.saved_bytes)} ({dollars(self.saved_bytes)})"] if self.saved_bytes else []
        parts += [duration(self.saved_seconds)] if self.saved_seconds else []
        return " and ".join(parts)


class RunStatus(RunSummary, frozen=True, kw_only=True, omit_defaults=True):
    """The status.json of a dbt-runner run. Later versions may add fields."""

    task_attempt: int
    fingerprint: str | None
    target: str | None
    nodes: dict[str, NodeResult]
    threads: int = 0
    waits: list[Wait] = []
    target_digest: str = ""
    defers: bool = False


if __name__ == "__main__":
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(dialect | msgspec.json.schema(RunStatus), indent=1))
