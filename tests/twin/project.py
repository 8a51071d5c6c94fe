"""A small dbt project, as data that a history can edit and write out again.

Every relation has an `id`, an `amount` and a `label`. Each thing that a model can depend on adds to one of the
last two, so a change to it shows in the model's rows and in those of all that read it.
"""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import jinja2
import yaml

from runner.project.plan import children_of, reachable
from tests.twin import kinds
from tests.twin.kinds import CLOCKS, DATED, KINDS, NOISE, POST_HOOKS, PRE_HOOKS, SETTINGS, UNLISTED

SOURCES = ("orders", "refunds")
EVENTS, LANDING = "events", "landing"
# The last of these days is the real one. A microbatch model's usual window is two days.
DAYS = 5
_PROFILES = {
    "duckdb": {"path": "{{ env_var('DBT_DUCKDB_PATH') }}", "schema": "marts"},
    "bigquery": {"method": "oauth", "project": "{{ env_var('DBT_BIGQUERY_PROJECT') }}", "dataset": "marts"}
    | {"location": "US", "job_retries": 0},
}
_UUIDS = {"duckdb": "cast(uuid() as text)", "bigquery": "generate_uuid()"}


def date_of(day):
    return datetime.now(UTC).date() - timedelta(DAYS - day)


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
    hooks: list[str] = field(default_factory=list)
    hook_size: int = 1
    # A hook outside the transaction can fail after the rows have landed.
    hooks_commit_apart: bool = True
    description: str | None = None
    has_extra_column: bool = False
    data_test: bool = False
    unit_test: bool = False
    # "sql", "hook", "data_test" or "unit_test": the part that a bad edit has made fail.
    broken: str | None = None

    def __str__(self):
        plain = vars(Node("", ""))
        return " ".join(f"{key}={value}" for key, value in vars(self).items() if value != plain[key])

    @property
    def unique_id(self):
        return f"{self.kind if self.kind in ('seed', 'snapshot') else 'model'}.twin.{self.name}"

    @property
    def again(self):
        return KINDS[self.kind].again

    @property
    def is_view(self):
        return KINDS[self.kind].config.get("materialized") == "view"

    def hook_sql(self, hooks):
        """Those of its hooks that are among `hooks`."""
        listed = [hooks[name] for name in (*self.hooks, *KINDS[self.kind].hooks) if name in hooks]
        return [sql.replace("SIZE", str(self.hook_size)).replace("NAME", self.name) for sql in listed]

    def post_hooks_for(self, triggers):
        names = {"this": f"marts.{self.name}", "fromjson": json.loads, "env_var": lambda _: json.dumps(triggers)}
        return [jinja2.Template(sql).render(names) for sql in self.hook_sql(POST_HOOKS)]


