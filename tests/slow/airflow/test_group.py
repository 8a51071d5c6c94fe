import json

from benchmarks.projects import generated


def states(**by_name):
    return {f"dbt.{name}": state for name, state in by_name.items()}


def test_fifty_models_are_one_execution_and_a_failure_blocks_only_its_descendants(site, installed):
    twice = "{{ config(materialized='incremental') }} select 1 as id, 1 as amount from {{ ref('g3_m5') }}, range(2)"
    site.job.new_project(generated(50) | {"models/g1/g1_m4.sql": "select no_such_column", "models/g3/g3_m7.sql": twice})
    site.plan()
    # g3_m7 fails its test and only appends, so its retry must test it again and add nothing.
    run = site.test('group().task("g3_m7").retries = 1')

    models = {f"g{group}_m{number}" for group in range(5) for number in range(10)}
    blocked = {"g1_m6", "g1_m8", "g1_m9", "g3_m9"}
    assert run.states == (
        states(**dict.fromkeys([*models, "start"], "success"))
        | states(**dict.fromkeys([*blocked, "finish"], "upstream_failed"))
        | states(g1_m4="failed", g3_m7="failed")
    )
    shared, retry = site.executions
    assert retry.env["DBT_RUNNER_RUN_KEY"] == shared.env["DBT_RUNNER_RUN_KEY"]
    assert ("g3_m7" in retry.run.statuses, "fail" in retry.run.statuses.values()) == (False, True)
    assert site.rows("select count(*) from g3_m7") == site.rows("select 2 * count(*) from g3_m5")
    assert site.tables == models - blocked - {"g1_m4"}


def test_a_task_ends_with_its_node_and_clearing_rebuilds_it_alone(gated):
    gated.plan()
    gated.hold.touch()
    # The build cannot end before `release` has run. The first failure is mended by Cloud Run's own retry.
    gated.faults.write_text("once")
    gated.cloud.max_retries = 1
    dag = gated.define(
        f"""
        tasks = group()
        release = PythonOperator(task_id="release", python_callable=__import__("os").unlink, op_args=["{gated.hold}"])
        tasks.task("early") >> release >> tasks.task("gate")
        tasks >> clear("clear", "dbt.early")
        """
    )
    run = gated.test(dag)

    assert set(run.states.values()) == {"success"}
    shared, alone = gated.executions
    assert [attempt.outcome for attempt in shared.attempts] == ["failed", "succeeded"]
    assert alone.run.statuses == {"early": "success"}
    assert gated.rows("select (select count(*) from early), (select count(*) from late)") == [[2, 1]]


def test_a_retry_builds_from_the_failure_and_clearing_the_group_is_one_execution(gated, installed):
    gated.plan()
    gated.faults.write_text("once")
    run = gated.test(
        """
        tasks = group(default_args={"retries": 1})
        tasks >> clear("clear", *tasks.children)
        """
    )

    assert set(run.states.values()) == {"success"}
    assert [execution.run.statuses for execution in gated.executions] == [
        {"early": "success", "gate": "error", "late": "skipped"},
        {"gate": "success"},
        {"late": "success"},
        {"early": "success", "gate": "success", "late": "success"},
    ]


def test_an_append_that_failed_is_retried_with_its_trigger(gated, installed):
    events = "{{ config(materialized='incremental') }} select * from {{ ref('gate') }}"
    gated.job.write({"models/late.sql": events})
    gated.plan()
    gated.faults.write_text("once")
    gated.storage.put("ready")
    run = gated.test('group(trigger="gs://landing/ready", default_args={"retries": 1})')

    assert set(run.states.values()) == {"success"}
    assert gated.rows("select (select count(*) from early), (select count(*) from late)") == [[1, 1]]
    # A trigger that stayed would have the next run append again.
    assert gated.storage.names("ready") == []


def test_clearing_an_ancestor_builds_it_for_real_but_never_loads_a_seed_over_a_source(site, installed):
    sources = "sources: [{name: raw, schema: main, tables: [{name: orders}]}]"
    site.job.new_project(
        {
            "seeds/orders.csv": "id\n1\n",
            "models/sources.yml": sources,
            "models/stage.sql": "{{ config(materialized='table') }} select * from {{ source('raw', 'orders') }}",
            "models/mart.sql": "select * from {{ ref('stage') }}",
        }
    )
    site.rows("create table orders as from range(3) as t(id); select 1")
    site.plan("--select", "mart")
    empty = {"container_overrides": [{"env": [{"name": "DBT_EMPTY", "value": "true"}]}]}
    options = f'reuse="all", audit_columns=["a", "b"], overrides={empty}'
    run = site.test(f'group({options}) >> clear("clear", "dbt.orders", "dbt.stage")')

    assert set(run.states.values()) == {"success"}
    shared, alone = site.executions
    assert (shared.run.statuses["orders"], alone.run.statuses) == ("no-op", {"stage": "success"})
    assert (alone.env["DBT_RUNNER_REUSE"], alone.env["DBT_RUNNER_AUDIT_COLUMNS"]) == ("all", "a b")
    assert site.rows("select (select count(*) from orders), (select count(*) from stage)") == [[3, 3]]


