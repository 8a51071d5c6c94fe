"""Writes the records of runs that never took place, to fill a store's history."""

import random
import time

import msgspec

from runner.coordination.lease import Holder
from runner.phrases import estimated_usd, timestamp
from runner.reporting.history import HistoryEntry, Job, entry_name
from runner.reporting.status import RunStatus
from runner.store.documents import _encode
from runner.store.location import Location


class Past:
    """`store` is a folder, or a function that takes a name and its bytes."""

    def __init__(self, store, now=None):
        self.now = now or time.time()
        self._store = store
        self._chance = random.Random(0)

    def _put(self, name, body):
        if callable(self._store):
            self._store(name, _encode(body))
        else:
            (self._store / name).parent.mkdir(parents=True, exist_ok=True)
            (self._store / name).write_bytes(_encode(body))

    def run(self, job, work, ago, outcome="succeeded", seconds=1, nodes=None, message=None, renewed_ago=None):
        """With no `work`, as a release before this one wrote it."""
        start, nodes = self.now - ago, nodes or {}
        run_id = f"{job or 'local'}-{self._chance.randrange(16**6):06x}"
        totals = {
            name: sum(result.get(name, 0) for result in nodes.values())
            for name in ("bytes_billed", "saved_bytes", "saved_seconds")
        }
        fields = {"run_id": run_id, "job": job, "started_at": timestamp(start), "outcome": outcome, **totals}
        fields |= {"counts": {}, "reused": 0, "failed": [], "slot_ms": 0, "request_bytes_billed": 0, "task_attempt": 0}
        fields |= {"estimated_usd": estimated_usd(totals["bytes_billed"]), "fingerprint": None, "target": None}
        folder = "https://storage.cloud.google.com/b" if callable(self._store) else Location(None, str(self._store))
        fields |= {"report": f"{folder}/runs/{run_id}/report.html", "nodes": nodes, "work": work}
        if outcome != "running":
            fields |= {"finished_at": timestamp(start + seconds), "seconds": seconds, "message": message}
        if renewed_ago is not None:
            fields["lease"], renewed_at = f"leases/{run_id}.json", timestamp(self.now - renewed_ago)
            self._put(fields["lease"], Holder(run_id, 0, job, timestamp(start), 600, renewed_at=renewed_at))
        name = entry_name(start, run_id, Job(job, work))
        self._put(name if work else f"{name.rsplit('.', 2)[0]}.json", msgspec.convert(fields, HistoryEntry))
        self._put(f"runs/{run_id}/status.json", msgspec.convert(fields, RunStatus))
        return run_id


def six_jobs(past):
    """500 runs. One job is failing, one was killed and one is running."""
    chance = random.Random(1)
    jobs = [
        ("dbt-orders", "tag:hourly", 1, 310, "stg_orders stg_payments fct_orders fct_order_items"),
        ("dbt-web", "+fct_sessions", 3, 100, "stg_web_events int_sessions_stitched_by_device fct_sessions"),
        ("dbt-finance", "tag:finance, except tag:slow", 24, 40, "stg_invoices fct_revenue dim_accounts"),
        ("dbt-nightly", "all models", 24, 40, "dim_customers dim_products customer_lifetime_value"),
        ("dbt-forecast", "selector:weekly", 168, 8, "demand_forecast"),
        ("dbt-orders", "fct_orders, backfill", 200, 2, "fct_orders"),
    ]
    for place, (job, work, hours, runs, models) in enumerate(jobs):
        weights = {f"model.shop.{model}": chance.uniform(0.2, 3) * hours**0.5 for model in models.split()}
        for number in range(runs):
            ago, nodes, seconds = (number + 0.2) * hours * 3600, {}, 8
            outcome = "failed" if chance.random() < 0.05 and number else "succeeded"
            outcome = {(2, 0): "failed", (2, 1): "failed", (1, 0): "running", (4, 0): "running"}.get(
                (place, number), outcome
            )
            for node, weight in weights.items() if outcome != "running" else ():
                took, billed = round(weight * chance.uniform(15, 30), 1), int(weight * chance.uniform(3e10, 4e10))
                nodes[node] = {"status": "success", "started_at": past.now - ago + seconds}
                if outcome == "failed" and node == list(weights)[-1]:
                    nodes[node]["status"] = "error"
                elif ".stg_" in node and chance.random() < 0.6:
                    nodes[node] |= {"reused_from": "earlier", "saved_seconds": took, "saved_bytes": billed}
                else:
                    nodes[node] |= {"seconds": took, "bytes_billed": billed}
                    seconds += took
            message = f"1 node failed: {models.split()[-1]}. Unrecognized name: region_code at [14:5]"
            renewed_ago = {1: 0, 4: ago - 100}[place] if outcome == "running" else None
            past.run(job, work, ago, outcome, seconds, nodes, message, renewed_ago)
