"""One project, warehouse and store, and the judgement of every run in them.

Before each attempt the warehouse is copied to its twin. If the attempt ends green, plain dbt builds the same nodes
there, and the two warehouses must then be equal. That is sound where building a node twice gives what building it
once does. `Landings` says what is due for the other models. A microbatch model is built from nothing.
"""

import json
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from runner.project.plan import GOOD_STATUSES, UNDONE_STATUSES, display_name, kind_of
from tests.rig.processes import clean_environment
from tests.twin.changes import Changes
from tests.twin.faults import shorten_leases
from tests.twin.forks import run_dbt, run_runner
from tests.twin.kinds import KINDS, LOAD, NOISE, PUBLISH
from tests.twin.landings import Landings
from tests.twin.project import DAYS, EVENTS, date_of
from tests.twin.verdict import Mismatch
from tests.twin.warehouse import first_tables, new_day

# A day apart at every moment.
ZONES = ("Pacific/Honolulu", "Pacific/Kiritimati")


@dataclass
class Request:
    select: str
    # What makes its attempts one request: "trigger", "key" or "execution".
    by: str = "execution"
    reuse: str = "upstream"
    vars: dict = field(default_factory=dict)
    # "--empty" or "--full-refresh".
    flag: str | None = None
    # The first and last days of a backfill, which names every microbatch model.
    days: tuple | None = None
    name: str = field(default="", repr=False)
    attempts: int = field(default=0, repr=False)
    planned: set = field(default_factory=set, repr=False)
    unfinished: set = field(default_factory=set, repr=False)
    # The random values that were there before it.
    old_noise: set = field(default_factory=set, repr=False)

    @property
    def is_empty(self):
        return self.flag == "--empty"

    @property
    def window(self):
        if not self.days:
            return []
        return ["--event-time-start", str(date_of(self.days[0])), "--event-time-end", str(date_of(self.days[1] + 1))]

    def refreshes(self, node):
        config = KINDS[node.kind].config
        can = config.get("materialized") == "incremental" and config.get("full_refresh", True)
        return can and self.flag == "--full-refresh" and node.name in self.select.split()


_UNTOUCHED = {"materialized": "untouched"}
_NODE_ENDS = ("node_reused", "node_finished")


class Attempt:
    def __init__(self, code, log, fault, is_forced):
        self.code, self.log, self.fault, self.is_forced = code, log, fault, is_forced
        self.events = [json.loads(line) for line in log.split("\n")[:-1] if line.startswith("{")]
        self.outcome = "killed" if code < 0 else "".join(e["outcome"] for e in self._all("run_finished"))
        self.planned = {node["unique_id"] for event in self._all("plan") for node in event["nodes"]}
        # A run that sets triggers aside builds twice.
        self.builds = len(self._all("plan"))
        lists = [event["triggers"] for event in self._all("trigger") if "triggers" in event]
        self.first_list = [uri.rpartition("/")[2] for uri in lists[1]] if len(lists) > 1 else []
        last = {event["node"]: event["event"] for event in self.events if event["event"] in _NODE_ENDS}
        self.reused = {node for node, event in last.items() if event == "node_reused"}
        statuses = {event["node"]: event["status"] for event in self._all("node_finished")}
        good = {n for n, status in statuses.items() if status in GOOD_STATUSES}
        self.built = {n for n in good if kind_of(n) not in ("operation", "step")}
        self.failed = {n for n, status in statuses.items() if status not in GOOD_STATUSES | UNDONE_STATUSES}
        self.unfinished = self.planned - good - self.reused
        self.is_green = self.outcome == "succeeded"
        # The container, or only dbt.
        self.is_killed = self.outcome in ("killed", "error")
        self.duties = {}

    def _all(self, name):
        return [event for event in self.events if event["event"] == name]

    @property
    def transcript(self):
        return "\n".join(e.get("stack_trace", e["message"]) for e in self.events) or self.log


