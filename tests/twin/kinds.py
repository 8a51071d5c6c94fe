"""The kinds of node, and the parts of which their code is made. `NAME` is the node's name."""

from dataclasses import dataclass, field

TRIGGERS = (
    "select label from ({% for uri in fromjson(env_var('DBT_RUN_TRIGGERS')) %} select '{{ uri.split('/')[-1] }}' "
    "as label union all {% endfor %} select '' as label) as listed where label <> ''"
)
_LAST = "(select coalesce(max(id), 0) from {{ this }})"


@dataclass(frozen=True)
class Kind:
    config: dict = field(default_factory=dict)
    # What a second build on the same inputs does. "same": it changes nothing. "adds": it adds the rows again.
    # "advances": it takes the next step. "kept": it changes nothing, if a post-hook of the first has finished.
    again: str = "same"
    # Which rows an incremental run takes.
    only: str = ""
    # One more column.
    key: str = ""
    hooks: tuple = ()


def _incremental(again="same", only="", key="", hooks=(), safe=None, **config):
    meta = {} if safe is None else {"meta": {"dbt_runner": {"safe_to_repeat": safe}}}
    return Kind({"materialized": "incremental"} | config | meta, again, only, key, hooks)


def _if_incremental(sql, otherwise=""):
    return f"{{% if is_incremental() %}} {sql} {{% else %}} {otherwise} {{% endif %}}"


_NEXT_KEY = _if_incremental("(select coalesce(max(k), 0) from {{ this }}) +") + " row_number() over (order by id) as k"
_NEXT_STEP = _if_incremental("least((select coalesce(max(k), 0) from {{ this }}) + 1, 4)", "1") + " as k"
_BY_PART = {"field": "part", "data_type": "date"}
KINDS = {
    **{name: Kind({"materialized": name}) for name in ("table", "view", "ephemeral")},
    **dict.fromkeys(("seed", "python"), Kind()),
    "custom": Kind({"materialized": "replaced"}),
    "snapshot": Kind({"unique_key": "id", "strategy": "check", "check_cols": ["amount", "label"]}),
    "feed": Kind({"materialized": "view", "event_time": "seen_at"}),
    "microbatch": _incremental(incremental_strategy="microbatch", event_time="seen_at", batch_size="day"),
    "keyed": _incremental(unique_key="id", incremental_strategy="merge"),
    "delete_insert": _incremental(only=f"id >= {_LAST} - 1", unique_key="id", incremental_strategy="delete+insert"),
    "overwrite": _incremental(
        key="date '2020-01-01' as part",
        incremental_strategy="insert_overwrite",
        partition_by=_BY_PART,
        partitions=["date '2020-01-01'"],
    ),
    "watermark": _incremental(only=f"id > {_LAST}"),
    "anti_join": _incremental(only="id not in (select id from {{ this }})"),
    "cleared": _incremental(hooks=("clear",)),
    "recent": _incremental(only="id >= 3", hooks=("clear_recent",)),
    "vouched": _incremental(incremental_strategy="add_new", safe=True),
    "pager": _incremental("advances", only=f"id > {_LAST}"),
    "stepper": _incremental("advances", key=_NEXT_STEP, unique_key="id"),
    "marked": _incremental("kept", only="id > (select id from raw.mark)", hooks=("move_mark",), full_refresh=False),
    "moved": _incremental("kept", hooks=("empty_landing",), full_refresh=False),
    "append": _incremental("adds"),
    "trigger_append": _incremental("adds"),
    "at_least": _incremental("adds", only=f"id >= {_LAST}"),
    "numbered": _incremental("adds", key=_NEXT_KEY),
    "next_key": _incremental("adds", key=_NEXT_KEY, unique_key="k"),
    "fresh_key": _incremental("adds", key="{{ new_uuid }} as noise", unique_key="noise"),
    "strategy": _incremental("adds", incremental_strategy="add"),
    "disowned": _incremental("adds", only=f"id > {_LAST}", safe=False),
}
STATELESS = ("table", "view", "ephemeral", "seed", "python", "custom", "cleared")
# These have a row for each day.
DATED = ("feed", "microbatch")

