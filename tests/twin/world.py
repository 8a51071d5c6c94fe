"""One project, warehouse and store, and the judgement of every run in them.

Before each attempt the warehouse is copied to its twin. If the attempt ends green, plain dbt builds the same nodes
there, and the two warehouses must then be equal. That is sound since building a node twice gives what building it
once does. The nodes for which this is not so have rules of their own: blind appends, pagers and microbatch models.
"""

import json
from collections import Counter
from dataclasses import dataclass, field

from runner.project.plan import GOOD_STATUSES, UNDONE_STATUSES, display_name, kind_of
from tests.rig.processes import clean_environment
from tests.twin.appends import Appends
from tests.twin.changes import Changes
from tests.twin.faults import shorten_leases
from tests.twin.forks import run_dbt, run_runner
from tests.twin.verdict import Mismatch
from tests.twin.warehouse import Warehouse

# A day apart at every moment.
ZONES = ("Pacific/Honolulu", "Pacific/Kiritimati")


@dataclass
class Request:
    select: str
    # What makes its attempts one request: "trigger", "key" or "execution".
    by: str = "execution"
    reuse: str = "upstream"
    vars: dict = field(default_factory=dict)
    is_empty: bool = False
    name: str = field(default="", repr=False)
    attempts: int = field(default=0, repr=False)
    planned: set = field(default_factory=set, repr=False)
    # The random values that were there before it, and each pager's state after an attempt advanced it.
    old_noise: set = field(default_factory=set, repr=False)
    paged: dict = field(default_factory=dict, repr=False)


class Attempt:
    def __init__(self, code, log):
        self.log, self.is_killed = log, code < 0
        self.events = [json.loads(line) for line in log.split("\n")[:-1] if line.startswith("{")]
        self.outcome = "killed" if self.is_killed else "".join(e["outcome"] for e in self._all("run_finished"))
        self.planned = {node["unique_id"] for event in self._all("plan") for node in event["nodes"]}
        self.reused = {event["node"] for event in self._all("node_reused")}
        statuses = {event["node"]: event["status"] for event in self._all("node_finished")}
        self.built = {n for n, status in statuses.items() if status in GOOD_STATUSES and kind_of(n) != "operation"}
        self.failed = {n for n, status in statuses.items() if status not in GOOD_STATUSES | UNDONE_STATUSES}
        self.is_green = self.outcome == "succeeded"

    def _all(self, name):
        return [event for event in self.events if event["event"] == name]

    @property
    def transcript(self):
        return "\n".join(e.get("stack_trace", e["message"]) for e in self.events) or self.log


