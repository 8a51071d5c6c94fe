"""A stale parse cache never changes a result."""

import gzip
import json
import shutil

import msgspec
import pytest

from runner.project.names import CACHE_FILE, PREPARED_FOLDER
from runner.state.parse_cache import PREPARED_FACTS, find_prepared
from tests.rig.processes import Job

pytestmark = pytest.mark.thorough

PROJECT = {
    "models/base.sql": "{{ config(alias='base_' ~ var('suffix', 'a'), schema=env_var('AREA', 'north')) }} select 1 v",
    "models/top.sql": "{{ config(alias=top_name()) }} select v, '{{ target.schema }}' as s from {{ ref('base') }}",
    "macros/names.sql": "{% macro top_name() %}{{ return('top_' ~ target.name) }}{% endmacro %}",
    "profiles.yml": """tiny:
      target: one
      outputs:
        one: &one {type: duckdb, path: "{{ env_var('DBT_DUCKDB_PATH') }}", schema: "{{ env_var('DATASET') }}"}
        two: *one""",
}


def build(job, **env):
    """What the log says of the cache, and each model's relation and compiled SQL."""
    run = job.run(DBT_TARGET_PATH=job.folder / "target", **env).expect("succeeded", 0)
    nodes = json.loads((job.folder / "target/manifest.json").read_text())["nodes"]
    (parse,) = run.events("parse")
    return parse["message"], {name: (node["relation_name"], node["compiled_code"]) for name, node in nodes.items()}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """One prepared project, which each test finds at the same path, as an image's executions would."""
    job = Job(tmp_path_factory.mktemp("prepared")).new_project(PROJECT)
    job.env["DATASET"] = "sales"
    assert job.run("prepare").code == 0
    return job, build(job)


@pytest.fixture
def job(prepared):
    job = prepared[0]
    shutil.rmtree(job.store, ignore_errors=True)
    return job.write(PROJECT)


def test_the_prepared_cache_is_used(prepared):
    assert prepared[1][0] == "Used the parse cache from the prepared project."


@pytest.mark.parametrize(
    ("files", "env", "cause"),
    [
        ({"models/base.sql": "{{ config(alias='moved') }} select 2 as v"}, {}, "the project's code"),
        ({"macros/names.sql": "{% macro top_name() %}{{ return('renamed') }}{% endmacro %}"}, {}, "the project's code"),
        ({}, {"DBT_VARS": "suffix: b"}, "the vars"),
        ({}, {"AREA": "south"}, "the environment"),
        ({}, {"DBT_TARGET": "two"}, "the target"),
    ],
)
def test_a_change_gives_what_an_uncached_run_gives(job, prepared, files, env, cause):
    story, built = build(job.write(files), **env)
    assert story.startswith(f"Parsed in full: {cause} changed since `dbt-runner prepare`")
    assert built == build(job, DBT_PARTIAL_PARSE="false", **env)[1]
    assert built != prepared[1][1]


def test_a_job_with_its_own_dataset_and_vars_parses_once(job):
    env = {"DATASET": "finance", "DBT_VARS": "suffix: b"}
    first, second = build(job, **env), build(job, **env)
    assert first[0].startswith("Parsed in full")
    assert second == ("Used the parse cache from the store.", first[1])
    assert second[1]["model.tiny.base"][0].endswith('"finance_north"."base_b"')


