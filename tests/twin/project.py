"""A small random dbt project for DuckDB, as data that a history can edit and write out again.

Every relation has a unique `id`, an `amount` and a `label`. Each thing that a model can depend on adds to one of the
last two, so a change to it shows in the model's rows and in those of all that read it.
"""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import yaml

from runner.project.plan import children_of, reachable

SOURCES = ("orders", "refunds")
EVENTS = "events"
# A microbatch model's usual window is the last two of these days.
DAYS = 4

APPENDS = ("append", "trigger_append")
STATELESS = ("table", "view", "ephemeral", "seed", "python", "custom", "cleared")
_KINDS = {
    **{"table": 9, "view": 7, "ephemeral": 2, "snapshot": 1.5, "keyed": 1.5, "watermark": 1.5, "delete_insert": 1},
    **{"cleared": 0.7, "python": 0.5, "custom": 0.5},
}
_INCREMENTAL = {"materialized": "incremental"}
_CONFIGS = {
    "custom": {"materialized": "replaced"},
    "keyed": _INCREMENTAL | {"unique_key": "id", "incremental_strategy": "merge"},
    "delete_insert": _INCREMENTAL | {"unique_key": "id", "incremental_strategy": "delete+insert"},
    "cleared": _INCREMENTAL | {"pre_hook": "{% if is_incremental() %} delete from {{ this }} {% endif %}"},
    "snapshot": {"unique_key": "id", "strategy": "check", "check_cols": ["amount", "label"]},
    "microbatch": _INCREMENTAL | {"incremental_strategy": "microbatch", "event_time": "seen_at", "batch_size": "day"},
    **dict.fromkeys(("watermark", "pager", *APPENDS), _INCREMENTAL),
}
_FILTERS = {
    "watermark": "where id > (select coalesce(max(id), 0) from {{ this }})",
    "pager": "where id > (select coalesce(max(id), 0) from {{ this }})",
    "delete_insert": "where id >= (select coalesce(max(id), 0) - 1 from {{ this }})",
}
_AMOUNTS = {
    "macro": "{{ bump() }}",
    "var": "{{ var('rate') }}",
    "env": "{{ env_var('BONUS') }}",
    "by_name": "(select amount from raw.rates)",
    "outside_view": "(select amount from raw.outer_rates)",
    "routine": "raw.fee(id)",
    "file": "(select amount from read_csv('../rates.csv'))",
    "run_query": "{{ run_query('select amount from raw.rates')[0][0] if execute else 0 }}",
}
CLOCKS = {
    "current_date": "current_date",
    "today": "today()",
    "timestamp": "cast(current_timestamp as date)",
    "now": "strftime(now(), '%d')",
    "jinja_date": "'{{ modules.datetime.date.today() }}'",
}
_HOOKS = {
    "update": "update {{ this }} set amount = amount + SIZE",
    "comment": "comment on table {{ this }} is 'checked SIZE'",
    "copy": "create or replace table raw.copy_of_NAME as select id, amount + SIZE as amount from {{ this }}",
    "seal": "update {{ this }} set amount = 0 where amount is null",
}
_REPLACED = """
{% materialization replaced, default %}
  {% call statement('main') %} create or replace table {{ this }} as {{ sql }} {% endcall %}
  {% do adapter.commit() %}
  {{ return({'relations': [this.incorporate(type='table')]}) }}
{% endmaterialization %}
"""
# Not a drop: dbt lists the tables before this hook, and would then fail to rename one that is gone.
_START_HOOK = "{% if adapter.get_relation(target.database, 'main', 'NAME') %} delete from main.NAME {% endif %}"
_END_HOOK = """
create or replace table raw.last_run as select
'{{ selected_resources | reject("in", APPENDS) | sort | join(" ") }}' as selected,
'{{ results | map(attribute="node.unique_id") | select("in", selected_resources) | reject("in", APPENDS)
| sort | join(" ") }}' as results
"""
_PROFILE = {"type": "duckdb", "path": "{{ env_var('DBT_DUCKDB_PATH') }}", "threads": 1}


