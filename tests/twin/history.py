"""A seeded random history: requests with faults and retries, and changes before and in the middle of them."""

import random

from runner.project.plan import display_name
from tests.twin.events import MOVABLE, Events
from tests.twin.faults import COMMIT, HOOK, WRITE, StatementFault, StoreFault
from tests.twin.generator import random_project
from tests.twin.kinds import KINDS, POST_HOOKS
from tests.twin.project import DAYS, LANDING, date_of
from tests.twin.verdict import Mismatch
from tests.twin.world import Request

# A history takes no new request after this many runs of the runner.
_RUNS = 5
_MOST_ATTEMPTS = 8
# How much more often than others a fault strikes these models.
_DELICACY = {"adds": 8, "advances": 5, "kept": 16}
_CHANGED = ("state:modified+", "source_status:fresher+", "state:modified+ source_status:fresher+")


def random_history(seed, adapter):
    """Give a project, and the function that plays the history in its world."""
    chance = random.Random(seed)
    return random_project(chance, adapter), lambda world: _History(world, chance).play()


class _History:
    def __init__(self, world, chance):
        self._world, self._project, self._chance = world, world.project, chance
        self._events = Events(world, chance)
        self._batched = [node.name for node in self._project.of_kind("microbatch")]

    def _odds(self, odds):
        return self._chance.random() < odds

    def _perhaps(self, odds_of_events):
        for event, odds in odds_of_events.items():
            if self._odds(odds):
                event()

    def play(self):
        chance, world, events = self._chance, self._world, self._events
        request = self._request(self._project.nodes)
        is_complete = self._serve(request, trouble=0.45)
        while world.figures["runs"] < _RUNS:
            # A key that has completed is asked for again, and only its sources are no longer forgiven.
            is_repeat = is_complete and request.by == "key" and not request.days and self._odds(0.3)
            for _ in range(chance.randint(1, 3)):
                chance.choice([events.edit, events.move_source, events.tamper, events.edit, events.move_unlisted])()
            self._perhaps({world.change_zone: 0.25, events.fill_inbox: 0.5, self._feed_kept_models: 0.6})
            if not is_repeat:
                self._perhaps({events.undo_hooks: 1, self._other_job: 0.12, self._add_unsafe: 0.12, self._outage: 0.7})
                request = self._backfill() or self._request(may_refresh=True)
            is_complete = self._serve(request, trouble=0.65)

    def _feed_kept_models(self):
        for node in self._project.of_kind("kept"):
            self._events.move_source(node.inputs[0])

    def _request(self, names=None, may_refresh=False):
        chance, project = self._chance, self._project
        if names is None and self._odds(0.25):
            names, terms, may_refresh = project.nodes, [chance.choice(_CHANGED)], False
        else:
            stored = [name for name, node in project.nodes.items() if node.kind != "ephemeral"]
            ends = [name for name in stored if project.descendants([name]) == {name}]
            wanted = names or [*chance.sample(ends, chance.randint(1, len(ends))), chance.choice(stored)]
            names = terms = [name for name in stored if name in wanted]
        # A model that is not safe to repeat runs only when named.
        unsafe = [node.name for node in project.of_kind("adds") if node.name in project.lineage(names)]
        is_refresh = may_refresh and self._odds(0.12)
        return Request(
            " ".join(sorted({*terms, *unsafe})),
            by=chance.choices(["trigger", "key", "execution"], [0 if is_refresh else 3, 2, 1])[0],
            reuse=chance.choices(["upstream", "all", "none"], [5, 5, 1])[0],
            vars={"rate": 50} if self._odds(0.12) else {},
            flag="--full-refresh" if is_refresh else None,
        )

    def _backfill(self):
        """It brings in late events. Only for tables that are there, and owe nothing."""
        chance, world = self._chance, self._world
        is_whole = all(name in world.tables and world.changes.was_green(name) for name in self._batched)
        if not (self._batched and is_whole and self._odds(0.25)):
            return None
        request, first = self._request(self._batched), chance.randint(1, world.today)
        request.by, request.days = chance.choice(["key", "execution"]), (first, chance.randint(first, world.today))
        self._events.add_late_events(*request.days)
        return request

    def _outage(self):
        """Days pass with no run, or after one that fails and is never tried again."""
        chance, world, events = self._chance, self._world, self._events
        if world.today == DAYS:
            return
        if self._odds(0.5):
            events.add_late_events(world.today - 1, world.today)
            if is_skipped := bool(self._project.of_kind("feed")):
                events.spoil("alarm")
            fault = None if is_skipped else StatementFault("error", self._batched[0], f">= '{date_of(world.today - 1)}")
            world.attempt(Request(self._batched[-1]), fault)
            events.mend()
        world.pass_days(chance.choice([1, DAYS - world.today, DAYS - world.today]))

    def _add_unsafe(self):
        """A job names only a reader of a model that is not safe to repeat."""
        project, world = self._project, self._world
        for node in project.of_kind("adds"):
            readers = [each for each in project.of_kind("table", "view") if node.name in each.inputs]
            if readers and node.name in world.tables:
                request, before = self._request([readers[0].name]), world.tables[node.name]
                request.by, request.select = "execution", " ".join(sorted({*request.select.split()} - {node.name}))
                attempt, has_key = world.attempt(request), "unique_key" in KINDS[node.kind].config
                if (attempt.code, world.tables[node.name]) != (1 if has_key else 2, before):
                    raise Mismatch(f"{node.name} is not safe to add, and the exit code is {attempt.code}.")
                return

    def _other_job(self):
        """One attempt, with no fault of its own."""
        chance, project = self._chance, self._project
        name = chance.choice([node.name for node in project.nodes.values() if node.kind != "ephemeral"])
        request = self._request([name], may_refresh=True)
        request.by, request.vars = "execution", chance.choice([{}, {"rate": 70}, {"rate": 70}])
        # Under --empty an append would use up its turn, and a microbatch model would have empty days for good.
        lineage = project.lineage(request.select.split())
        is_safe = not any(node.name in lineage for node in project.of_kind("adds", "kept", "microbatch"))
        request.flag = "--empty" if is_safe and self._odds(0.35) else request.flag
        self._expect_green(self._world.attempt(request))

    def _serve(self, request, trouble):
        """Say whether the request was completed. One is given up only where a run has asked for another."""
        chance, world, events = self._chance, self._world, self._events
        for _ in range(chance.choice([1, 1, 2]) * (request.by == "trigger")):
            world.upload()
        faults = 0
        if self._odds(trouble):
            faults = chance.choice([0, 1, 1, 1, 2])
            if not faults or self._odds(0.15):
                events.break_something()
        force = False
        for _ in range(_MOST_ATTEMPTS):
            fault, before = self._fault(request) if faults > 0 and not force else None, world.tables
            attempt = world.attempt(request, fault, force)
            faults -= 1
            # After a kill some triggers may be left, or none.
            if attempt.is_green and not world.pending:
                break
            if self._is_refused_for_caution(request, attempt):
                break
            failed, was_broken = _failed(attempt), fault or events.is_anything_broken
            self._expect_green(attempt, fault)
            stuck = [self._project.nodes[name] for name in _stuck(attempt) if not was_broken]
            needs_another = request.by == "key" or "with other vars or variables" in attempt.transcript
            if any(node.again == "adds" and (attempt.duties[node.name].owed or needs_another) for node in stuck):
                break
            above_failure = self._project.lineage(failed) if attempt.outcome == "failed" else set()
            if attempt.outcome == "failed":
                events.mend(above_failure)
            for node in (node for node in stuck if node.kind == "moved" and world.landings.close_by_hand(node)):
                world.write_outside(f"delete from raw.{LANDING} where id in (select id from marts.{node.name})")
            if not (force := bool(stuck)) and not attempt.is_green:
                self._disturb(request, attempt, before, above_failure)
        else:
            raise Mismatch(f"The request does not end green:\n{attempt.transcript}")
        events.mend()
        world.withdraw_triggers()
        world.landings.in_doubt &= {node.name for node in self._project.of_kind("kept")}
        return attempt.is_green

    def _is_refused_for_caution(self, request, attempt):
        """A completed key comes again, and a model fills a table that it reads, which might be a watermark."""
        above = self._project.lineage(node.name for node in self._project.of_kind("adds"))
        loads = (node for node in self._project.nodes.values() if {"jinja_load", "hook_load"} & {*node.uses})
        is_repeat = attempt.outcome == "refused" and "has already appended for this request" in attempt.transcript
        return is_repeat and request.by != "trigger" and any(node.name in above for node in loads)

    def _expect_green(self, attempt, fault=None):
        is_excused = (
            fault or self._events.is_anything_broken or (attempt.failed and _failed(attempt) == _stuck(attempt))
        )
        if not attempt.is_green and not (is_excused and attempt.outcome in ("failed", "killed", "error")):
            raise Mismatch(f"Nothing is wrong, yet the run ended {attempt.outcome}:\n{attempt.transcript}")

    def _disturb(self, request, attempt, before, above_failure):
        """A source moves here only with a new trigger or above a failure, since a retry may overlook the others."""
        chance, world, events = self._chance, self._world, self._events
        if attempt.outcome == "failed" and self._odds(0.25):
            events.remove_appended_rows(before, request)
        # After a kill, DuckDB has nothing but the table to tell another writer's row from the statement's.
        elif (not attempt.is_killed or self._project.adapter == "bigquery") and not request.flag and self._odds(0.2):
            events.grow_appends()
        if (mendable := sorted(above_failure & MOVABLE)) and self._odds(0.5):
            events.move_source(chance.choice(mendable))
        if request.by == "trigger" and self._odds(0.3):
            chance.choice([events.move_source, events.move_unlisted])()
            world.upload()
        tampering = 0 if request.days else 0.3
        self._perhaps({events.edit: 0.35, events.tamper: tampering, world.change_zone: 0.2, events.fill_inbox: 0.5})
        if not (world.landings.in_doubt or request.flag or request.days) and self._odds(0.15):
            self._other_job()

    def _fault(self, request):
        chance, project = self._chance, self._project
        if self._odds(0.15):
            if request.by == "trigger" and self._odds(0.2):
                return StoreFault("delete", 0, after=self._odds(0.5))
            return StoreFault("write", chance.randrange(20), after=self._odds(0.5))
        action = chance.choices(["error", "kill", "kill_dbt"], [4, 4, 1])[0]
        is_after = action != "error" and self._odds(0.6)
        lineage = project.nodes if ":" in request.select else project.lineage(request.select.split())
        nodes = [node for node in project.nodes.values() if node.name in lineage and node.kind != "ephemeral"]
        if self._odds(0.15):
            # Any statement at all, or one of the project's hooks and steps.
            aims = [("", 40), *[("last_run", 1)] * project.end_hook, *[("inbox|published", 4)] * bool(project.loader)]
            pattern, count = chance.choice(aims)
            return StatementFault(action, "", pattern, chance.randrange(count), is_after)
        weights = [_DELICACY.get(n.again, 5 * (n.kind == "microbatch")) + 1 + 4 * bool(n.hooks) for n in nodes]
        node, is_duckdb = chance.choices(nodes, weights)[0], project.adapter == "duckdb"
        # Each has a pattern, and how many statements may match it.
        aims = [(WRITE, 4 if is_duckdb else 1), *[(COMMIT, 1), ("", 8)] * is_duckdb]
        aims += [(HOOK, hooks)] * 3 if (hooks := len(node.hook_sql(POST_HOOKS))) else []
        aims += [(f">= '{date_of(day + 1)}", 1) for day in range(self._world.today) if node.kind == "microbatch"]
        pattern, count = chance.choice(aims)
        return StatementFault(action, node.name, pattern, chance.randrange(count), is_after)


def _failed(attempt):
    """The nodes that failed, or whose tests did."""
    return {display_name(node).removeprefix("check_").split("unit_")[-1] for node in attempt.failed}


def _stuck(attempt):
    """The nodes that failed, and had the right to."""
    return {name for name in _failed(attempt) if name in attempt.duties and attempt.duties[name].may_fail}
