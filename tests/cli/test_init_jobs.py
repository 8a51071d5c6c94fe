"""The jobs that `init` proposes for a project's tags and selectors."""

import pytest

from runner.cli.init.jobs import Graph, Selector, propose, schedule_for


def proposed(tags, parents=None, **selectors):
    """Each job without its schedule, and the notes."""
    jobs, notes = propose(
        Graph(
            {f"model.p.{name}": each.split() for name, each in tags.items()},
            {f"model.p.{name}": [f"model.p.{parent}"] for name, parent in (parents or {}).items()},
            {
                name: Selector(definition, name == "default", {f"model.p.{node}" for node in selected})
                for name, (definition, selected) in selectors.items()
            },
        )
    )
    return {name: {key: job[key] for key in job if key != "schedule"} for name, job in jobs.items()}, " ".join(notes)


def tag(value, **more):
    return {"method": "tag", "value": value, **more}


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


def test_a_job_stops_at_every_slower_schedule_and_ancestors_need_no_job():
    tags = {"a": "hourly", "b": "daily", "c": "cadence:daily", "d": "weekly", "e": "nightly", "staging": ""}

    assert proposed(tags, {"a": "staging"}) == (
        {
            "hourly": {"select": "tag:hourly", "upstream_stop": "tag:cadence:daily tag:daily tag:nightly tag:weekly"},
            "daily": {"select": "tag:cadence:daily tag:daily", "upstream_stop": "tag:weekly"},
            "nightly": {"select": "tag:nightly", "upstream_stop": "tag:weekly"},
            "weekly": {"select": "tag:weekly"},
        },
        "",
    )


def test_a_selector_is_a_boundary_by_what_it_names_and_hides_nothing_from_the_last_job():
    jobs, notes = proposed(
        {"a": "hourly", "b": "x", "c": "y z", "d": "w", "e": "w slow"},
        finance_daily=({"union": [tag("x", parents=True), {"intersection": [tag("y"), tag("z")]}]}, "bc"),
        weekly=({"union": [tag("w", children=True), {"exclude": [tag("slow")]}]}, "d"),
    )

    assert jobs["hourly"]["upstream_stop"] == "tag:x tag:y,tag:z tag:w+"
    assert jobs["rest"] == {"exclude": "tag:hourly tag:x tag:y,tag:z"} and "1 of the 5 models" in notes


def test_what_the_default_selector_leaves_out_is_named():
    jobs, notes = proposed({"a": "x", "b": ""}, default=(tag("x"), "a"))

    assert jobs == {"daily": {}} and "No job builds 1 of the 2 models, seeds and snapshots (b)" in notes


def test_selectors_whose_names_start_alike_each_get_a_job():
    selectors = {f"daily_build_of_the_warehouse_{name}": (tag(name), name) for name in "ab"}

    assert [job["selector"] for job in proposed({"a": "a", "b": "b"}, **selectors)[0].values()] == list(selectors)
