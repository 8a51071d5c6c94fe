"""What a run must do with a model whose second build would change it. Only its rows tell what has landed."""

from collections import Counter
from dataclasses import dataclass, field

from tests.twin.faults import HOOK
from tests.twin.project import LANDING
from tests.twin.verdict import Mismatch


@dataclass(frozen=True)
class Duty:
    # Whether its statement must be sent, or must not. None leaves that to the runner.
    runs: bool | None
    # The triggers, or the request, that have no rows in it yet.
    owed: list
    # Statements that are due before anything else, since they finish an earlier build.
    hooks: list = field(default_factory=list)
    may_fail: bool = False
    must_fail: bool = False


@dataclass(frozen=True)
class _Landing:
    rows: Counter
    inputs: object
    recipe: object
    settings: dict
    made_table: bool


class Landings:
    def __init__(self, project):
        self._project = project
        self._nodes = project.of_kind("adds", "advances", "kept")
        # The list of triggers reaches these, or may by a computed name.
        computed = (node for node in project.nodes.values() if {"computed_env", "unset_env"} & {*node.uses})
        self.fed = project.descendants([node.name for node in (*project.of_kind("trigger_append"), *computed)])
        # For each model, the last request that planned it.
        self._planned_by = {}
        # For each model, by the trigger or the request that it served.
        self._landed = {node.name: {} for node in self._nodes}
        # The landings of models that wait for the hook that keeps their rows from coming again.
        self._open = {}
        # The runner may be unable to tell what has become of these.
        self.in_doubt = set()

    def forget(self, name, served=None):
        """Its rows for these triggers, or all of its rows, were removed from outside."""
        if name in self._landed:
            self._landed[name] = {k: v for k, v in self._landed[name].items() if served and k not in served}
            self._open.pop(name, None)

    def close_by_hand(self, node):
        """Say whether its hook is owed. The user then does that hook's work, as the runner's message asks."""
        return bool(self._open.pop(node.name, None))

    def judge(self, request, attempt, pending, before, after):
        """Check what an attempt has added, however it ended. Give each model's duty, with `runs` decided."""
        duties = {}
        for node in self._nodes:
            old, new = _rows(before, node), _rows(after, node)
            triggers = (
                attempt.first_list if attempt.first_list and attempt.builds == 1 and node.name in self.fed else pending
            )
            now = self._state(node, request, old, before, after)
            if request.refreshes(node):
                if node.kind == "trigger_append" and new != old:
                    self.forget(node.name)
                continue
            duty = self._duty(node, request, attempt, triggers, now, bool(new - old))
            self._planned_by |= {node.name: request.name} if node.unique_id in attempt.planned else {}
            if new != old and not _is_allowed(node, duty, triggers, old, new, attempt.builds):
                raise Mismatch(f"{node.name} held {sorted(old.elements())}, and now {sorted(new.elements())}: {duty}.")
            if duty.must_fail and attempt.is_green and node.unique_id in attempt.planned:
                raise Mismatch(f"{node.name} had to fail, since what it landed was made from something else.")
            if new != old:
                landing = self._state(node, request, new, before, after)
                self._landed[node.name] |= dict.fromkeys(duty.owed or triggers or [request.name], landing)
                self._open[node.name] = landing
                if attempt.is_killed and (node.again == "kept" or self._may_be_unrecorded(node, attempt)):
                    self.in_doubt.add(node.name)
            if not _waits_for_hook(node, after):
                self._open.pop(node.name, None)
            if attempt.is_green and node.again == "kept" and node.unique_id in attempt.planned:
                self.in_doubt.discard(node.name)
            runs = new != old if duty.runs is None else duty.runs
            duties[node.name] = Duty(runs, duty.owed, duty.hooks, duty.may_fail or duty.must_fail)
        return duties

    def _may_be_unrecorded(self, node, attempt):
        """DuckDB has no job to ask about after a kill between a commit and its record. A hook comes after both."""
        aim = getattr(attempt.fault, "node", None), getattr(attempt.fault, "pattern", None)
        return self._project.adapter == "duckdb" and node.unique_id not in attempt.built and aim != (node.name, HOOK)

    def _duty(self, node, request, attempt, triggers, now, has_added):
        landed, in_doubt = self._landed[node.name], node.name in self.in_doubt
        served = [each for each in triggers or [request.name] if each in landed]
        owed = [each for each in triggers or [request.name] if each not in landed]
        if node.again == "kept":
            waiting, is_forced = self._open.get(node.name), attempt.is_forced and (in_doubt or node.name in self._open)
            hooks = node.post_hooks_for([]) if waiting or (is_forced and not has_added) else []
            is_stuck = bool(waiting) and waiting.inputs != now.inputs and not is_forced
            # A mark that is taken from the model's own table can still be moved first. A landing table cannot be.
            return Duty(
                None if is_forced else True, owed, hooks, in_doubt or is_stuck, is_stuck and node.kind == "moved"
            )
        if not served:
            return Duty(True, owed, may_fail=in_doubt)
        then, hooks = landed[served[-1]], node.post_hooks_for(served if triggers else [])
        changed = {name for name, value in now.settings.items() if value != then.settings[name]}
        if node.again == "advances":
            has_changed = (then.rows, then.inputs, then.recipe) != (now.rows, now.inputs, now.recipe)
            # The statement that made the table is another one, and an override of dbt's macros may be on its path.
            may_differ = in_doubt or then.made_table or "override" in changed
            # Another request's record has replaced this one's, and it is safe to repeat.
            may_differ |= self._planned_by[node.name] != request.name
            return Duty(True if owed or has_changed else None if may_differ else False, owed, hooks)
        # Under one run key, or in one execution whose script builds twice, other values could be a retry or a new load.
        changed = changed if request.by != "trigger" else set()
        above = [each for each in self._project.nodes.values() if each.name in self._project.lineage([node.name])]
        read = changed & {"TENANT", *(name for each in above for name in self._project.values(each, {}))}
        was_loaded = bool(self._project.loader) and then.inputs != now.inputs
        may_fail = in_doubt or was_loaded or bool(read & {"rate", "duty", "TENANT", "BONUS", "EXTRA"})
        must_fail = bool(changed & now.recipe[1].keys() & {"BONUS", "EXTRA"}) and not attempt.is_forced
        return Duty(bool(owed), owed, hooks, may_fail, must_fail)

    def _state(self, node, request, rows, before, after):
        """A loader fills a source before the statement, and a hook empties the landing table after it."""
        source = node.inputs[0] if node.again != "adds" else "orders"
        inputs = (before if source == LANDING else after)[f"raw.{source}"]
        recipe, settings = self._project.recipe(node, request.vars), dict(self._project.settings)
        return _Landing(rows, inputs, recipe, settings, node.name not in before)


def _rows(tables, node):
    """What its statement wrote, with the label first."""
    if not (table := tables.get(node.name)):
        return Counter()
    columns = [table.column(name) for name in ("label", "id", "total", "k", "noise") if name in table.columns]
    return Counter(row for row in zip(*columns, strict=True) if int(row[1]) > 0)


def _is_allowed(node, duty, triggers, old, new, builds):
    """An attempt adds the rows of all that is owed, or none, and removes none."""
    if duty.runs is False or (old - new and node.kind != "stepper"):
        return False
    if node.again == "kept":
        return len({row[1] for row in new}) == new.total()
    due = {"append": ["run"], "trigger_append": duty.owed if triggers else []}.get(node.kind)
    # Each of a run's builds is a run of plain dbt.
    allowed = [due, due * builds] if node.kind == "append" else [due]
    return due is None or sorted(row[0] for row in (new - old).elements()) in map(sorted, allowed)


def _waits_for_hook(node, tables):
    if node.kind == "marked":
        return any(int(row[1]) > int(tables["raw.mark"].rows[0][0]) for row in _rows(tables, node))
    return node.kind == "moved" and bool(tables[f"raw.{LANDING}"].rows)
