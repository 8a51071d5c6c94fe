"""Random projects."""

from tests.twin.kinds import CLOCKS, DATED, KINDS, LACKS, NOISE, SETTINGS, STATELESS
from tests.twin.project import DAYS, EVENTS, LANDING, SOURCES, Node, Project

_REPEATABLE = {
    **{"table": 10, "view": 6, "ephemeral": 2, "snapshot": 1.5, "keyed": 1.5, "python": 0.4, "custom": 0.4},
    **dict.fromkeys(("watermark", "delete_insert", "overwrite", "anti_join", "cleared", "recent", "vouched"), 0.6),
}
_OTHERS = {name: 1 for name, kind in KINDS.items() if kind.again != "same"} | {
    "trigger_append": 3,
    "marked": 2,
    "moved": 2,
}
_USES = {use: 1 for use in SETTINGS if "override" not in use} | {"macro": 2, "var": 2}
_USES |= {"by_name": 2, "outside_view": 2, "run_query": 2, "routine": 1, "file": 0.5}


def random_project(chance, adapter):
    return _Generator(chance, adapter).project()


class _Generator:
    def __init__(self, chance, adapter):
        self._chance, self._lacks = chance, LACKS[adapter]
        loader = chance.choices([None, "hook", "step"], [5, 1, 1])[0]
        self._project = Project([], adapter, chance.choice([1, 1, 3]), loader, chance.choice([2, 2, DAYS]))

    def _odds(self, odds, part=None):
        return self._chance.random() < odds and part not in self._lacks

    def _some(self, weights, count=1):
        weights = {name: weight for name, weight in weights.items() if name not in self._lacks}
        return self._chance.choices(list(weights), list(weights.values()), k=count)

    def project(self):
        chance, project = self._chance, self._project
        kinds = ["seed"] * self._odds(0.3) + self._some(_REPEATABLE, 4)
        for kind in dict.fromkeys(self._some(_OTHERS, chance.choice([0, 1, 2, 2, 3]))):
            kinds.insert(chance.randrange(len(kinds)), kind)
        if self._odds(0.25, "microbatch"):
            kinds = ["feed"] * self._odds(0.6) + ["microbatch"] * chance.choice([1, 2]) + kinds[:-1]
        else:
            project.first_today = DAYS
        for number, kind in enumerate([*kinds, "table"]):
            project.nodes[f"n{number}"] = self._node(f"n{number}", kind)
        project.end_hook = self._odds(0.25)
        if self._odds(0.08):
            project.cleared_at_start = chance.choice(project.of_kind("table")).name
        return project

    def _node(self, name, kind):
        chance, project = self._chance, self._project
        if kind == "seed":
            return Node(name, kind)
        if kind in DATED:
            parent = [EVENTS, *(node.name for node in project.of_kind(*DATED))][-1]
            uses = self._some({"macro": 1, "var": 1, "by_name": 1, "shard": 2 * (kind == "microbatch")})
            return Node(name, kind, [parent], uses, data_test=kind == "feed")
        if KINDS[kind].again in ("advances", "kept"):
            # Whether their inputs have changed decides what these do, and only a source makes that plain to see.
            source = LANDING if kind == "moved" else chance.choice(SOURCES)
            return self._with_hooks(Node(name, kind, [source], ["macro"] * self._odds(0.3)))
        earlier = list(project.nodes.values())
        row_givers = [node.name for node in earlier if node.again == "same" and node.kind not in DATED]
        first = chance.choice(row_givers[-3:] if row_givers and self._odds(0.8) else SOURCES)
        parent = project.nodes.get(first, Node(first, "source"))
        if kind == "python" and parent.kind not in ("source", "ephemeral", "snapshot"):
            return Node(name, kind, [first])
        node = Node(name, "table" if kind == "python" else kind, [first])
        unread = [other.name for other in earlier if project.descendants([other.name]) == {other.name} != {first}]
        if unread and self._odds(0.7):
            node.inputs.append(chance.choice(unread))
        if node.kind == "table" and len(node.inputs) == 1 and parent.kind in ("table", "view") and self._odds(0.3):
            node.uses, node.unit_test = self._some({"macro": 1, "unit_routine": 1}, chance.choice([0, 1, 1])), True
            return node
        node.uses = self._some(_USES, chance.randrange(3))
        return self._with_hooks(node if node.again == "adds" else self._repeatable(node, parent))

    def _repeatable(self, node, parent):
        project, is_table = self._project, node.kind == "table"
        above = [other for other in project.nodes.values() if other.name in project.lineage(node.inputs)]
        node.uses += self._some(dict.fromkeys(CLOCKS, 1) | {"current_date": 4}) * self._odds(0.15)
        node.uses += ["strict"] * (is_table and parent.kind == "source" and self._odds(0.5))
        node.uses += ["override", "override_env"] * (is_table and self._odds(0.15))
        node.uses += self._some({"jinja_load": 1, "hook_load": 1}) * (is_table and self._odds(0.1))
        node.hooks += ["load"] * ("hook_load" in node.uses)
        node.uses += ["same_run"] * (is_table and "run_id" in parent.uses and self._odds(0.7))
        if node.kind in ("table", "view") and self._odds(0.4):
            node.uses += self._some({"star": 3} | dict.fromkeys(NOISE, is_table))
        # Only an ancestor, since nothing else would order the two.
        if (stored := [other.name for other in above if other.kind in ("table", "view")]) and self._odds(0.2):
            node.by_name = self._chance.choice(stored)
        # A bad row stays in a table that keeps history, where mending the source would not mend the test.
        node.data_test = all(other.kind in STATELESS for other in [node, *above]) and self._odds(0.45)
        return node

    def _with_hooks(self, node):
        if node.again == "adds":
            node.hooks += self._some({"stray": 1, "expire_first": 1, "expire": 1}) * self._odds(0.45)
            node.hooks += ["log"] * (node.kind == "trigger_append" and self._odds(0.5))
        if node.again != "same":
            node.hooks += ["seal"] * self._odds(0.6)
        elif node.kind not in ("view", "ephemeral", "custom") and self._odds(0.4):
            node.hooks += self._some({"comment": 2, "copy": 1, "update": node.kind == "table"})
        elif node.kind in ("table", "view") and self._odds(0.2, "description"):
            node.description = "About 1"
        node.hooks_commit_apart = self._odds(0.75)
        return node