def first_day():
    return datetime.now(UTC).date() - timedelta(DAYS - 1)


@dataclass
class Node:
    name: str
    kind: str
    # Its rows come from the first. The others are summed.
    inputs: list[str] = field(default_factory=list)
    uses: list[str] = field(default_factory=list)
    constant: int = 1
    # An ancestor that it also reads without `ref`.
    by_name: str | None = None
    hook: str | None = None
    hook_size: int = 1
    # A hook outside the transaction can fail after the rows have landed.
    hook_commits_apart: bool = True
    description: str | None = None
    has_extra_column: bool = False
    data_test: bool = False
    unit_test: bool = False
    # "sql", "data_test" or "unit_test": the part that a bad edit has made fail.
    broken: str | None = None

    def __str__(self):
        plain = vars(Node("", ""))
        return " ".join(f"{key}={value}" for key, value in vars(self).items() if value != plain[key])

    @property
    def unique_id(self):
        return f"{self.kind if self.kind in ('seed', 'snapshot') else 'model'}.twin.{self.name}"


class Project:
    def __init__(self, nodes, end_hook=False, cleared_at_start=None):
        self.nodes = {node.name: node for node in nodes}
        self.end_hook, self.cleared_at_start = end_hook, cleared_at_start
        self.macro = self.rate = self.bonus = 1

    def of_kind(self, *kinds):
        return [node for node in self.nodes.values() if node.kind in kinds]

    def lineage(self, names):
        """These nodes, and the nodes and sources above them."""
        return reachable(names, lambda name: self.nodes[name].inputs if name in self.nodes else [])

    def descendants(self, names):
        return reachable(names, children_of({name: node.inputs for name, node in self.nodes.items()}).__getitem__)

    def recipe(self, node, job_vars):
        """All in the project and the job's settings that decides what this node executes."""
        values = {"macro": self.macro, "var": job_vars.get("rate", self.rate), "env": self.bonus}
        inlined = [self.recipe(parent, job_vars) for parent in self.of_kind("ephemeral") if parent.name in node.inputs]
        return self._code(node), [values.get(use) for use in node.uses], inlined

    def write(self, folder):
        for name, text in self._files().items():
            path = folder / name
            if not path.exists() or path.read_text() != text:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)

    def _files(self):
        settings = {"name": "twin", "profile": "twin", "vars": {"rate": self.rate}}
        if self.cleared_at_start:
            settings["on-run-start"] = _START_HOOK.replace("NAME", self.cleared_at_start)
        if self.end_hook:
            settings["on-run-end"] = _END_HOOK.replace("APPENDS", str([n.unique_id for n in self.of_kind(*APPENDS)]))
        tables = [*({"name": name} for name in SOURCES), {"name": EVENTS, "config": {"event_time": "seen_at"}}]
        schema = {"sources": [{"name": "raw", "tables": tables}], "models": [], "unit_tests": []}
        files = {
            "dbt_project.yml": yaml.safe_dump(settings),
            "profiles.yml": yaml.safe_dump({"twin": {"target": "local", "outputs": {"local": _PROFILE}}}),
            "macros/bump.sql": "{% macro bump() %}({{ step() }}){% endmacro %}",
            "macros/step.sql": f"{{% macro step() %}}{self.macro}{{% endmacro %}}",
            "macros/replaced.sql": _REPLACED,
        }
        for node in self.nodes.values():
            paths = {"seed": "seeds/{}.csv", "snapshot": "snapshots/{}.sql", "python": "models/{}.py"}
            files[paths.get(node.kind, "models/{}.sql").format(node.name)] = self._code(node)
            if node.description:
                schema["models"].append({"name": node.name, "description": node.description})
            if node.unit_test:
                schema["unit_tests"].append(self._unit_test(node))
            if node.data_test:
                bound = ">" if node.broken == "data_test" else "<"
                rule = f"amount {bound} 0 or exists (select 1 from raw.alarms)"
                files[f"tests/check_{node.name}.sql"] = f"select id from {self._relation(node.name)} where {rule}"
        return files | {"models/schema.yml": yaml.safe_dump(schema)}

    def _code(self, node):
        if node.kind == "seed":
            return "id,amount,label\n" + "".join(f"{row},{row * node.constant},s\n" for row in (1, 2, 3))
        if node.kind == "python":
            columns = f"id, amount + {'missing' if node.broken else node.constant} as amount, label"
            return f"def model(dbt, session):\n    return dbt.ref('{node.inputs[0]}').project('{columns}')\n"
        settings = ", ".join(f"{key}={json.dumps(value)}" for key, value in self._config(node).items())
        settings = settings.replace("true", "True").replace("false", "False")
        code = f"{{{{ config({settings}) }}}}\n{self._query(node)}\n"
        return f"{{% snapshot {node.name} %}}\n{code}{{% endsnapshot %}}" if node.kind == "snapshot" else code

    def _config(self, node):
        config = dict(_CONFIGS.get(node.kind, {"materialized": node.kind}))
        if node.kind == "microbatch":
            config["begin"] = str(first_day())
        if node.hook:
            sql = _HOOKS[node.hook].replace("SIZE", str(node.hook_size)).replace("NAME", node.name)
            config["post_hook"] = {"sql": f"{sql} /* hook */", "transaction": not node.hook_commits_apart}
        if node.description:
            config["persist_docs"] = {"relation": True}
        return config

    def _query(self, node):
        first, *others = map(self._relation, node.inputs)
        others += [f"main.{node.by_name}"] if node.by_name else []
        terms = [str(node.constant), *(_AMOUNTS[use] for use in node.uses if use in _AMOUNTS)]
        terms += [f"(select coalesce(sum(amount), 0) from {other})" for other in others]
        terms += {"sql": ["missing"], "unit_test": ["1"]}.get(node.broken, [])
        if "strict" in node.uses:
            terms.append("case when amount < 0 then error('a bad row') else 0 end")
        added = " + ".join(terms)
        label = " || ".join(["label", *(CLOCKS[use] for use in node.uses if use in CLOCKS)])
        if node.kind in APPENDS:
            return self._append(node, f"select cast(coalesce(sum(amount + {added}), 0) as bigint) from {first}")
        if node.kind == "microbatch":
            # Days before the usual window never change, so a complete table equals one built from nothing.
            added = f"case when id >= {DAYS - 1} then {added} else 0 end"
            return f"select id, cast(amount + {added} as bigint) as amount, label, seen_at from {first}"
        columns = f"cast(amount + {added} as bigint) as amount, {label} as label"
        if "star" in node.uses:
            return f"select * replace ({columns}) from {first}"
        columns += ", random() as noise" if "noise" in node.uses else ""
        columns += f", 7 as extra_{node.name}" if node.has_extra_column else ""
        only_new = f"{{% if is_incremental() %}} {_FILTERS[node.kind]} {{% endif %}}" if node.kind in _FILTERS else ""
        return f"select id, {columns} from {first} {only_new} {'order by id limit 2' if node.kind == 'pager' else ''}"

    def _append(self, node, total):
        """One row for each run, or for each trigger. Its hook fills in `amount`."""
        columns = f"({total}) as total, cast({'null' if node.hook else 0} as bigint) as amount"
        if node.kind == "append":
            return f"select 'run' as label, {columns}"
        names = "{{ fromjson(env_var('DBT_RUN_TRIGGERS')) }}"
        return f"select parse_filename(uri) as label, {columns} from unnest(cast({names} as text[])) as listed(uri)"

    def _relation(self, name):
        if name not in self.nodes:
            return f"{{{{ source('raw', '{name}') }}}}"
        if self.nodes[name].kind == "snapshot":
            return f"(select id, amount, label from {{{{ ref('{name}') }}}} where dbt_valid_to is null)"
        return f"{{{{ ref('{name}') }}}}"

    def _unit_test(self, node):
        amount = 5 + node.constant + self.macro * ("macro" in node.uses)
        given = {"input": self._relation(node.inputs[0]).strip("{ }"), "rows": [{"id": 1, "amount": 5, "label": "u"}]}
        expect = {"rows": [{"amount": amount}]}
        return {"name": f"unit_{node.name}", "model": node.name, "given": [given], "expect": expect}