def test_a_cancelled_group_starts_no_more_executions(gated, installed):
    gated.plan()
    gated.hold.touch()
    gated.once(gated.reached.exists, lambda: gated.executions[0].cancel())
    run = gated.test('group(default_args={"retries": 1})')

    blocked = "upstream_failed"
    assert run.states == states(start="success", early="success", gate="failed", late=blocked, finish=blocked)
    assert len(gated.executions) == 1


def test_a_waiting_task_that_times_out_cancels_the_shared_execution(gated, installed):
    gated.plan()
    gated.hold.touch()
    run = gated.test('group().task("gate").execution_timeout = timedelta(seconds=1)')

    assert (run.states["dbt.early"], run.states["dbt.gate"]) == ("success", "failed")
    assert [execution.cancelled for execution in gated.executions] == [True]


def test_a_plan_that_is_out_of_date_passes_nothing(gated, installed, capfd, caplog):
    gated.plan()
    gated.job.write({"models/late.sql": "select * from {{ ref('gate') }} where false"})
    run = gated.test("group()")

    blocked = "upstream_failed"
    assert run.states == states(start="success", early="failed", gate=blocked, late=blocked, finish=blocked)
    assert "The plan file is out of date" in "".join(capfd.readouterr()) + caplog.text


def test_finish_answers_for_hooks_and_an_idle_group_is_skipped(site, installed):
    site.job.new_project({"models/only.sql": "select 1 as id"}, "on-run-end: ['select no_such_column']")
    site.plan()
    assert site.test("group()").states == states(start="success", only="success", finish="failed")
    idle = site.test('group(trigger="gs://landing/ready")')
    assert idle.states == states(start="success", only="skipped", finish="skipped")


def test_a_stop_has_no_task_and_the_plan_file_says_where_it_is(gated, installed):
    gated.job.write({"models/early.sql": "select 1 as id"})
    gated.cloud.env["DBT_RUNNER_UPSTREAM_STOP"] = "early"
    gated.plan("--select", "late", "--upstream-stop", "gate")
    for _ in range(2):
        assert gated.test('group(reuse="none")').states == states(start="success", late="success", finish="success")
    gated.plan("--select", "late")
    assert set(gated.test('group(reuse="none")').states.values()) == {"success"}

    missing, standing, without = (set(execution.run.statuses) for execution in gated.executions)
    assert (missing, standing, without) == ({"early", "gate", "late"}, {"late"}, {"early", "gate", "late"})


def test_edges_and_names(site):
    parents = {
        "seed.p.a": [],
        "model.p.start": [],
        "model.q.a": ["seed.p.a"],
        "test.p.own.1": ["model.q.a"],
        "test.p.both.2": ["model.q.a", "model.p.start"],
        "model.p.one side": ["model.q.a"],
        "model.p.joined": ["model.p.one side", "model.p.start"],
        "model.p.report": ["model.p.joined"],
        "exposure.p.board": ["model.p.report"],
    }
    nodes = [
        {"unique_id": node, "parents": its, "reason": "selected", "appends": False} for node, its in parents.items()
    ]
    selection = {"select": [], "exclude": [], "selector": None, "nodes": [], "upstream": True}
    site.plan_file.write_text(json.dumps({"format": 1, "fingerprint": "f", "selection": selection, "nodes": nodes}))
    tasks = site.define("group(prefix_group_id=False)").task_dict

    [side] = [name for name in tasks if name.startswith("one_side.")]
    assert {name: task.upstream_task_ids for name, task in tasks.items()} == {
        "start": set(),
        "seed.p.a": {"start"},
        "model.p.start": {"start"},
        "model.q.a": {"seed.p.a"},
        "both.2": {"model.q.a", "model.p.start"},
        side: {"model.q.a"},
        "joined": {side, "model.p.start", "both.2"},
        "report": {"joined"},
        "finish": {"report"},
    }


def test_a_secret_in_a_nodes_id_does_not_hide_its_result(site):
    site.job.new_project({"models/north.sql": "select 1 as id", "models/south.sql": "select nothing"})
    site.plan()
    site.job.env |= {"DBT_ENV_SECRET_A": "north", "DBT_ENV_SECRET_B": "south"}
    run = site.test("group()")
    assert site.executions[0].run.wait().finished["failed"][0].startswith("model.tiny.*****")
    assert run.states == states(start="success", north="success", south="failed", finish="upstream_failed")


def test_a_secret_that_is_the_projects_name_changes_no_task(site):
    site.job.new_project({"models/a.sql": "select 1 as id", "models/of_tiny.sql": "select * from {{ ref('a') }}"})
    site.job.env["DBT_ENV_SECRET_A"] = "tiny"
    site.plan("--select", "package:tiny")
    run = site.test("""
        built = group()
        built >> clear("again", built.task("of_tiny").task_id)
    """)
    assert set(run.states.values()) == {"success"}
    assert [list(each.run.wait().statuses) for each in site.executions] == [["a", "of_*****"], ["of_*****"]]
