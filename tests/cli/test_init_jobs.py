"""The jobs that `init` proposes for a project's tags and selectors."""

import json
import re
from collections import Counter

import pytest

from runner.cli.init.jobs import Graph, Proposer, schedule_for
from runner.planning.planner import make_plan
from runner.project.plan import Selection, display_name, is_test
from tests.rig.repository import write
from tests.worker.in_process import with_parsed

APPEND = "materialized='incremental'"
MERGE = APPEND + ", unique_key='n'"
SNAPSHOT = (
    "{% snapshot snap %}{{ config(unique_key='n', strategy='check', check_cols='all', tags=TAGS) }} select 1 as n"
)


def model(tags="", reads="", config="materialized='table'"):
    refs = "".join(f" -- {{{{ ref('{name}') }}}}" for name in reads.split())
    return f"{{{{ config({config}, tags={tags.split()}) }}}} select 1 as n{refs}"


def snapshot(tags=""):
    return {"snapshots/snap.sql": SNAPSHOT.replace("TAGS", str(tags.split())) + " {% endsnapshot %}"}


def all_but(kept, excluded):
    return {"union": [kept, {"exclude": [excluded]}]}


@pytest.fixture
def proposed(job):
    """The jobs and the notes. It checks, by the plans that a build would make, what must hold for any project."""

    def use(engine):
        project, manifest = engine.project, engine.task.manifest
        tables = {name for name, node in manifest.nodes.items() if not (is_test(name) or node.is_ephemeral_model)}
        blind, parents = (
            {n for n in tables if not project.repeat_of(n)},
            {k: n.parents for k, n in project.nodes.items()},
        )
        incremental = {name for name in tables if manifest.nodes[name].config.materialized == "incremental"}
        graph = Graph(manifest.nodes, tables, blind, parents, sorted(project.selectors), set(), incremental)
        proposal = Proposer(graph, lambda selection: make_plan(project, selection, is_outline=True)).propose()
        runs, notes = Counter(), " ".join(proposal.notes)
        for settings in proposal.jobs.values():
            terms = {key: tuple(settings.get(key, "").split()) for key in ("select", "exclude", "upstream_stop")}
            runs.update(list(make_plan(project, Selection(selector=settings.get("selector"), **terms)).parents))
        assert {runs[node] for node in blind} <= {0, 1}
        left = {*tables, *filter(is_test, manifest.nodes)} - runs.keys()
        assert [node for node in left if display_name(node) not in notes.partition("No job runs")[2]] == []
        return proposal.jobs, notes

    def proposed(models, files=(), **selectors):
        listed = [{"name": name, "definition": each, "default": name == "usual"} for name, each in selectors.items()]
        files = {"selectors.yml": json.dumps({"selectors": listed})} | dict(files)
        job.new_project({f"models/{name}.sql": code for name, code in models.items()} | files)
        return with_parsed(job, use)

    return proposed


def without_times(jobs):
    return {name: {key: job[key] for key in job if key != "schedule"} for name, job in jobs.items()}


@pytest.mark.parametrize(
    ("name", "cron"),
    [
        *((name, "15 6 * * *") for name in ("daily", "cadence:daily", "Schedule=Daily", "refresh/daily", "daily run")),
        *((name, "0 */6 * * *") for name in ("6h", "freq:6_hours", "cadence:every-6-hours", "6_hourly")),
        ("run_every_5m", "*/5 * * * *"),
        *((name, None) for name in ("12m", "not_daily", "grain:monthly", "monthly_revenue", "sla:2h", "cadence")),
    ],
)
def test_a_tag_names_a_schedule_only_if_it_says_nothing_else(name, cron):
    assert getattr(schedule_for(name, is_tag=True), "cron", None) == cron


def test_a_job_stops_at_every_slower_schedule_and_ancestors_need_no_job(proposed):
    tags = {"b": "daily", "c": "cadence:daily", "d": "weekly", "e": "nightly", "staging": ""}

    jobs, notes = proposed({"a": model("hourly", "staging")} | {name: model(each) for name, each in tags.items()})

    assert not notes and without_times(jobs) == {
        "hourly": {"select": "tag:hourly", "upstream_stop": "tag:cadence:daily tag:daily tag:nightly tag:weekly"},
        "daily": {"select": "tag:cadence:daily tag:daily", "upstream_stop": "tag:weekly"},
        "nightly": {"select": "tag:nightly", "upstream_stop": "tag:weekly"},
        "weekly": {"select": "tag:weekly"},
    }


