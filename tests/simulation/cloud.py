"""A simulated bucket, warehouse and dbt, shared by any number of real supervisors."""

import bisect
import json
import random
import signal
from dataclasses import dataclass, field

from runner.execution import Execution
from runner.logs import Log
from runner.logs.masking import Mask
from runner.project.fingerprint import Code
from runner.records import trigger_token
from runner.run.services import Services
from runner.run.supervisor import supervise
from runner.settings.options import RawSettings
from runner.store.base import ABSENT, Conflict, Entry, Page, Stored, Unavailable
from runner.store.markers import tokens_in
from tests.rig.processes import ROOT
from tests.simulation.dbt import SimulatedDbt
from tests.simulation.scheduler import Process, Scheduler
from tests.simulation.warehouse import SimulatedWarehouse

TTL = 9
BOARD = "_dbt_runner/lock.json"
LEASES = "_dbt_runner/leases/"
# One job waits for both feeds, and then writes the marker that another job waits for.
FEEDS, NEXT = ("c/orders", "d/"), "a/ready"


@dataclass(frozen=True)
class Upload:
    name: str
    generation: str
    # How many uploads there had been, with this one.
    number: int

    @property
    def token(self):
        return trigger_token(f"gs://sim/{self.name}", self.generation)


@dataclass(eq=False)
class SimulatedRun:
    execution: Execution
    env: dict
    process: Process
    started_at: float
    pending_at_start: list
    ended_at: float | None = None
    ending: object = None
    workers: list = field(default_factory=list)
    records: list = field(default_factory=list)
    spent_at_listing: frozenset = frozenset()

    @property
    def outcome(self):
        return str(self.ending.outcome) if self.ending else "killed"

    @property
    def built(self):
        return [record["node"].split(".")[-1] for record in self.records if record["event"] == "node_finished"]

    def said(self, event):
        return " ".join(record["message"] for record in self.records if record["event"] == event)

    def write(self, record):
        if self.process.alive:
            self.records.append(record)

    def show_running(self, nodes):
        pass


class Cloud:
    """`fault(run, verb, name)` names what befalls a storage call, if anything. `violations` must stay empty."""

    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.scheduler = Scheduler()
        self.warehouse = SimulatedWarehouse(self)
        self.objects = {}
        self.uploads = {}
        self.runs = []
        self.calls = 0
        self.violations = []
        self.throttled = []
        self._heard = set()
        self._ended = 0
        self._written_at = {}
        # The nodes whose code has been edited.
        self.edited = set()
        self.fault = lambda run, verb, name: None
        self._sorted_names = None
        self._lease_writers = {}
        # The generations that runs have written to NEXT, and how many builds were complete at its last upload.
        self.markers = []
        self._announced = 0
        # The feeds of each complete build, and those of the builds that have begun to consume theirs.
        self._served_together = []
        self.spent = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.scheduler.close()

    @property
    def time(self):
        return self.scheduler.time

    def code_of(self, node):
        return str(node in self.edited)

    def put(self, name, data):
        if name not in self.objects:
            self._sorted_names = None
        self.objects[name] = Stored(data, str(self.random.getrandbits(60) + 1))
        return self.objects[name].generation

    def upload(self, name, data=b"go"):
        generation = self.put(name, data)
        self.uploads[generation] = Upload(name, generation, self.warehouse.load_source())
        if name == NEXT:
            self._announced = len(self.warehouse.complete)
        return generation

    def names(self, prefix):
        names = self._sorted_names = self._sorted_names or sorted(self.objects)
        span = names[bisect.bisect_left(names, prefix) : bisect.bisect_left(names, prefix + "\U0010ffff")]
        return [name for name in span if name in self.objects]

    def document(self, suffix):
        (name,) = [name for name in self.objects if name.endswith(suffix)]
        return name, json.loads(self.objects[name].data)

    def pending(self, trigger):
        return [self.uploads[self.objects[name].generation] for each in _each(trigger) for name in self.names(each)]

    def due(self, trigger):
        """Whether a run has something to serve: not while a feed is missing."""
        return all(self._due_by_feed(trigger))

    def _due_by_feed(self, trigger):
        if isinstance(trigger, str):
            return [self.pending(trigger)]
        return [[upload for upload in self.pending(each) if upload.token not in self.spent] for each in _each(trigger)]

    def start(self, trigger="a/ready", run_id=None, task_attempt=0, task_index=0, force=False, **env):
        env = {
            "DBT_PROJECT_DIR": str(ROOT / "tests/projects/shop"),
            "DBT_RUNNER_STORE": "gs://sim/_dbt_runner/",
            "DBT_RUNNER_TRIGGER": json.dumps([f"gs://sim/{each}" for each in _each(trigger)]) if trigger else "",
            "DBT_RUNNER_LOCK_TTL": str(TTL),
            **env,
        }
        execution = Execution(run_id or f"run-{len(self.runs)}", "job", True, task_index, task_attempt)
        process = Process(self.scheduler, self.random.uniform(0, 1e5), self.random.uniform(-600, 600))
        run = SimulatedRun(execution, env, process, self.time, self._due_by_feed(trigger))
        services = Services(
            clock=process,
            backend_for=lambda location: Bucket(self, run, location),
            scan=lambda *_: Code(str(sorted(self.edited))),
            launch=lambda settings: SimulatedDbt(self, run, settings),
            bigquery=lambda *_: self.warehouse.client(run),
        )

        def main():
            ending = supervise(RawSettings({}, env), execution, services, Log(run, execution, Mask()), force)
            if process.alive:
                run.ending = ending
                self.kill(run)

        self.runs.append(run)
        process.spawn(main)
        return run

    def kill(self, run):
        if run.process.alive:
            run.process.alive, run.ended_at = False, self.time
            self._ended += 1
            for worker in run.workers:
                worker.kill()

    def stop(self, run):
        run.process.request_stop(signal.SIGTERM)

    def finish(self):
        self.scheduler.run(until=lambda: self._ended == len(self.runs) or self.time > 5e5)
        assert all(run.ended_at is not None for run in self.runs), "a run never ended"

    def until(self, condition):
        self.scheduler.run(until=lambda: condition() or self.time > 5e5)
        assert condition()

    def advance(self, seconds):
        target = self.time + seconds
        self.scheduler.at(target, lambda: None)
        self.scheduler.run(until=lambda: self.time >= target)

    def run(self, *args, **named):
        run = self.start(*args, **named)
        self.finish()
        assert not self.violations
        return run

    def check_lease_write(self, run, name, data):
        """No two live holders: a lease changes hands only when released, or its holder is dead or silent."""
        holder, written_at = self._lease_writers.get(name, (None, 0.0))
        if holder and holder is not run and holder.process.alive and self.time - written_at < TTL:
            self.violations.append(f"{run.execution.run_id} took the lock from a live holder")
        self._lease_writers[name] = (None if json.loads(data)["released"] else run), self.time

    def check_write_rate(self, name):
        """Storage refuses a second write within a second."""
        if self.time - self._written_at.get(name, -1) < 1:
            self.throttled.append(name)
            raise Unavailable("429")
        self._written_at[name] = self.time

    def check_order(self, run, order):
        """A build for the feeds has them all, and none that an earlier build has begun to consume."""
        if not all(feed in run.env["DBT_RUNNER_TRIGGER"] for feed in FEEDS) or order.was_complete:
            return
        tokens = set(*order.pending.values()) - run.spent_at_listing
        names = [upload.name for upload in self.uploads.values() if upload.token in tokens]
        if not all(any(name.startswith(feed) for name in names) for feed in FEEDS):
            self.violations.append(f"built with a feed missing or used up: {names}")

    def note_complete(self, uploads, order):
        self.warehouse.complete.append((uploads, frozenset(order.triggers)))
        if any(uri.removeprefix("gs://sim/").startswith(FEEDS) for uri in order.triggers):
            self._served_together.append(set(next(iter(order.pending.values()))))

    def write_marker(self, name, data):
        if not self.warehouse.complete:
            self.violations.append("the next job was started before any build was complete")
        self.markers.append(self.upload(name, data))
        return self.markers[-1]

    def check_deletion(self, run, stored):
        upload = self.uploads[stored.generation]
        # A marker that is written again for the same requests is the same trigger.
        listed = set(tokens_in(stored.data))
        if not (self.warehouse.has_served(upload) or (listed and listed <= self._heard)):
            self.violations.append(f"deleted without a complete build: {upload}")
        self._heard |= listed
        self.spent |= next((tokens for tokens in reversed(self._served_together) if upload.token in tokens), set())
        if run.env.get("DBT_RUNNER_NEXT_TRIGGER") and not self.warehouse.has_served(upload, within=self._announced):
            self.violations.append(f"consumed before the next job was started: {upload}")