# Each adds to a model's amount. Beside it is the project's setting that it shows.
SETTINGS = {
    "macro": ("{{ bump() }}", "macro"),
    "computed_macro": ("{{ context['rule_' ~ 'eu']() }}", "rule"),
    "dispatched": ("{{ adapter.dispatch('levy')() }}", "levy"),
    "var": ("{{ var('rate') }}", "rate"),
    "computed_var": ("{{ var('RATE' | lower) }}", "rate"),
    "unset_var": ("{{ var('DUTY' | lower, 1) }}", "duty"),
    "env": ("{{ env_var('BONUS') }}", "BONUS"),
    "computed_env": ("{{ env_var('bonus' | upper) }}", "BONUS"),
    "unset_env": ("{{ env_var('extra' | upper, 1) }}", "EXTRA"),
    # The project's own `create_table_as` adds these.
    "override": ("0", "override"),
    "override_env": ("0", "TENANT"),
}
_LOAD_RATES = "create or replace table raw.rates_of_NAME as select amount from raw.rates"
# These add something that dbt does not know of.
UNLISTED = {
    "by_name": "(select amount from raw.rates)",
    "outside_view": "(select amount from raw.outer_rates)",
    "run_query": "{{ run_query('select amount from raw.rates')[0][0] if execute else 0 }}",
    "routine": "raw.fee(id)",
    "file": "(select amount from read_csv('../rates.csv'))",
    "jinja_load": f"{{% do execute and run_query('{_LOAD_RATES}') %}}(select amount from raw.rates_of_NAME)",
    "hook_load": "(select amount from raw.rates_of_NAME)",
    "shard": "(select amount from raw.shard_{{ model.batch.id if model.batch }})",
    "unit_routine": "raw.vat(0)",
}
CLOCKS = {
    "current_date": "current_date",
    "today": "today()",
    "timestamp": "cast(current_timestamp as date)",
    "now": "strftime(now(), '%d')",
    "jinja_date": "'{{ modules.datetime.date.today() }}'",
}
# A column that differs in every run.
NOISE = {"noise": "{{ new_uuid }}", "run_id": "'{{ invocation_id }}'"}

# Rows that no model's statement adds have an id below 0, and those below -100 are old.
STRAY_ROW = "insert into {{ this }} (id, label, total, amount) values (-1, 'stray', 0, 0)"
PRE_HOOKS = {
    "clear": _if_incremental("delete from {{ this }} where true"),
    "clear_recent": _if_incremental("delete from {{ this }} where id >= 3"),
    "expire_first": _if_incremental("delete from {{ this }} where id < -100"),
    "stray": _if_incremental(STRAY_ROW),
    "load": _LOAD_RATES,
}
POST_HOOKS = {
    "update": "update {{ this }} set amount = amount + SIZE where true",
    "comment": "comment on table {{ this }} is 'checked SIZE'",
    "copy": "create or replace table raw.copy_of_NAME as select id, amount + SIZE as amount from {{ this }}",
    "expire": "delete from {{ this }} where id < (select max(id) - 1000 from {{ this }})",
    "log": f"insert into raw.served (label) {TRIGGERS} and label not in (select label from raw.served)",
    "seal": "update {{ this }} set amount = total where amount is null",
    # The emulator cannot assign a bare subquery.
    "move_mark": f"update raw.mark set id = 0 + {_LAST} where true",
    "empty_landing": "delete from raw.landing where true",
}
# A project hook or a step runs these. They may be cut short and run again.
LOAD = (
    "delete from raw.orders where id in (select id from raw.inbox)",
    "insert into raw.orders (id, amount, label) select id, amount, label from raw.inbox",
    "delete from raw.inbox where true",
)
PUBLISH = ("create or replace table raw.published as select sum(amount) as amount from raw.orders",)

MACROS = """
{% macro bump() %}({{ step() }}){% endmacro %}
{% macro default__levy() %}1{% endmacro %}
{% macro get_incremental_add_sql(parts) %}
  insert into {{ parts.target_relation }} by name select * from {{ parts.temp_relation }}
{% endmacro %}
{% macro get_incremental_add_new_sql(parts) %}
  {{ get_incremental_add_sql(parts) }} where id not in (select id from {{ parts.target_relation }})
{% endmacro %}
{% materialization replaced, default %}
  {% call statement('main') %} create or replace table {{ this }} as {{ sql }} {% endcall %}
  {% do adapter.commit() %}
  {{ return({'relations': [this.incorporate(type='table')]}) }}
{% endmaterialization %}
{% materialization untouched, default %}
  {% call noop_statement('main', 'untouched') %} {% endcall %}
  {{ return({'relations': []}) }}
{% endmaterialization %}
"""
OVERRIDE = """
{% macro create_table_as(temporary, relation, code, language='sql') %}
  {% if model.name in NAMES %}
    {% set code %} select * replace (amount + SIZE * {{ env_var('TENANT') }} as amount) from ({{ code }}) {% endset %}
  {% endif %}
  {{ return(dbt.create_table_as(temporary, relation, code, language, **kwargs)) }}
{% endmacro %}
"""
# Not a drop: dbt lists the tables before this hook, and would then fail to rename one that is gone.
START_HOOK = (
    "{% if adapter.get_relation(target.database, 'marts', 'NAME') %} delete from marts.NAME where true {% endif %}"
)
END_HOOK = """
create or replace table raw.last_run as select '{{ selected_resources | sort | join(" ") }}' as selected,
'{{ results | map(attribute="node.unique_id") | select("in", selected_resources) | sort | join(" ") }}' as results
"""

# What an adapter, or the emulator, cannot run.
LACKS = {
    "duckdb": {"overwrite"},
    "bigquery": {"python", "microbatch", "delete_insert", "vouched", "strategy", "comment", "description"}
    | {"routine", "unit_routine", "file", *CLOCKS.keys() - {"jinja_date"}},
}
