"""A project sees under the runner what it sees under plain dbt. docs/selection.md lists each difference."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rig.processes import ROOT
from tests.worker.in_process import plan_of, with_parsed

LOOK = """
{% macro look(who, more={}) %}{% if execute %}
  {% set seen = {'flags': {}, 'invocation_args_dict': {}, 'graph': {}, 'selected_resources': selected_resources | sort} %}
  {% for kind, nodes in graph.items() %}{% do seen.graph.update({kind: dict(nodes.items())}) %}{% endfor %}
  {% for name in FLAGS %}{% do seen.flags.update({name: flags[name] | string}) %}{% endfor %}
  {% for name, value in invocation_args_dict.items() %}{% do seen.invocation_args_dict.update({name: value | string}) %}{% endfor %}
  {% do seen.update(more) %}
  {% do run_query("insert into main.seen values ('" ~ who ~ "', $json$" ~ tojson(seen) ~ "$json$)") %}
{% endif %}{% endmacro %}
{% macro look_at_end() %}
  {% set ran = [] %}{% for result in results %}{% do ran.append(result.node.unique_id ~ ' ' ~ result.status) %}{% endfor %}
  {{ look('end', {'results': ran | sort, 'schemas': schemas | sort}) }}
{% endmacro %}
"""  # noqa: E501
# These differ between any two runs of dbt.
BY_RUN = re.compile(
    r"\.(created_at|generated_at|invocation_id|invocation_started_at|run_started_at|elapsed_time|execution_time"
    r"|thread_id|started_at|completed_at)$"
)


def leaves(value, path=""):
    if isinstance(value, dict):
        for key, part in value.items():
            yield from leaves(part, f"{path}.{key}")
    elif isinstance(value, list) and any(isinstance(part, dict) for part in value):
        for at, part in enumerate(value):
            yield from leaves(part, f"{path}.{part.get('unique_id', at)}")
    elif not BY_RUN.search(path):
        yield path, value


def what_was_seen(job, artifacts):
    seen = {who: json.loads(text) for who, text in job.rows("from seen")}
    assert set(seen) == {"start", "model", "end"}
    job.rows("delete from seen")
    return dict(leaves(seen | {name: json.loads((artifacts / f"{name}.json").read_text()) for name in ARTIFACTS}))


ARTIFACTS = ("manifest", "run_results")


@pytest.mark.thorough
def test_jinja_and_the_artifacts_differ_only_as_documented(job):
    from dbt.flags import get_flag_obj

    job.rows("create table seen (who text, what text)")
    job.new_project(
        {
            "macros/look.sql": LOOK.replace("FLAGS", str(list(vars(get_flag_obj())))),
            "seeds/raw.csv": "id\n1\n",
            "models/stage.sql": "{{ config(materialized='ephemeral') }} from {{ ref('raw') }}",
            "models/mart.sql": "{{ config(schema='marts') }} {{ look('model') }} from {{ ref('stage') }}",
            "models/other.sql": "select 1 as id",
            "models/mart.yml": "models: [{name: mart, columns: [{name: id, data_tests: [unique]}]}]",
        },
        "on-run-start: '{{ look(\"start\") }}'\non-run-end: '{{ look_at_end() }}'\nflags: {fail_fast: true}",
    )
    args = ["build", "--select", "+mart", "other", "--exclude", "other", "--vars", "{day: 1}", "--full-refresh"]
    plain = job.environment(DBT_PROFILES_DIR=job.project, DBT_PARTIAL_PARSE="true")
    subprocess.run([Path(sys.executable).with_name("dbt"), *args], env=plain, check=True, capture_output=True)
    under_dbt = what_was_seen(job, job.project / "target")
    # The second run starts from the parse cache, which another selection made.
    job.run("build", "--select", "other", "--vars", "{day: 1}", "--full-refresh").expect("succeeded", 0)
    job.rows("delete from seen")
    run = job.run(*args).expect("succeeded", 0)
    under_runner = what_was_seen(job, job.store / "runs" / run.finished["run_id"])

    assert under_dbt[".model.invocation_args_dict.select"] == "('+mart', 'other')"
    differing = {
        path for path in under_dbt.keys() | under_runner.keys() if under_dbt.get(path) != under_runner.get(path)
    }
    table = (ROOT / "docs/selection.md").read_text().partition("## What a project sees")[2]
    documented = set(re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\|([^|]*)\|", table))))
    unexplained = [path for path in sorted(differing) if path.rpartition(".")[2].lower() not in documented]
    assert {path: (under_dbt.get(path), under_runner.get(path)) for path in unexplained} == {}


METRIC = """
semantic_models:
  - name: sales
    model: ref('a')
    defaults: {agg_time_dimension: sold_on}
    entities: [{name: sale, expr: id, type: primary}]
    dimensions: [{name: sold_on, expr: day, type: time, type_params: {time_granularity: day}}]
    measures: [{name: total, agg: sum, expr: id}]
metrics: [{name: revenue, label: Revenue, type: simple, type_params: {measure: total}}]
models:
  - {name: b, columns: [{name: id, data_tests: [{relationships: {to: "ref('a')", field: id}}]}]}
  - {name: spine, time_spine: {standard_granularity_column: day}, columns: [{name: day, granularity: day}]}
"""


def test_a_metric_brings_its_upstream_and_a_project_flag_counts(job):
    models = {f"models/{name}.sql": "select 1 as id, current_date as day" for name in ("a", "b", "spine")}
    job.new_project({**models, "models/metrics.yml": METRIC}, "flags: {indirect_selection: eager}")

    def kinds(build):
        plans = [plan_of(job, build.project, DBT_SELECT=select) for select in ("metric:revenue", "a")]
        return [sorted(node.unique_id.split(".")[2][:13] for node in plan.nodes) for plan in plans]

    assert with_parsed(job, kinds) == [["a"], ["a", "b", "relationships"]]


@pytest.mark.parametrize("flag", ["--model", "--models", "-m"])
def test_each_spelling_of_select_is_a_selection(flag):
    from runner.cli.arguments import normalise
    from runner.cli.main import cli

    context = cli.commands["build"].make_context("build", normalise(["build", flag, "a", "b"])[1:])
    assert (context.params["select"], context.params["dbt_args"]) == (("a b",), ())


def test_a_selection_that_only_dbt_would_see_is_refused(job):
    job.new_project({"models/a.sql": "select 1 as id"})
    # The runner would take this flag for itself, so the arguments are put in behind its back.
    start = "from runner import settings; load = settings.load\n"
    start += "settings.load = lambda *a: __import__('dataclasses').replace(load(*a), dbt_args=('--select', 'a'))\n"
    job.command = [sys.executable, "-c", start + "import runner.__main__"]
    assert "would also select by 'a'" in job.run().expect("refused", 2).finished["message"]