def _each(trigger):
    return [trigger] if isinstance(trigger, str) else trigger or []


class Bucket:
    write_interval = 1.0

    def __init__(self, cloud, run, location):
        self.location = location
        self._cloud = cloud
        self._run = run

    def _call(self, verb, name, effect):
        cloud, process, name = self._cloud, self._run.process, self.location.path + name
        cloud.calls += 1
        fault = cloud.fault(self._run, verb, name)
        if fault == "crash before":
            cloud.kill(self._run)
        process.sleep({"slow": cloud.random.uniform(1, 20), "hang": 1e6}.get(fault, cloud.random.uniform(0.01, 0.09)))
        if fault == "error":
            raise Unavailable("503")
        try:
            return effect(name)
        finally:
            if fault == "crash after":
                cloud.kill(self._run)
                process.sleep(0)
            if fault == "lost reply":
                raise Unavailable("connection reset")

    def _require(self, name, generation):
        found = self._cloud.objects.get(name)
        if generation not in (None, found.generation if found else ABSENT):
            raise Conflict(name)

    def read(self, name):
        return self._call("read", name, self._cloud.objects.get)

    def write(self, name, data, if_generation):
        def effect(name):
            if if_generation is None and self._run in self._cloud.runs and not name.startswith("_dbt_runner/runs/"):
                self._cloud.violations.append(f"{name} was written with no precondition")
            self._require(name, if_generation)
            self._cloud.check_write_rate(name)
            if name.startswith(LEASES) or name.endswith("/hooks.json"):
                self._cloud.check_lease_write(self._run, name, data)
            if name == BOARD and self._run.workers:
                self._run.workers[-1].ticket = json.loads(data)["next_number"] - 1
            return (self._cloud.put if name.startswith("_dbt_runner/") else self._cloud.write_marker)(name, data)

        return self._call("write", name, effect)

    def delete(self, name, if_generation):
        def effect(name):
            if name in self._cloud.objects:
                self._require(name, if_generation)
                self._cloud.check_deletion(self._run, self._cloud.objects.pop(name))

        self._call("delete", name, effect)

    def page(self, prefix, token, size, recursive):
        def effect(prefix):
            if prefix.startswith(FEEDS):
                self._run.spent_at_listing = frozenset(self._cloud.spent)
            names = [name for name in self._cloud.names(prefix) if name > (token or "")]
            found = {name.removeprefix(self.location.path): self._cloud.objects[name] for name in names[:size]}
            entries = [Entry(name, stored.generation, len(stored.data)) for name, stored in found.items()]
            return Page(entries, names[size - 1] if len(names) > size else None)

        return self._call("list", prefix, effect)
