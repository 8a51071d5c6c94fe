"""The things that happen to a project and its warehouse between two runs."""

import itertools

from tests.twin.kinds import DATED, NOISE, POST_HOOKS, SETTINGS, STRAY_ROW, UNLISTED
from tests.twin.project import DAYS, EVENTS, LANDING, SOURCES
from tests.twin.warehouse import shard

MOVABLE = {*SOURCES, EVENTS, LANDING}
# How to spoil the warehouse from outside, and how to mend it.
_SPOILERS = {
    "alarm": ("insert into raw.alarms (id) values (1)", "delete from raw.alarms where true"),
    "routine": ("create or replace macro raw.vat(x) as x + 1", "create or replace macro raw.vat(x) as x"),
    **{
        name: tuple(f"update raw.{name} set amount = {amount} where id = 1" for amount in (-1_000_000_000, "NUMBER"))
        for name in SOURCES
    },
}


class Events:
    def __init__(self, world, chance):
        self._world, self._project, self._chance = world, world.project, chance
        self._numbers = itertools.count(11)
        self._spoiled = set()

    def _any(self, *options):
        """One item of one of these lists."""
        return self._chance.choice(self._chance.choice([option for option in options if option]))

    def edit(self):
        """Values come from a small range, so that an edit often undoes an earlier one."""
        project = self._project
        nodes = list(project.nodes.values())
        plain = [node for node in project.of_kind("table", "view") if not node.hooks and not node.unit_test]
        plain = [node for node in plain if not {*NOISE, "strict", "override", "jinja_load", "same_run"} & {*node.uses}]
        used = sorted({SETTINGS[use][1] for node in nodes for use in node.uses if use in SETTINGS})
        # On BigQuery, dbt does not make a view of a table.
        changeable = ("view", "table") if project.adapter == "duckdb" else ("view",)
        node, name = self._any(
            *[[(node, "constant") for node in nodes]] * 2,
            *([(None, name)] for name in used),
            [(node, "hook_size") for node in nodes if {"update", "comment", "copy"} & {*node.hooks}],
            [(node, "description") for node in nodes if node.description],
            [(node, "has_extra_column") for node in plain if "star" not in node.uses],
            [(node, "kind") for node in plain if node.name != project.cleared_at_start and node.kind in changeable],
        )
        owner = vars(node) if node else project.settings
        values = {"description": ["About 1", "About 2"], "has_extra_column": [True, False], "kind": ["table", "view"]}
        owner[name] = self._chance.choice([each for each in values.get(name, [1, 2, 3]) if each != owner[name]])
        self._world.tell(f"edit {node.name if node else 'project'}.{name} = {owner[name]}")

    def move_source(self, name=None):
        chance, number = self._chance, next(self._numbers)
        name = name or chance.choice(sorted(self._project.lineage(self._project.nodes) & MOVABLE) or SOURCES)
        changes = [
            f"insert into raw.{name} (id, amount, label) values ({number}, {number}, 'new')",
            f"update raw.{name} set amount = amount + {number} where id = {chance.randint(2, 5)}",
            f"delete from raw.{name} where id = {chance.randint(3, 5)}",
        ]
        if name == EVENTS:
            self.add_late_events(DAYS - 1, DAYS)
        else:
            self._world.write_outside(changes[0] if name == LANDING else chance.choices(changes, [3, 3, 1])[0])

    def add_late_events(self, first, last):
        self._world.write_outside(f"update raw.{EVENTS} set amount = amount + 1 where id between {first} and {last}")

    def fill_inbox(self):
        """The row is a new one, or takes the place of another and so leaves the counts as they are."""
        number = next(self._numbers)
        if self._project.loader and not self._world.tables["raw.inbox"].rows:
            row = f"{self._chance.choice([2, number])}, {number}, 'r'"
            self._world.write_outside(f"insert into raw.inbox (id, amount, label) values ({row})")

    def move_unlisted(self):
        """Change something that models read though dbt does not know of it."""
        chance, number = self._chance, next(self._numbers)
        rates = f"update raw.rates set amount = {number} where true"
        view = f"create or replace view raw.inner_rates as select amount + {number} as amount from raw.rates"
        changes = dict.fromkeys(UNLISTED.keys() - {"unit_routine"}, rates) | {
            "outside_view": chance.choice([rates, view]),
            "routine": f"create or replace macro raw.fee(id) as id + {number}",
            "shard": f"update raw.{shard(chance.choice([DAYS - 1, DAYS]))} set amount = {number}",
            "file": None,
        }
        used = [use for node in self._project.nodes.values() for use in node.uses if use in changes]
        if not used:
            self.move_source()
        elif change := changes[chance.choice(used)]:
            self._world.write_outside(change)
        else:
            self._world.tell(f"rates.csv holds {number}")
            self._world.set_file(number)

    def tamper(self):
        """Write to a model's table, drop it, describe it, or replace its view."""
        chance, world = self._chance, self._world
        if not (nodes := [node for node in self._project.of_kind("same", "advances") if node.name in world.tables]):
            return
        node = chance.choice(nodes)
        if chance.random() < 0.4 or node.kind == "feed":
            world.drop(node.name)
        elif world.tables[node.name].comment and chance.random() < 0.5:
            world.write_outside(f"comment on {world.tables[node.name].kind} marts.{node.name} is 'outside'")
        elif world.tables[node.name].kind == "view":
            row = "cast(1 as bigint) as id, cast(2 as bigint) as amount, 'outside' as label"
            world.write_outside(f"create or replace view marts.{node.name} as select {row}")
        else:
            # No later run would bring back a day before a microbatch model's window.
            rows = f"id >= {DAYS - 1}" if node.kind in DATED else f"id = (select max(id) from marts.{node.name})"
            column = "amount" if node.again == "same" else "total"
            change = chance.choice([f"update {{}} set {column} = {column} + 100", "delete from {}"])
            world.write_outside(f"{change.format(f'marts.{node.name}')} where {rows}")

    def undo_hooks(self):
        """Give the hooks work again: drop the tables that they make, and add the old rows that they delete."""
        for node in self._project.nodes.values():
            if (
                "copy" in node.hooks
                and f"raw.copy_of_{node.name}" in self._world.tables
                and self._chance.random() < 0.5
            ):
                self._world.drop(f"raw.copy_of_{node.name}")
            if {"expire", "expire_first"} & {*node.hooks} and node.name in self._world.tables:
                self._add_row(node, STRAY_ROW.replace("-1", "-5000"))

    def _add_row(self, node, statement):
        self._world.write_outside(statement.replace("{{ this }}", f"marts.{node.name}"))

    def grow_appends(self):
        for node in self._project.of_kind("adds"):
            if node.name in self._world.tables:
                self._add_row(node, STRAY_ROW)

    def remove_appended_rows(self, before, request):
        """Take away what the last attempt appended, or an older row, or all rows, or the table."""
        world = self._world
        for node in self._project.of_kind("adds", "kept"):
            old, new = (len(tables[node.name].rows) if node.name in tables else 0 for tables in (before, world.tables))
            if new <= old or node.name in world.landings.in_doubt:
                continue
            first_rows = f"select rowid from marts.{node.name} order by rowid limit"
            # No hook but the seal has moved an older row, but those of an earlier attempt are this request's too.
            is_plain = node.again == "adds" and {*node.hooks} <= {"seal", "log"} and self._project.adapter == "duckdb"
            can_pick = bool(is_plain and request.attempts == 1 and old and not request.flag)
            how = self._chance.choice(["table", "all", *["landed", "older"] * 2 * can_pick])
            if how == "landed":
                world.write_outside(f"delete from marts.{node.name} where rowid not in ({first_rows} {old})")
                world.landings.forget(node.name, [*world.pending, request.name])
            elif how == "older":
                world.write_outside(f"delete from marts.{node.name} where rowid in ({first_rows} 1)")
                world.landings.in_doubt.add(node.name)
            elif how == "all":
                world.write_outside(f"delete from marts.{node.name} where true")
                world.landings.forget(node.name)
            else:
                world.drop(node.name)

    def break_something(self):
        project = self._project
        nodes = [node for node in project.nodes.values() if node.kind not in ("seed", "ephemeral")]
        tested = [node for node in nodes if node.data_test]
        guarded = project.lineage(node.name for node in nodes if node.data_test or "strict" in node.uses)
        node, part = self._any(
            [(node, "sql") for node in nodes],
            *[[(node, "hook") for node in nodes if node.hook_sql(POST_HOOKS)]] * 2,
            [(node, "data_test") for node in tested],
            [(node, "unit_test") for node in nodes if node.unit_test],
            [(None, "alarm") for _ in tested],
            [(None, "routine") for node in nodes if "unit_routine" in node.uses],
            *[[(None, source) for source in SOURCES if source in guarded]] * 2,
        )
        if node:
            node.broken = part
            self._world.tell(f"break the {part} of {node.name}")
        else:
            self.spoil(part)

    def spoil(self, part):
        self._spoiled.add(part)
        self._world.write_outside(_SPOILERS[part][0])

    @property
    def is_anything_broken(self):
        return bool(self._spoiled) or any(node.broken for node in self._project.nodes.values())

    def mend(self, sources=MOVABLE):
        """Everything but the other sources."""
        for node in self._project.nodes.values():
            if node.broken:
                node.broken = None
                self._world.tell(f"mend {node.name}")
        for part in sorted(self._spoiled - (MOVABLE - sources)):
            self._spoiled.remove(part)
            self._world.write_outside(_SPOILERS[part][1].replace("NUMBER", str(next(self._numbers))))