class World:
    def __init__(self, folder, project):
        self.project, self.folder = project, folder
        self.real, self._twin = Warehouse(folder / "real"), Warehouse(folder / "twin")
        self.real.create()
        self.tables = self.real.read()
        self.zone = ZONES[0]
        self.appends, self._changes = Appends(project), Changes(project)
        self.figures, self.story = Counter(), []
        self._paged = {}
        self._triggers = folder / "triggers"
        self._triggers.mkdir()
        self.set_file(1)

    def tell(self, event):
        self.story.append(event)

    def write_outside(self, *statements):
        self.tell("; ".join(statements))
        self.real.execute(*statements)
        self.tables = self.real.read()

    def drop(self, name):
        self.write_outside(f"drop {self.tables[name].kind} {name}")
        self.appends.forget(name)

    def set_file(self, amount):
        (self.folder / "rates.csv").write_text(f"amount\n{amount}\n")

    def change_day(self):
        self.zone = ZONES[self.zone == ZONES[0]]
        self.tell(f"another day, in {self.zone}")

    def upload(self, request):
        self.figures["triggers"] += 1
        (self._triggers / f"t{self.figures['triggers']}").touch()
        self.tell(f"upload t{self.figures['triggers']}")
        request.paged.clear()

    @property
    def pending(self):
        return sorted(path.name for path in self._triggers.glob("t*"))

    def attempt(self, request, fault=None, force=False):
        if not request.attempts:
            self.figures["requests"] += 1
            request.name = f"request{self.figures['requests']}"
            request.old_noise = {value for table in self.tables.values() for value in _noise(table)}
        request.attempts += 1
        triggers = self.pending if request.by == "trigger" else []
        self.project.write(self.folder / "project")
        self.real.copy_to(self._twin)
        before, owed = self.tables, self.appends.owed(triggers or [request.name])

        attempt = self._run(request, fault, force)
        self.tables = self.real.read()
        # Whatever came after it, deleting a trigger says that the build was complete.
        attempt.is_green |= not set(triggers) <= set(self.pending)
        request.planned |= attempt.planned
        self.appends.note_landings(owed, triggers, before, self.tables)
        if request.attempts == 1 and (attempt.planned or attempt.is_green):
            self._changes.check_plan(request, attempt.planned, before)
        if attempt.is_green and not request.is_empty:
            self._compare_with_twin(request, attempt, before, owed, triggers)
            self.appends.note_served(owed, request.planned)
        self._changes.note(request, attempt, self.tables)
        for pager in self.project.of_kind("pager"):
            if pager.name in self.tables and self.tables[pager.name] != before.get(pager.name):
                request.paged[pager.name] = self._paged[pager.name] = self._state_of(pager, self.tables)
        return attempt

    def _run(self, request, fault, force):
        execution = request.name if request.by == "execution" else f"{request.name}-{request.attempts}"
        env = self._environment(self.real) | {
            "DBT_SELECT": request.select,
            "DBT_RUNNER_REUSE": request.reuse,
            "DBT_RUNNER_STORE": str(self.folder / "store"),
            "DBT_RUNNER_LOG_FORMAT": "json",
            "DBT_RUNNER_MAX_ATTEMPTS": "99",
            "DBT_VARS": json.dumps(request.vars),
            "CLOUD_RUN_JOB": f"by-{request.by}",
            "CLOUD_RUN_EXECUTION": execution,
            "CLOUD_RUN_TASK_ATTEMPT": str(request.attempts - 1 if request.by == "execution" else 0),
            "TMPDIR": str(self.folder),
        }
        if request.by == "trigger":
            env["DBT_RUNNER_TRIGGER"] = f"{self._triggers}/"
        elif request.by == "key":
            env["DBT_RUNNER_RUN_KEY"] = request.name
        args = ["build", *["--force"] * force, *["--empty"] * request.is_empty]
        attempt = Attempt(*run_runner(args, env, self.folder, fault))
        # dbt only compiles these.
        attempt.built -= {node.unique_id for node in self.project.of_kind("ephemeral")}
        built, reused = (" ".join(sorted(map(display_name, nodes))) for nodes in (attempt.built, attempt.reused))
        self.tell(f"{request.name} {' '.join(args)} {request} {fault or ''}")
        self.tell(f"    {attempt.outcome}; built [{built}], reused [{reused}], failed {sorted(attempt.failed)}")
        self.figures.update({"runs": 1, "nodes built": len(attempt.built), "nodes reused": len(attempt.reused)})
        if attempt.is_killed:
            self.figures["kills"] += 1
            shorten_leases(self.folder / "store")
        # A run that only deletes the triggers of a complete build has no plan, and logs no node.
        elif attempt.is_green and attempt.planned:
            nodes = json.loads((self.folder / f"store/runs/{execution}/status.json").read_text())["nodes"]
            if (marked := {node for node, result in nodes.items() if "reused_from" in result}) != attempt.reused:
                raise Mismatch(f"The log says that {attempt.reused} were reused, and status.json says {marked}.")
        return attempt

    def _environment(self, warehouse):
        own = {"DBT_DUCKDB_PATH": str(warehouse.path), "BONUS": str(self.project.bonus), "TZ": self.zone}
        return clean_environment() | own

    def _compare_with_twin(self, request, attempt, before, owed, triggers):
        planned = [node for node in self.project.nodes.values() if node.unique_id in request.planned]
        nodes, unserved = set(request.planned), []
        for node in planned:
            if node.name in owed and not owed[node.name]:
                nodes.remove(node.unique_id)
                # Its rows had landed, which leaves its hook.
                self._twin.execute(f"update {node.name} set amount = 0 where amount is null")
            elif node.kind == "trigger_append" and triggers:
                unserved = owed[node.name]
            elif node.kind == "microbatch":
                self._twin.execute(f"drop table if exists {node.name}")
            elif node.unique_id in attempt.reused and self._has_paged(request.paged, node, before):
                nodes.remove(node.unique_id)
            elif node.unique_id not in attempt.planned and self._has_paged(self._paged, node, before):
                # A new upload asks afresh what has changed, and this has already run on its source as it is now.
                nodes.remove(node.unique_id)
        if nodes:
            self._build_twin(request, nodes, unserved)

        expected = self._twin.read()
        # The hook lists the nodes of a run, and the twin's are not always this attempt's.
        is_other_list = not nodes or attempt.planned != request.planned or (request.paged and request.attempts > 1)
        for name in sorted((expected.keys() | self.tables.keys()) - ({"raw.last_run"} if is_other_list else set())):
            found, wanted = (each[name].without("noise") if name in each else None for each in (self.tables, expected))
            if found != wanted:
                raise Mismatch(f"{name} is\n  {found}\nand plain dbt gives\n  {wanted}")
        for node in planned:
            if "noise" in node.uses and request.old_noise & _noise(self.tables[node.name]):
                raise Mismatch(f"{node.name} calls random(), and still has the values of an earlier request.")
        self.figures.update({"green runs": 1, "tables compared": sum(node.kind != "ephemeral" for node in planned)})

    def _build_twin(self, request, nodes, triggers):
        names = [f"unit_test:{n.split('.')[-1]}" if kind_of(n) == "unit_test" else n.split(".")[2] for n in nodes]
        args = ["build", "--select", *names, "--indirect-selection", "empty", "--vars", json.dumps(request.vars)]
        args += ["--target-path", str(self.folder / "target"), "--log-path", str(self.folder / "logs")]
        args += ["--log-level-file", "none", "--no-write-json", "--no-use-colors", "--quiet"]
        env = self._environment(self._twin) | {"DBT_RUN_TRIGGERS": json.dumps(triggers)}
        code, log = run_dbt(args, env, self.folder)
        self.figures["plain runs"] += 1
        if code:
            raise Mismatch(f"The run is green where plain dbt fails:\n{log}")

    def _has_paged(self, paged, node, tables):
        return node.name in paged and paged[node.name] == self._state_of(node, tables)

    def _state_of(self, pager, tables):
        return tables.get(pager.name), tables[f"raw.{pager.inputs[0]}"], self.project.recipe(pager, {})


def _noise(table):
    return set(table.column("noise")) if table.kind == "table" and "noise" in table.columns else set()
