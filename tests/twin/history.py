"""A seeded random history: requests with faults and retries, and changes before and in the middle of them."""

import random
from datetime import timedelta

from runner.project.plan import display_name
from tests.twin.events import Events
from tests.twin.faults import COMMIT, HOOK, WRITE, StatementFault, StoreFault
from tests.twin.project import APPENDS, EVENTS, SOURCES, first_day, random_project
from tests.twin.verdict import Mismatch
from tests.twin.world import Request

# A history takes no new request after this many runs of the runner.
_RUNS = 5
_MOST_ATTEMPTS = 8
_CHANGED = ("state:modified+", "source_status:fresher+", "state:modified+ source_status:fresher+")


def random_history(seed):
    """Give a project, and the function that plays the history in its world."""
    chance = random.Random(seed)
    return random_project(chance), lambda world: _History(world, chance).play()


class _History:
    def __init__(self, world, chance):
        self._world, self._project, self._chance = world, world.project, chance
        self._events = Events(world, chance)

    def play(self):
        chance, events = self._chance, self._events
        request = self._request(self._project.nodes)
        self._serve(request, trouble=0.35)
        while self._world.figures["runs"] < _RUNS:
            # A key that has completed is asked for again, and only its sources are no longer forgiven.
            is_repeat = request.by == "key" and chance.random() < 0.3
            for _ in range(chance.randint(1, 3)):
                chance.choice([events.edit, events.move_source, events.tamper, events.edit, events.move_unlisted])()
            if chance.random() < 0.25:
                self._world.change_day()
            if not is_repeat:
                events.drop_hook_table()
                if chance.random() < 0.15:
                    self._other_job()
                request = self._request()
            self._serve(request, trouble=0.5)

    def _request(self, names=None):
        chance, project = self._chance, self._project
        if names is None and chance.random() < 0.25:
            names, terms = project.nodes, [chance.choice(_CHANGED)]
        else:
            stored = [name for name, node in project.nodes.items() if node.kind != "ephemeral"]
            ends = [name for name in stored if project.descendants([name]) == {name}]
            wanted = names or [*chance.sample(ends, chance.randint(1, len(ends))), chance.choice(stored)]
            names = terms = [name for name in stored if name in wanted]
        # A blind append runs only when named.
        appends = [node.name for node in project.of_kind(*APPENDS) if node.name in project.lineage(names)]
        return Request(
            " ".join(sorted({*terms, *appends})),
            by=chance.choices(["trigger", "key", "execution"], [3, 2, 1])[0],
            reuse=chance.choices(["upstream", "all", "none"], [5, 5, 1])[0],
            vars={"rate": 50} if chance.random() < 0.12 else {},
        )

    def _other_job(self):
        """One attempt, with no fault of its own."""
        chance, project = self._chance, self._project
        request = self._request([chance.choice([n.name for n in project.nodes.values() if n.kind != "ephemeral"])])
        request.by, request.vars = "execution", chance.choice([{}, {"rate": 70}, {"rate": 70}])
        # Under --empty an append would use up its turn, and a microbatch model would have empty days for good.
        lineage = project.lineage(request.select.split())
        is_safe = not any(node.name in lineage for node in project.of_kind(*APPENDS, "microbatch"))
        request.is_empty = is_safe and chance.random() < 0.35
        attempt = self._world.attempt(request)
        self._expect_green(attempt, excused=self._events.is_anything_broken or self._events.trimmed)

    def _serve(self, request, trouble):
        chance, world, events = self._chance, self._world, self._events
        if request.by == "trigger":
            for _ in range(chance.choice([1, 1, 2])):
                world.upload(request)
        faults = 0
        if chance.random() < trouble:
            faults = chance.choice([0, 1, 1, 1, 2])
            if not faults or chance.random() < 0.15:
                events.break_something()
        force = False
        for _ in range(_MOST_ATTEMPTS):
            fault, before = self._fault(request) if faults > 0 else None, world.tables
            attempt = world.attempt(request, fault, force)
            faults -= 1
            # After a kill some triggers may be left, or none.
            if attempt.is_green and not world.pending:
                break
            failed = {display_name(node).removeprefix("check_").split("unit_")[-1] for node in attempt.failed}
            needs_force = not force and bool(failed & events.trimmed)
            self._expect_green(attempt, excused=fault or needs_force or events.is_anything_broken)
            force |= needs_force
            above_failure = self._project.lineage(failed) if attempt.outcome == "failed" else set()
            if attempt.outcome == "failed":
                events.mend(above_failure)
            if not attempt.is_green:
                self._disturb(request, attempt, before, above_failure)
        else:
            raise Mismatch(f"The request does not end green:\n{attempt.transcript}")
        events.mend({*SOURCES})
        events.trimmed.clear()

    def _expect_green(self, attempt, excused):
        if not attempt.is_green and not (excused and attempt.outcome in ("failed", "killed", "error")):
            raise Mismatch(f"Nothing is wrong, yet the run ended {attempt.outcome}:\n{attempt.transcript}")

    def _disturb(self, request, attempt, before, above_failure):
        """A source moves here only with a new trigger or above a failure, since a retry may overlook the others."""
        chance, world, events = self._chance, self._world, self._events
        if attempt.outcome == "failed" and chance.random() < 0.3:
            events.remove_appended_rows(before, request)
        if (mendable := sorted(above_failure & {*SOURCES, EVENTS})) and chance.random() < 0.3:
            events.move_source(chance.choice(mendable))
        if request.by == "trigger" and chance.random() < 0.3:
            chance.choice([events.move_source, events.move_unlisted])()
            world.upload(request)
        for event, odds in {events.edit: 0.35, events.tamper: 0.35, world.change_day: 0.2}.items():
            if chance.random() < odds:
                event()
        if not events.trimmed and chance.random() < 0.15:
            self._other_job()

    def _fault(self, request):
        chance, project = self._chance, self._project
        if chance.random() < 0.2:
            if request.by == "trigger" and chance.random() < 0.25:
                return StoreFault("delete", 0, after=chance.random() < 0.5)
            return StoreFault("write", chance.randrange(12), after=chance.random() < 0.5)
        action = chance.choices(["error", "kill", "kill_dbt"], [4, 4, 1])[0]
        is_after = action != "error" and chance.random() < 0.6
        named = request.select.split()
        lineage = project.nodes if ":" in request.select else project.lineage(named)
        nodes = [node for node in project.nodes.values() if node.name in lineage and node.kind != "ephemeral"]
        if chance.random() < 0.15:
            if project.end_hook:
                return StatementFault(action, "", "last_run", after=is_after)
            return StatementFault(action, "", WRITE, chance.randrange(15), is_after)
        weights = [1 + 2 * (n.name in named) + 5 * (n.kind in (*APPENDS, "microbatch") or bool(n.hook)) for n in nodes]
        node = chance.choices(nodes, weights)[0]
        if node.kind == "microbatch":
            day = first_day() + timedelta(chance.choice([1, 1, 3] if node.name not in self._world.tables else [2, 3]))
            return StatementFault(action, node.name, f">= '{day}", after=is_after)
        if node.hook and chance.random() < 0.6:
            return StatementFault(action, node.name, HOOK, after=is_after)
        if chance.random() < 0.5:
            return StatementFault(action, node.name, COMMIT, after=is_after)
        return StatementFault(action, node.name, WRITE, chance.randrange(4), is_after)