class World:
    def __init__(self, folder, project, real, twin):
        self.project, self.folder, self.real, self._twin = project, folder, real, twin
        self.zone, self.today = ZONES[0], project.first_today
        self.real.execute(*first_tables(project))
        self.landings, self.changes = Landings(project), Changes(project)
        self.figures, self.story = Counter(), [str(project)]
        self._triggers = folder / "triggers"
        self._triggers.mkdir()
        self.set_file(1)

    @cached_property
    def tables(self):
        return self.real.read()

    def tell(self, event):
        self.story.append(event)

    def write_outside(self, *statements):
        self.tell("; ".join(statements))
        self.real.execute(*statements)
        vars(self).pop("tables", None)

    def drop(self, name):
        kind = self.tables[name].kind
        # A view cannot be copied once its table is gone.
        self.real.copy_to(self._twin)
        self.write_outside(f"drop {kind} {name if '.' in name else f'marts.{name}'}")
        self.landings.forget(name)

    def set_file(self, amount):
        (self.folder / "rates.csv").write_text(f"amount\n{amount}\n")

    def change_zone(self):
        """The date changes in SQL and Jinja, though no time passes."""
        self.zone = ZONES[self.zone == ZONES[0]]
        self.tell(f"another date, in {self.zone}")

    def pass_days(self, count):
        """The day that ends gets the rest of its events."""
        rest = f"update raw.{EVENTS} set amount = amount + 1 where id = {self.today}"
        self.write_outside(rest, *map(new_day, range(self.today + 1, self.today + count + 1)))
        self.today += count
        self.tell(f"it is day {self.today}")

    def upload(self):
        self.figures["triggers"] += 1
        (self._triggers / f"t{self.figures['triggers']}").touch()
        self.tell(f"upload t{self.figures['triggers']}")

    def withdraw_triggers(self):
        for name in self.pending:
            (self._triggers / name).unlink()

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
        before = self.tables
        self.real.copy_to(self._twin)

        attempt = self._run(request, fault, force)
        self.tables = self.real.read()
        # Whatever came after it, setting out to delete a trigger says that the build was complete.
        is_deleting = attempt.outcome == "killed" and getattr(fault, "method", "") == "delete"
        attempt.is_green |= is_deleting or not set(triggers) <= set(self.pending)
        request.planned |= attempt.planned
        attempt.duties = self.landings.judge(request, attempt, triggers, before, self.tables)
        if request.attempts == 1 and (attempt.planned or attempt.is_green):
            self.changes.check_plan(request, attempt.planned, before)
        if attempt.outcome == "idle":
            # It only deleted the triggers of a complete build, and answers for nothing that has changed since.
            if request.unfinished:
                raise Mismatch(f"The triggers are gone, though {request.unfinished} had not finished.")
        elif attempt.is_green and not request.is_empty:
            self._build_twin(request, attempt, triggers)
            self._compare(request, attempt)
        request.unfinished = attempt.unfinished if attempt.planned else request.unfinished
        self.changes.note(request, attempt, self.tables)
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
        if self.project.loader == "step":
            env |= {"DBT_RUNNER_BEFORE": "run-operation load", "DBT_RUNNER_AFTER": "run-operation publish"}
        args = list(filter(None, ["build", "--force" * force, request.flag, *request.window]))
        attempt = Attempt(*run_runner(args, env, self.folder / "project", fault, DAYS - self.today), fault, force)
        # dbt only compiles these.
        attempt.built -= {node.unique_id for node in self.project.of_kind("ephemeral")}
        built, reused = (" ".join(sorted(map(display_name, nodes))) for nodes in (attempt.built, attempt.reused))
        self.tell(f"{request.name} {' '.join(args)} {request} {fault or ''}")
        self.tell(f"    {attempt.outcome}; built [{built}], reused [{reused}], failed {sorted(attempt.failed)}")
        self.figures.update({"runs": 1, "nodes built": len(attempt.built), "nodes reused": len(attempt.reused)})
        self.figures.update({"kills": int(attempt.is_killed), "forced runs": int(force)})
        self.figures["full refreshes and backfills"] += bool(request.days or request.flag == "--full-refresh")
        if attempt.outcome == "killed":
            shorten_leases(self.folder / "store")
        # A run that only deletes the triggers of a complete build has no plan, and logs no node.
        elif attempt.is_green and attempt.planned:
            nodes = json.loads((self.folder / f"store/runs/{execution}/status.json").read_text())["nodes"]
            if (marked := {node for node, result in nodes.items() if "reused_from" in result}) != attempt.reused:
                raise Mismatch(f"The log says that {attempt.reused} were reused, and status.json says {marked}.")
        return attempt

    def _environment(self, warehouse):
        return clean_environment() | warehouse.env | self.project.env | {"TZ": self.zone}

    def _planned(self, request):
        return [node for node in self.project.nodes.values() if node.unique_id in request.planned]

    def _build_twin(self, request, attempt, triggers):
        configs, unserved, has_steps = {}, [], self.project.loader == "step"
        for node in self._planned(request):
            if node.kind == "microbatch" and not request.days:
                self._twin.execute(f"drop table if exists marts.{node.name}")
            elif request.refreshes(node):
                configs[node.name] = {"full_refresh": True}
            elif duty := attempt.duties.get(node.name):
                self._twin.execute(*duty.hooks)
                configs[node.name] = {} if duty.runs else dict(_UNTOUCHED)
                if request.attempts > 1 and node.unique_id in attempt.reused:
                    # If it has finished with no row to add, a retry owes it only the rows that it would add now.
                    configs[node.name]["pre_hook"] = []
                unserved = duty.owed if node.kind == "trigger_append" and triggers else unserved
        builds = [configs]
        if attempt.builds > 1:
            # The triggers that the model has served come first, and the others have a build of their own.
            owed = {node.name: set(attempt.duties[node.name].owed) for node in self.project.of_kind("adds")}
            fed, first = self.landings.fed, set(attempt.first_list)
            builds = [
                configs | {name: _UNTOUCHED for name in owed.keys() & fed if owed[name].isdisjoint(first)},
                dict.fromkeys(owed.keys() - fed, _UNTOUCHED),
            ]
        for configs in builds:
            self._twin.execute(*LOAD * has_steps)
            if request.planned:
                self.project.write(self.folder / "plain", configs)
                self._run_dbt(request, unserved)
            self._twin.execute(*PUBLISH * has_steps)

    def _run_dbt(self, request, triggers):
        nodes = request.planned
        names = [f"unit_test:{n.split('.')[-1]}" if kind_of(n) == "unit_test" else n.split(".")[2] for n in nodes]
        args = ["build", "--select", *names, "--indirect-selection", "empty", "--vars", json.dumps(request.vars)]
        args += [*request.window, "--threads", "1", "--log-level-file", "none", "--no-write-json", "--no-use-colors"]
        env = self._environment(self._twin) | {"DBT_RUN_TRIGGERS": json.dumps(triggers)}
        code, log = run_dbt([*args, "--quiet"], env, self.folder / "plain", DAYS - self.today)
        self.figures["plain runs"] += 1
        if code:
            raise Mismatch(f"The run is green where plain dbt fails:\n{log}")

    def _compare(self, request, attempt):
        expected, planned = self._twin.read(), self._planned(request)
        # The hook lists the nodes of a run, and the twin's are not always this attempt's.
        unequal = {"raw.last_run"} if attempt.planned != request.planned else set()
        for name in sorted((expected.keys() | self.tables.keys()) - unequal):
            found, wanted = (each[name].without("noise") if name in each else None for each in (self.tables, expected))
            if found != wanted:
                raise Mismatch(f"{name} is\n  {found}\nand plain dbt gives\n  {wanted}")
        for node in planned:
            if NOISE.keys() & node.uses and request.old_noise & _noise(self.tables[node.name]):
                raise Mismatch(f"{node.name} differs in every run, and still has the values of an earlier request.")
        self.figures.update({"green runs": 1, "tables compared": sum(node.kind != "ephemeral" for node in planned)})


def _noise(table):
    return set(table.column("noise")) if table.kind == "table" and "noise" in table.columns else set()
