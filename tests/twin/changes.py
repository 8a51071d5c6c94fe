"""What `state:modified+` and `source_status:fresher+` must at least plan.

The twin builds only what the runner planned, so it cannot see a plan that is too small.
"""

from dataclasses import dataclass

from runner.project.plan import reachable
from tests.twin.verdict import Mismatch


@dataclass(frozen=True)
class _Built:
    recipe: object
    table: object
    sources: dict


class Changes:
    def __init__(self, project):
        self._project = project
        # Only for the nodes that a green run was the last to touch.
        self._built = {}

    def was_green(self, name):
        return name in self._built

    def note(self, request, attempt, tables):
        if not attempt.is_green or attempt.is_killed or request.days:
            # A kill can take the log's plan with it, and a backfill uses up no change.
            self._built = {
                name: built
                for name, built in self._built.items()
                if attempt.planned and self._project.nodes[name].unique_id not in attempt.planned
            }
            return
        for node in self._project.nodes.values():
            if node.unique_id in attempt.planned and node.again != "adds" and node.kind != "ephemeral":
                now = self._state(node, request, tables)
                if request.is_empty and node.name in request.select.split():
                    self._built[node.name] = _Built("empty", now.table, now.sources)
                elif request.is_empty:
                    self._built.pop(node.name, None)
                else:
                    self._built[node.name] = now

    def check_plan(self, request, planned, tables):
        changed = set()
        for name, built in self._built.items():
            node = self._project.nodes[name]
            now = self._state(node, request, tables)
            if "state:modified+" in request.select and (now.recipe, now.table) != (built.recipe, built.table):
                changed.add(name)
            # An edit can change which sources it reads, and that makes none of them fresher.
            is_fresher = any(now.sources.get(source, rows) != rows for source, rows in built.sources.items())
            if "source_status:fresher+" in request.select and is_fresher and not node.is_view:
                changed.add(name)
        due = [self._project.nodes[name] for name in sorted(self._project.descendants(changed))]
        if missing := [node.name for node in due if node.kind != "ephemeral" and node.unique_id not in planned]:
            raise Mismatch(f"{sorted(changed)} changed, and `{request.select}` left out {missing}.")

    def _state(self, node, request, tables):
        nodes = self._project.nodes
        read = reachable(node.inputs, lambda name: nodes[name].inputs if self._is_see_through(name) else [])
        table = tables.get(node.name)
        return _Built(
            self._project.recipe(node, request.vars),
            # A view's rows are not its own.
            table and (table.kind, table.columns, table.rows) if not node.is_view else bool(table),
            {name: tables[f"raw.{name}"] for name in read - nodes.keys()},
        )

    def _is_see_through(self, name):
        return (node := self._project.nodes.get(name)) and (node.is_view or node.kind == "ephemeral")