# Each leaves a value of the run in the model's parsed config.
FROZEN_BY_DBT = {
    "header": "{% call set_sql_header(config) %} select '{{ invocation_id }}'; {% endcall %}",
    "macro": "{{ config(meta={'v': stamp()}) }}",
    "shaping_macro": "{{ stamp_config() }}",
    "captured": "{% set v %}{{ stamp() }}{% endset %}{{ config(meta={'v': v}) }}",
    "appended": "{% set v = [] %}{{ v.append(invocation_id) or '' }}{{ config(meta={'v': v}) }}",
    "returned": "{{ config(meta={'v': returned()}) }}",
    "variable": "{{ config(meta={'v': var('stamp')}) }}",
    "lookup": "{{ config(meta={'v': context['invocation' ~ '_id']}) }}",
    "got": "{{ config(meta={'v': builtins.get('run_started_at') | string}) }}",
    "clock": "{% set clock = modules['date' ~ 'time'].datetime.now %}{{ config(meta={'v': clock() | string}) }}",
    "arguments": "{{ config(meta={'v': invocation_args_dict.log_path | string}) }}",
    "flag": "{{ config(meta={'v': flags.LOG_PATH}) }}",
    "host": "{{ config(meta={'v': env_var('HOST' ~ 'NAME')}) }}",
}
HARMLESS = {
    "printed": "-- {{ run_started_at.strftime('%Y') }} {{ modules.datetime.date.today() }} {{ var('stamp') }}",
    "printed_by_macro": "-- {{ stamp() }} {{ returned() }} {{ env_var('DBT_RUN_TRIGGERS') }}",
    "at_run_time": "{% if execute and flags.FULL_REFRESH %}{% set v = invocation_id %}{% endif %}",
    "namesake": "{% for flags in ['a'] %}{{ config(tags=[flags]) }}{% endfor %}{% set v = flags.WHICH %}",
}
PER_RUN = {
    **{f"models/{name}.sql": f"{code}\nselect 1 as x" for name, code in (FROZEN_BY_DBT | HARMLESS).items()},
    "models/described.sql": "select 1 as x",
    "models/described.yml": """
      models: [{name: described, config: {meta: {v: "{{ invocation_id }}"}}, columns: [{name: x, tests: [unique]}]}]""",
    "models/sources.yml": """
      sources: [{name: s, schema: information_schema, tables: [{name: tables, tests: [stamped]}]}]""",
    "models/named.sql": "select 1 as x",
    "snapshots/snap.sql": """
      {% snapshot snap %}{{ config(unique_key='x', strategy='check', check_cols='all') }}{{ stamp_config() }}
      select 1 as x{% endsnapshot %}""",
    "macros/stamp.sql": """
      {% macro generate_alias_name(custom, node) %}
        {{- node.name }}{% if node.name == 'named' %}_{{ invocation_id[:8] }}{% endif -%}
      {% endmacro %}
      {% macro stamp() %}{{ invocation_id }}{% endmacro %}
      {% macro returned() %}{{ return(invocation_id) }}{% endmacro %}
      {% macro stamp_config() %}{{ config(meta={'v': invocation_id}) }}{% endmacro %}
      {% test stamped(model) %}{{ stamp_config() }} select 1 where false{% endtest %}""",
}
PER_RUN_SETTINGS = """
vars: {stamp: "{{ invocation_id }}"}
on-run-end: ["select '{{ invocation_id }}', '{{ stamp() }}'"]
models: {+post-hook: "select '{{ run_started_at }}'"}
"""


def test_only_what_depends_on_the_run_is_parsed_again(tmp_path):
    job = Job(tmp_path).new_project(PER_RUN, PER_RUN_SETTINGS)
    prepare = job.run("prepare", HOSTNAME="builder")
    assert "Not set here: DBT_BIGQUERY_DATASET, DBT_BIGQUERY_PROJECT." in prepare.stdout, prepare.stderr
    cached = msgspec.msgpack.decode((job.project / PREPARED_FOLDER / CACHE_FILE).read_bytes())["nodes"]
    run = job.run(DBT_TARGET_PATH=tmp_path / "target", HOSTNAME="job").expect("succeeded", 0)
    assert run.events("parse")[0]["message"] == "Used the parse cache from the prepared project."
    nodes = json.loads((tmp_path / "target/manifest.json").read_text())["nodes"]
    assert nodes.keys() == cached.keys()

    def changed(read):
        return {node["name"] for key, node in nodes.items() if read(node) != read(cached[key])}

    per_run = {*FROZEN_BY_DBT, "described", "named", "snap", "source_stamped_s_tables_"}
    assert changed(lambda node: (node["alias"], node["config"]["meta"], node["config"].get("sql_header"))) == per_run
    assert changed(lambda node: node["created_at"]) == per_run | {"unique_described_x"}


@pytest.mark.parametrize(
    ("settings", "place"),
    [
        ('models: {+schema: "s_{{ run_started_at.year }}"}', "dbt_project.yml"),
        ("on-run-end: \"{% if run_started_at.day == 0 %}{{ ref('a') }}{% endif %}\"", "a hook"),
    ],
)
def test_no_cache_is_kept_of_what_dbt_cannot_parse_again(tmp_path, settings, place):
    job = Job(tmp_path).new_project({"models/a.sql": "select 1 as x"}, settings)
    assert f"Kept no parse cache: {place}" in job.run("prepare").stdout
    assert not (job.project / PREPARED_FOLDER / CACHE_FILE).exists()