@pytest.mark.parametrize("tags", ["daily", ""])
def test_an_incremental_model_below_a_stop_is_left_to_the_job_that_builds_both(proposed, tags):
    fact = model(tags, "snap", MERGE)
    models = {
        "fact": fact,
        "sums": model("daily", "fact"),
        "live": model("hourly", "fact"),
        "old": model("weekly", "fact"),
    }
    jobs, _ = proposed(models, snapshot("daily"))
    assert jobs["weekly"]["upstream_stop"] == "snap fact"
    assert jobs["hourly"]["upstream_stop"] == "tag:daily tag:weekly" + " fact" * (not tags)


def test_a_slower_job_leaves_a_faster_ones_table_below_a_stop_alone(proposed):
    models = {"fact": model("daily", "snap"), "apart": model("daily"), "report": model("weekly", "fact apart")}
    assert proposed(models, snapshot("daily"))[0]["weekly"]["upstream_stop"] == "snap fact"


@pytest.mark.parametrize(("above", "select"), [("dim", "tag:hourly dim"), ("snap", "tag:hourly")])
def test_no_table_lags_above_an_incremental_model_that_only_the_faster_job_needs(proposed, above, select):
    models = {
        "dim": model("daily"),
        "fact": model("", above, MERGE),
        "live": model("hourly", "fact"),
    }
    jobs, notes = proposed(models, snapshot("daily"))
    assert jobs["hourly"]["select"] == select
    assert ("takes in late rows" in notes) == (above == "snap")


def test_an_incremental_model_that_is_tagged_faster_than_its_input_is_named(proposed):
    jobs, notes = proposed({"dim": model("daily"), "fact": model("hourly", "dim", MERGE)})
    assert jobs["hourly"]["upstream_stop"] == "tag:daily"
    assert "(fact) below a stop" in notes


def test_the_last_job_keeps_its_own_incremental_models_in_step_too(proposed):
    jobs, _ = proposed({"dim": model("weekly"), "fact": model("", "dim", MERGE)})
    assert jobs["rest"]["select"] == "fact dim"


def test_a_selector_counts_for_what_it_selects_with_its_parents_and_exclusions(proposed):
    models = {"events": model(config=APPEND), "mart": model("core", "events"), "live": model("core live")}
    models |= {"fast": model("hourly", "live mart"), "other": model()}

    jobs, _ = proposed(models, daily=all_but("+tag:core", "tag:live"))

    assert without_times(jobs) == {
        "hourly": {"select": "tag:hourly", "upstream_stop": "events"},
        "daily": {"selector": "daily"},
        "rest": {"exclude": "+tag:hourly"},
    }


def test_of_what_a_slower_selector_selects_only_its_tag_is_a_boundary(proposed):
    models = {"staging": model(), "sales": model("daily", "staging snap"), "ledger": model("monthly", "staging snap")}

    jobs, notes = proposed(models, snapshot(), monthly="+tag:monthly")

    assert jobs["daily"]["upstream_stop"] == "tag:monthly" and not notes


def test_a_selector_for_a_full_refresh_takes_no_model_from_the_daily_job(proposed):
    jobs, _ = proposed({"events": model(config=APPEND)}, weekly_full_refresh="config.materialized:incremental")

    assert without_times(jobs) == {"daily": {}}


def test_a_boundary_is_in_terms_that_name_no_more(proposed):
    models = {name: model(config=APPEND) for name in ("dims/a", "dims/b", "orders", "v_v2")}
    models |= {"fast": model("hourly", "a b orders v"), "orders/lines": model("hourly"), "v_v1": model()}
    versions = {"models/v.yml": "models: [{name: v, versions: [v: 1, v: 2]}]"}

    jobs, notes = proposed(models, versions, nightly=all_but("fqn:*", "tag:hourly"))

    folder, namesake, version = jobs["hourly"]["upstream_stop"].split()
    assert folder == "fqn:dims" and namesake.endswith(".orders,file:orders.sql")
    assert version.endswith(".v.v2,file:v_v2.sql")
    assert "hourly reads 4 tables (a, b, orders, v.v2) as last built by nightly" in notes