class Project:
    def __init__(self, nodes, adapter="duckdb", threads=1, loader=None, first_today=DAYS):
        """`loader` is "hook" or "step": what moves raw.inbox into raw.orders."""
        self.nodes = {node.name: node for node in nodes}
        self.adapter, self.threads, self.loader, self.first_today = adapter, threads, loader, first_today
        self.end_hook, self.cleared_at_start = False, None
        # Those in capitals are environment variables. At 1, an optional variable or macro is not there.
        self.settings = {setting: 1 for _, setting in SETTINGS.values()}

    def __str__(self):
        return "\n".join([str({k: v for k, v in vars(self).items() if k != "nodes"}), *map(str, self.nodes.values())])

    def of_kind(self, *names):
        """A name is that of a kind, or says what its second build does."""
        return [node for node in self.nodes.values() if node.kind in names or node.again in names]

    def lineage(self, names):
        """These nodes, and the nodes and sources above them."""
        return reachable(names, lambda name: self.nodes[name].inputs if name in self.nodes else [])

    def descendants(self, names):
        return reachable(names, children_of({name: node.inputs for name, node in self.nodes.items()}).__getitem__)

    @property
    def env(self):
        shown = {name: str(value) for name, value in self.settings.items() if name.isupper()}
        return {name: value for name, value in shown.items() if (name, value) != ("EXTRA", "1")}

    def values(self, node, job_vars):
        """The settings that show in this node's rows."""
        names = {SETTINGS[use][1] for each in self._inlined(node) for use in each.uses if use in SETTINGS}
        names -= {"TENANT"} if self.settings["override"] == 1 else set()
        return {name: (self.settings | job_vars)[name] for name in names}

    def recipe(self, node, job_vars):
        """All in the project and the job's settings that decides what this node executes."""
        return [self._code(each) for each in self._inlined(node)], self.values(node, job_vars)

    def _inlined(self, node):
        parents = [parent for parent in self.of_kind("ephemeral") if parent.name in node.inputs]
        return [node, *(each for parent in parents for each in self._inlined(parent))]

    def write(self, folder, configs=None):
        """`configs` has more config for some of the nodes."""
        for name, text in self._files(configs or {}).items():
            path = folder / name
            if not text:
                path.unlink(missing_ok=True)
            elif not path.exists() or path.read_text() != text:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)

    def _files(self, configs):
        tables = [{"name": name} for name in (*SOURCES, LANDING)]
        tables.append({"name": EVENTS, "config": {"event_time": "seen_at"}})
        schema = {"sources": [{"name": "raw", "tables": tables}], "models": [], "unit_tests": []}
        profile = {"type": self.adapter, "threads": self.threads} | _PROFILES[self.adapter]
        files = {
            "dbt_project.yml": yaml.safe_dump(self._project_file()),
            "profiles.yml": yaml.safe_dump({"twin": {"target": "local", "outputs": {"local": profile}}}),
            **{f"macros/{name}.sql": text for name, text in self._macros().items()},
        }
        for node in self.nodes.values():
            paths = {"seed": "seeds/{}.csv", "snapshot": "snapshots/{}.sql", "python": "models/{}.py"}
            files[paths.get(node.kind, "models/{}.sql").format(node.name)] = self._code(node, configs.get(node.name))
            if node.description:
                schema["models"].append({"name": node.name, "description": node.description})
            if node.unit_test:
                schema["unit_tests"].append(self._unit_test(node))
            if node.data_test:
                bound = ">" if node.broken == "data_test" else "<"
                rule = f"amount {bound} 0 or exists (select 1 from raw.alarms)"
                files[f"tests/check_{node.name}.sql"] = f"select id from {self._relation(node.name)} where {rule}"
        return files | {"models/schema.yml": yaml.safe_dump(schema)}

    def _project_file(self):
        start = [kinds.START_HOOK.replace("NAME", self.cleared_at_start)] if self.cleared_at_start else []
        duty = {} if self.settings["duty"] == 1 else {"duty": self.settings["duty"]}
        return {
            "name": "twin",
            "profile": "twin",
            "vars": {"rate": self.settings["rate"]} | duty,
            "on-run-start": [*start, *(kinds.LOAD if self.loader == "hook" else ())],
            "on-run-end": [kinds.END_HOOK] * self.end_hook,
        }

    def _macros(self):
        def macro(name, body):
            return f"{{% macro {name}() %}}{body}{{% endmacro %}}"

        now, names = self.settings, [node.name for node in self.nodes.values() if "override" in node.uses]
        override = kinds.OVERRIDE.replace("NAMES", str(names)).replace("SIZE", str(now["override"]))
        steps = {"load": kinds.LOAD, "publish": kinds.PUBLISH}
        return {
            "fixed": kinds.MACROS,
            "step": macro("step", now["macro"]),
            "rule": macro("rule_eu", now["rule"]),
            "levy": macro(f"{self.adapter}__levy", now["levy"]) * (now["levy"] > 1),
            "override": override * (now["override"] > 1),
            **{name: macro(name, "".join(f'{{% do run_query("{s}") %}}' for s in sql)) for name, sql in steps.items()},
        }

    def _code(self, node, more_config=None):
        if node.kind == "seed":
            return "id,amount,label\n" + "".join(f"{row},{row * node.constant},s\n" for row in (1, 2, 3))
        if node.kind == "python":
            columns = f"id, amount + {'missing' if node.broken else node.constant} as amount, label"
            return f"def model(dbt, session):\n    return dbt.ref('{node.inputs[0]}').project('{columns}')\n"
        config = ", ".join(f"{key}={value!r}" for key, value in (self._config(node) | (more_config or {})).items())
        query = self._query(node).replace("NAME", node.name).replace("{{ new_uuid }}", _UUIDS[self.adapter])
        code = f"{{{{ config({config}) }}}}\n{query}\n"
        return f"{{% snapshot {node.name} %}}\n{code}{{% endsnapshot %}}" if node.kind == "snapshot" else code

    def _config(self, node):
        config = dict(KINDS[node.kind].config)
        # BigQuery has no transaction, and its incremental models skip the hooks that ask to be outside one.
        is_inside = not node.hooks_commit_apart or self.adapter == "bigquery"
        after = ["select missing"] * (node.broken == "hook") + node.hook_sql(POST_HOOKS)
        hooks = {"pre_hook": node.hook_sql(PRE_HOOKS), "post_hook": [f"{sql} /* hook */" for sql in after]}
        config |= {when: [{"sql": s, "transaction": is_inside} for s in sql] for when, sql in hooks.items() if sql}
        if node.kind == "microbatch":
            config["begin"] = str(date_of(1))
        if node.description:
            config["persist_docs"] = {"relation": True}
        return config

    def _query(self, node):
        kind, first, added = KINDS[node.kind], self._relation(node.inputs[0]), self._added(node)
        if node.kind in DATED:
            # The code shows only in days that stay in the window, so a complete table equals one built from nothing.
            added = f"case when id >= {DAYS - 1} then {added} else 0 end"
            return f"select id, cast(amount + {added} as bigint) as amount, label, seen_at from {first}"
        label = " || ".join(["label", *(CLOCKS[use] for use in node.uses if use in CLOCKS)])
        amount = f"cast(amount + {added} as bigint)"
        if "star" in node.uses:
            return f"select * replace ({amount} as amount, {label} as label) from {first}"
        if node.kind in ("append", "trigger_append"):
            # One row for each run, or for each trigger.
            rows = kinds.TRIGGERS if node.kind == "trigger_append" else "select 'run' as label"
            amount = f"(select cast(coalesce(sum({amount}), 0) as bigint) from {first})"
            first = f"(select 1 as id, label from ({rows}) as each_row) as each_row"
        columns = [f"{amount} as amount"]
        if node.again != "same":
            # The statement's work shows in `total`, and the hooks' in `amount`.
            columns = [f"{amount} as total", f"{'cast(null as bigint)' if 'seal' in node.hooks else amount} as amount"]
        columns += [f"{label} as label", kind.key, f"7 as extra_{node.name}" * node.has_extra_column]
        columns += [f"{NOISE[use]} as noise" for use in node.uses if use in NOISE]
        only = f"{{% if is_incremental() %}} where {kind.only} {{% endif %}}" * bool(kind.only)
        page = "order by id limit 2" * (node.kind == "pager")
        return f"select id, {', '.join(filter(None, columns))} from {first} {only} {page}"

    def _added(self, node):
        first, *others = map(self._relation, node.inputs)
        others += [f"marts.{node.by_name}"] if node.by_name else []
        parts = UNLISTED | {use: sql for use, (sql, _) in SETTINGS.items()}
        parts["strict"] = "case when amount < 0 then error('a bad row') else 0 end"
        parts["same_run"] = f"(select count(*) from {first} where noise = {NOISE['run_id']})"
        terms = [str(node.constant), *(parts[use] for use in node.uses if use in parts)]
        terms += [f"(select coalesce(sum(amount), 0) from {other})" for other in others]
        return " + ".join(terms + {"sql": ["missing"], "unit_test": ["1"]}.get(node.broken, []))

    def _relation(self, name):
        if name not in self.nodes:
            return f"{{{{ source('raw', '{name}') }}}}"
        if self.nodes[name].kind == "snapshot":
            return f"(select id, amount, label from {{{{ ref('{name}') }}}} where dbt_valid_to is null)"
        return f"{{{{ ref('{name}') }}}}"

    def _unit_test(self, node):
        amount = 5 + node.constant + self.settings["macro"] * ("macro" in node.uses)
        given = {"input": self._relation(node.inputs[0]).strip("{ }"), "rows": [{"id": 1, "amount": 5, "label": "u"}]}
        expect = {"rows": [{"amount": amount}]}
        return {"name": f"unit_{node.name}", "model": node.name, "given": [given], "expect": expect}