# Like dbt-loom, it lists a project that has no folder.
PLUGIN = """
import os
from types import SimpleNamespace
from dbt.parser.manifest import ManifestLoader
from dbt.plugins.manager import dbt_hook, dbtPlugin
from dbt.plugins.manifest import ModelNodeArgs, PluginNodes

class HookArgs(ModelNodeArgs):
    unique_id = "operation.core.core-on-run-end-0"

class Mesh(dbtPlugin):
    def initialize(self):
        check = ManifestLoader.check_valid_access_property
        def list_and_check(loader):
            loader.root_project.dependencies["core"] = SimpleNamespace(restrict_access=False, vars={})
            return check(loader)
        ManifestLoader.check_valid_access_property = list_and_check

    @dbt_hook
    def get_nodes(self):
        nodes = PluginNodes()
        if not (table := os.environ.get("MESH_TABLE")):
            raise BaseException("No manifest")
        nodes.add_model(ModelNodeArgs("accounts", "core", table, "main", "warehouse", access="public"))
        nodes.add_model(HookArgs("core-on-run-end-0", "core", "core-on-run-end-0", "main", "warehouse"))
        return nodes

plugins = [Mesh]
"""


def test_a_plugins_nodes_are_neither_frozen_nor_built(tmp_path):
    job = Job(tmp_path).new_project({"models/a.sql": "select * from {{ ref('core', 'accounts') }}"})
    job.write({"plugins/dbt_mesh.py": PLUGIN}).env["PYTHONPATH"] = job.project / "plugins"
    job.rows("create table moved as select 7 as id")
    assert "Left the parse to the first run" in job.run("prepare").stdout
    assert job.run("prepare", MESH_TABLE="gone").code == 0
    run = job.run(MESH_TABLE="moved", DBT_SELECT="a").expect("succeeded", 0)
    assert run.events("parse")[0]["cache_used"]
    planned = json.loads(job.run("plan", "--json", MESH_TABLE="moved", DBT_SELECT="core.accounts+").stdout)["nodes"]
    assert [node["unique_id"] for node in planned] == ["model.tiny.a"]
    assert "belongs to another project" in job.run("plan", MESH_TABLE="moved", DBT_SELECT="core.accounts").stderr
    assert (run.statuses, job.rows("from a")) == ({"a": "success"}, [(7,)])


def test_a_damaged_prepared_cache_is_passed_over(prepared, tmp_path):
    folder = shutil.copytree(prepared[0].project / PREPARED_FOLDER, tmp_path / PREPARED_FOLDER)
    facts, cache = (folder / PREPARED_FACTS).read_bytes(), (folder / CACHE_FILE).read_bytes()
    key = json.loads(facts)["key"]
    damage = [(PREPARED_FACTS, data) for data in (b"", b"[1]", b'{"key": 1}', b"\xff", b"[" * 100_000, facts[:-9])]
    damage += [(CACHE_FILE, data) for data in (b"", cache[:-9], cache.replace(b"top_one", b"top_two"))]
    for name, data in damage:
        whole = (folder / name).read_bytes()
        assert find_prepared(tmp_path, key).path
        (folder / name).write_bytes(data)
        assert not find_prepared(tmp_path, key).path, data[:20]
        (folder / name).write_bytes(whole)


def test_a_damaged_stored_cache_is_replaced(job):
    first = build(job, DATASET="finance")
    (stored,) = job.store.rglob("cache/*.gz")
    header, _, packed = stored.read_bytes().partition(b"\n")
    # dbt reads this one, and trips over it later.
    hollow = msgspec.msgpack.decode(gzip.decompress(packed)) | {"macros": {}}
    hollow["files"]["tiny://models/top.sql"]["checksum"]["checksum"] = ""
    for damaged in (packed[:-9], gzip.compress(msgspec.msgpack.encode(hollow))):
        stored.write_bytes(header + b"\n" + damaged)
        story, built = build(job, DATASET="finance")
        assert story.startswith("Parsed in full") and built == first[1]
        assert msgspec.msgpack.decode(gzip.decompress(stored.read_bytes().partition(b"\n")[2]))["macros"]