@pytest.mark.parametrize(
    ("tag", "rest"),
    [("hourly", {"exclude": "+tag:hourly"}), ("weekly", {"select": "other", "upstream_stop": "tag:weekly"})],
)
def test_the_last_job_leaves_another_jobs_ancestors_to_it(proposed, tag, rest):
    jobs, _ = proposed({"delta": model(), "fact": model(tag, "delta snap"), "other": model()}, snapshot())

    assert without_times(jobs) == {tag: {"select": f"tag:{tag}"}, "rest": rest}


def test_the_last_job_builds_an_ancestor_that_only_a_slower_job_shares(proposed):
    models = {"staging": model(), "week": model("weekly", "staging"), "live": model("hourly", "week")}

    jobs, _ = proposed(models | {"other": model("", "staging")})

    assert without_times(jobs)["rest"] == {"select": "other", "upstream_stop": "tag:weekly"}


def test_jobs_that_read_each_others_blind_appends_can_start_on_an_empty_warehouse(proposed):
    models = {"events": model("hourly", config=APPEND), "rates": model("daily", config=APPEND)}

    jobs, _ = proposed(models | {"live": model("hourly", "events rates"), "mart": model("daily", "events")})

    assert (jobs["hourly"]["exclude"], jobs["daily"]["exclude"]) == ("rates", "events")


def test_a_job_that_waits_for_a_blind_append_begins_no_history_below_it(proposed):
    models = {"events": model("hourly", config=APPEND), "rates": model("daily", config=APPEND)}

    jobs, _ = proposed(models | {"both": model("daily", "events rates", MERGE), "live": model("hourly", "both")})

    assert sorted(jobs["hourly"]["exclude"].split()) in (["both", "rates"], ["tag:daily"])


def test_a_table_that_two_jobs_leave_to_each_other_gets_a_third(proposed):
    models = {"people": model("", "snap", MERGE), "rates": model("weekly"), "orders": model("hourly", "people rates")}

    jobs, notes = proposed(models | {"report": model("daily", "orders")}, snapshot("daily"))

    assert "No schedule reaches 1 table (people)" in notes and "No job runs" not in notes
    assert "rest" in jobs


def test_a_test_of_a_blind_append_that_the_last_job_excludes_gets_a_job(proposed):
    models = {"paid": model("daily", config=APPEND), "clicks": model("hourly", "paid", APPEND)}
    models |= {"log": model("", "clicks", APPEND), "report": model("daily", "log")}

    jobs, notes = proposed(models, {"tests/agree.sql": "select 1 from {{ ref('clicks') }}, {{ ref('paid') }}"})

    assert jobs["rest-2"]["select"] == "agree" and "No job runs" not in notes


def test_each_blind_append_has_one_job_and_no_job_is_refused_for_it(proposed):
    models = {"events": model("hourly", config=APPEND), "both": model("hourly daily", "early", APPEND)}
    models |= {"early": model("hourly", config=APPEND)}
    models |= {"untagged": model(config=APPEND), "mart": model("daily", "events untagged")}

    jobs, notes = proposed(models)

    assert jobs["daily"] == {
        **{"select": "tag:daily", "exclude": "both", "upstream_stop": "events untagged early"},
        "schedule": "15 7 * * *",
    }
    assert jobs["rest"] == {"select": "untagged", "schedule": "0 6 * * *"} and "daily excludes 1 table (both)" in notes


def test_a_job_starts_after_those_that_it_reads(proposed):
    models = {"week": model("weekly"), "night": model("nightly", "week snap"), "report": model("", "night")}

    jobs, _ = proposed(models, snapshot("daily"))

    assert jobs["rest"]["exclude"] == "+tag:daily +tag:nightly tag:weekly"
    crons = {name: job["schedule"] for name, job in jobs.items()}
    assert crons == {"weekly": "30 3 * * SUN", "daily": "15 6 * * *", "nightly": "15 7 * * *", "rest": "0 8 * * *"}


