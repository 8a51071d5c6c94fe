"""A run that defers to a store reads production's tables, and writes none of them."""

import re

import pytest

from tests.planning.top_job import DEV
from tests.worker.tables import TABLES, counts, models, ref


@pytest.mark.thorough
@pytest.mark.parametrize("deferring", [("--defer",), ()], ids=["by its flag", "by the older variable"])
def test_a_developer_defers_to_production_and_not_to_their_own_run_in_the_same_store(job, deferring):
    job.new_project(models(base="select '{{ target.name }}'", top="from " + ref("base")), TABLES)
    job.write({"profiles.yml": (job.project / "profiles.yml").read_text() + DEV})
    job.run().expect("succeeded", 0)
    job.run("build", "-t", "dev").expect("succeeded", 0)
    state = "--favor-state", "--state", str(job.store)
    variable = {} if deferring else {"DBT_DEFER_TO_STATE": "true"}
    job.run("build", "-t", "dev", "-s", "top", *deferring, *state, **variable).expect("succeeded", 0)
    assert job.rows("from dev.top") == [("local",)]


@pytest.mark.thorough
def test_a_step_of_a_run_that_defers_leaves_production_alone(job):
    job.rows("create table feed as from range(90)")
    trim = "{% macro trim_base() %}{% do run_query('delete from ' ~ ref('base')) %}{% endmacro %}"
    job.new_project(models(base="from feed", top="from " + ref("base")) | {"macros/m.sql": trim}, TABLES)
    job.write({"profiles.yml": (job.project / "profiles.yml").read_text() + DEV}).run().expect("succeeded", 0)
    deferring = "build", "-s", "top", "-t", "dev", "--defer", "--state", str(job.store)
    job.run(*deferring, DBT_RUNNER_AFTER="run-operation trim_base").expect("failed", 1)
    assert counts(job, "base", "dev.top") == [90, 90]


@pytest.mark.thorough
@pytest.mark.parametrize(("production", "own"), [("local", "dev"), ("", "dev"), ("", "")])
def test_a_store_with_several_other_targets_is_no_place_to_defer_to(job, production, own):
    job.new_project(models(top="select 1 as id"))
    job.write({"profiles.yml": (job.project / "profiles.yml").read_text() + DEV + DEV.replace("dev", "staging")})
    on_cloud_run = {} if own else {"CLOUD_RUN_JOB": "nightly", "DBT_RUNNER_STORE": str(job.store)}
    job.run(DBT_TARGET=production, **on_cloud_run).expect("succeeded", 0)
    # The label of so long a selection ends before the target.
    job.run(DBT_TARGET="staging", DBT_SELECT=" ".join(f"{n}+top" for n in range(1, 30))).expect("succeeded", 0)
    run = job.run("build", "--defer", "--state", str(job.store), DBT_TARGET=own).expect("refused", 2)
    assert "runs of the targets" in run.finished["message"]
    assert "staging" in run.finished["message"]


@pytest.mark.thorough
def test_the_default_targets_of_two_profiles_are_not_one(job):
    job.new_project(models(top="select 1 as id")).run(DBT_TARGET="").expect("succeeded", 0)
    profile = (job.project / "profiles.yml").read_text() + DEV + DEV.replace("dev", "mine")
    job.write({"profiles.yml": re.sub(r"target: .*", "target: dev", profile)}).run(DBT_TARGET="").expect("succeeded", 0)
    run = job.run("build", "--defer", "--state", str(job.store), DBT_TARGET="mine").expect("refused", 2)
    assert "several targets or datasets" in run.finished["message"]


@pytest.mark.thorough
def test_a_developers_own_run_does_not_pass_for_a_production_that_always_defers(job):
    job.new_project(models(top="select 1 as id"))
    job.write({"profiles.yml": (job.project / "profiles.yml").read_text() + DEV})
    job.run(DBT_TARGET="dev").expect("succeeded", 0)
    deferring = {"DBT_DEFER": "true", "DBT_STATE": str(job.store), "DBT_RUNNER_STORE": str(job.store)}
    job.run(DBT_TARGET="local", CLOUD_RUN_JOB="merge", **deferring).expect("succeeded", 0)
    assert "targets dev, local" in job.run(DBT_TARGET="dev", **deferring).expect("refused", 2).finished["message"]


@pytest.mark.thorough
def test_no_run_defers_to_one_that_deferred(job):
    job.new_project(models(base="select '{{ target.name }}'", top="from " + ref("base")), TABLES)
    job.run(DBT_TARGET="").expect("succeeded", 0)
    profile = (job.project / "profiles.yml").read_text()
    job.write({"profiles.yml": re.sub(r"target: .*", "target: dev", profile) + DEV})
    for _ in range(2):
        job.run("build", "-s", "top", "--defer", "--state", str(job.store), DBT_TARGET="").expect("succeeded", 0)
    assert job.rows("from dev.top") == [("local",)]


@pytest.mark.thorough
def test_a_job_that_defers_in_productions_target_counts_as_production(job):
    job.new_project(models(top="select 10 as price"), TABLES).run(DBT_TARGET="").expect("succeeded", 0)
    job.run(DBT_TARGET="local").expect("succeeded", 0)
    merge = {"DBT_SELECT": "state:modified+", "DBT_DEFER": "true", "DBT_STATE": str(job.store), "DBT_TARGET": "local"}
    for price in (99, 10):
        job.write(models(top=f"select {price} as price")).run(**merge).expect("succeeded", 0)
        assert job.rows("from top") == [(price,)]
    # One target, by default and by name.
    job.write({"profiles.yml": (job.project / "profiles.yml").read_text() + DEV} | models(low="from " + ref("top")))
    job.run("build", "-s", "low", "--defer", "--state", str(job.store), DBT_TARGET="dev").expect("succeeded", 0)
    assert job.rows("from dev.low") == [(10,)]


@pytest.mark.thorough
def test_a_one_off_deferral_gives_no_unnamed_ancestor_the_rows_of_another_target(job):
    merge = "{{ config(materialized='incremental', unique_key='t') }} from " + ref("dim")
    job.new_project(models(dim="select '{{ target.name }}' as t", mid=merge, top="from " + ref("mid")), TABLES)
    job.write({"profiles.yml": (job.project / "profiles.yml").read_text() + DEV})
    job.run("build", "-t", "dev", "--target-path", "state").expect("succeeded", 0)
    job.env |= {"DBT_SELECT": "top", "DBT_RUNNER_UPSTREAM_STOP": "dim"}
    job.run().expect("succeeded", 0)
    job.run("build", "--defer", "--favor-state", "--state", "state").expect("failed", 1)
    assert job.rows("from main.mid") == [("local",)]