def random_project(chance):
    project = Project([], end_hook=chance.random() < 0.25)
    kinds = ["seed"] * (chance.random() < 0.4) + chance.choices(list(_KINDS), list(_KINDS.values()), k=5)
    for kind, odds in {"microbatch": 0.2, "append": 0.3, "trigger_append": 0.3, "pager": 0.15}.items():
        if chance.random() < odds:
            kinds.insert(chance.randrange(len(kinds)), kind)
    for number, kind in enumerate([*kinds, "table"]):
        node = _random_node(chance, project, f"n{number}", kind)
        project.nodes[node.name] = node
    if chance.random() < 0.08:
        project.cleared_at_start = chance.choice(project.of_kind("table")).name
    return project


def _random_node(chance, project, name, kind):
    if kind == "seed":
        return Node(name, kind)
    if kind == "pager":
        # It takes two more rows at every run, so equal inputs do not make it current.
        return Node(name, kind, [chance.choice(SOURCES)])
    if kind == "microbatch":
        return Node(name, kind, [EVENTS], chance.sample(["macro", "var", "by_name"], 1))
    earlier = [node for node in project.nodes.values() if node.kind != "pager"]
    row_givers = [node.name for node in earlier if node.kind not in (*APPENDS, "microbatch")]
    first = chance.choice(row_givers[-3:] if row_givers and chance.random() < 0.8 else SOURCES)
    first_kind = project.nodes[first].kind if first in project.nodes else "source"
    if kind == "python" and first_kind not in ("source", "ephemeral", "snapshot"):
        return Node(name, kind, [first])
    node = Node(name, "table" if kind == "python" else kind, [first])
    unread = [other.name for other in earlier if project.descendants([other.name]) == {other.name} != {first}]
    if unread and chance.random() < 0.6:
        node.inputs.append(chance.choice(unread))
    above = [other for other in project.nodes.values() if other.name in project.lineage(node.inputs)]
    if node.kind == "table" and len(node.inputs) == 1 and first_kind in ("table", "view") and chance.random() < 0.3:
        node.uses, node.unit_test = chance.sample(["macro"], chance.randrange(2)), True
        return node

    node.uses = chance.choices(list(_AMOUNTS), [3, 3, 2, 2, 2, 1, 0.5, 2], k=chance.randrange(3))
    if kind in APPENDS:
        node.hook = "seal" if chance.random() < 0.6 else None
        return node
    if chance.random() < 0.17:
        node.uses.append(chance.choices(list(CLOCKS), [4, 1, 1, 1, 1])[0])
    if first_kind == "source" and node.kind == "table" and chance.random() < 0.5:
        node.uses.append("strict")
    if node.kind in ("table", "view") and chance.random() < 0.35:
        node.uses.append("noise" if node.kind == "table" and chance.random() < 0.3 else "star")
    # Only an ancestor, since nothing else would order the two.
    if (stored := [other.name for other in above if other.kind in ("table", "view")]) and chance.random() < 0.2:
        node.by_name = chance.choice(stored)
    if node.kind in ("table", "keyed", "watermark") and chance.random() < 0.4:
        node.hook = chance.choice(["update", "comment", "comment", "copy"]) if node.kind == "table" else "comment"
        node.hook_commits_apart = chance.random() < 0.7
    elif node.kind in ("table", "view") and chance.random() < 0.2:
        node.description = "About 1"
    # A bad row stays in a table that keeps history, where mending the source would not mend the test.
    node.data_test = all(other.kind in STATELESS for other in [node, *above]) and chance.random() < 0.45
    return node