def test_jobs_that_read_each_other_are_named(proposed):
    _, notes = proposed({"week": model("weekly", "snap"), "day": model("daily", "week")}, snapshot("daily"))

    assert "daily and weekly read each other" in notes


def test_a_test_across_two_jobs_runs_in_the_last(proposed):
    tests = {"tests/across.sql": "select 1 from {{ ref('a') }}, {{ ref('b') }}"}

    jobs, notes = proposed({"a": model("hourly"), "b": model("weekly")}, tests)

    assert without_times(jobs)["rest"] == {"select": "across", "upstream_stop": "tag:weekly"}
    assert "No schedule reaches 1 test (across)" in notes


def test_the_last_job_names_a_test_that_its_stop_would_take_away(proposed):
    models = {"a": model("weekly"), "b": model("", "a"), "c": model("monthly"), "report": model("", "b c")}
    tests = {"tests/across.sql": "select 1 from {{ ref('a') }}, {{ ref('c') }}"}

    jobs, _ = proposed(models, tests)

    assert jobs["rest"]["select"].split()[-1] == "across"


def test_a_selector_that_excludes_all_it_selects_gets_no_job(proposed):
    jobs, notes = proposed({"a": model("weekly"), "b": model("x", "a")}, hourly=all_but("tag:x", "tag:x"))

    assert list(jobs) == ["weekly", "rest"] and "cannot plan hourly" in notes


def test_what_the_default_selector_leaves_out_is_named(proposed):
    jobs, notes = proposed({"a": model("x", "staging"), "staging": model(), "b": model()}, usual="tag:x")

    assert without_times(jobs) == {"daily": {}} and "No job runs 1 table (b). The project's default" in notes


def test_each_selector_that_can_be_planned_gets_a_job_of_its_own_name(proposed):
    selectors = {f"daily_build_of_the_warehouse_{name}": f"tag:{name}" for name in "ab"}

    jobs, notes = proposed({"a": model("a"), "b": model("b")}, hourly="tag:typo", **selectors)

    assert [job["selector"] for job in jobs.values()] == list(selectors)
    assert "cannot plan hourly, and proposes no job for it" in notes and "typo matches nothing" in notes


@pytest.mark.thorough
def test_a_slower_job_stops_at_a_table_that_drains_its_input(repo, run):
    batch = "{{ config(post_hook='delete from raw.landing') }} select n from raw.landing"
    write(
        repo,
        {
            "models/fact.sql": model("hourly", "batch", "materialized='incremental', unique_key='n'"),
            "models/batch.sql": batch,
            "models/size.sql": model("daily", "batch"),
        },
    )
    run()
    settings = (repo / "cloudrun/terraform/terraform.tfvars").read_text()
    assert re.search(r'upstream_stop += "batch"', settings)
    assert re.search(r'select += "tag:hourly batch"', settings)


@pytest.mark.thorough
def test_no_job_stops_at_a_draining_table_that_only_a_slower_job_builds(repo, run):
    files = {
        "models/batch.sql": "{{ config(post_hook='delete from raw.landing') }} select n from raw.landing",
        "models/fact.sql": model("hourly", "batch", "materialized='incremental', unique_key='n'"),
        "models/size.sql": model("", "batch"),
        "selectors.yml": "selectors: [{name: weekly, definition: '+size'}]",
    }
    write(repo, files)
    run()
    settings = (repo / "cloudrun/terraform/terraform.tfvars").read_text()
    assert re.search(r'select += "tag:hourly batch"', settings)
    assert not re.search(r'upstream_stop += ".*batch', settings)


@pytest.mark.thorough
def test_a_slower_job_stops_at_a_table_that_adds_to_a_history_at_each_build(repo, run):
    copies = "materialized='table', post_hook='insert into raw.history select * from {{ this }}'"
    files = {
        "models/copied.sql": model("daily", config=copies),
        "models/grown.sql": model("daily") + " union all select * from {{ this }}",
        "models/plain.sql": model("daily"),
        "models/report.sql": model("weekly", "copied grown plain"),
    }
    write(repo, files)
    run()
    assert re.search(r'upstream_stop += "copied grown"', (repo / "cloudrun/terraform/terraform.tfvars").read_text())
