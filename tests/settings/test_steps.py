import json

import pytest

from runner import settings
from runner.cli.arguments import normalise
from runner.execution import Execution
from runner.outcome import Refused
from runner.settings.options import RawSettings

CLEAN = "run-operation stage --args '{select: raw; x}'\nsource freshness"


@pytest.fixture
def load(job):
    job.new_project({})

    def load(command="build", flags=None, words=(), **env):
        raw = RawSettings(flags or {}, job.environment(**env), words, command)
        return settings.load(raw, Execution("run"))

    return load


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(CLEAN.split("\n")),
        f"\n  {CLEAN}\n\n".replace("\n", "\r\n"),
        "# Stage first.\ndbt run-operation stage \\\n  --args='{select: raw; x}'\ndbt  source  freshness",
        'run-operation --args "{select: raw; x}" stage\nsource freshness',
    ],
)
def test_steps_read_alike_however_they_are_typed(load, text):
    steps = load(DBT_RUNNER_BEFORE=text).before
    assert steps == load(DBT_RUNNER_BEFORE=CLEAN).before
    assert [(step.name, step.args) for step in steps] == [
        ("run-operation stage", "{select: raw; x}"),
        ("source freshness", "{}"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rm -rf /", "is not run-operation NAME"),
        ("build", "is not run-operation NAME"),
        ("source fresness", "Did you mean source freshness?"),
        ("source freshness && docs generate", "no shell"),
        ("docs generate; id", "no shell"),
        ("run-operation $(id)", "no macro's name"),
        ("run-operation a b", "does not take"),
        ("run-operation a --args {x: 1}", "single quotes"),
        ("run-operation a --args '{x: 1}", "not closed"),
        ("run-operation a --vars 'x: 1'", "Set DBT_VARS"),
        ("source freshness --select", "no value"),
        ('["docs generate", 1]', "JSON list"),
        ("docs generate\n" * 51, "the limit is 50"),
    ],
)
def test_anything_else_is_refused_with_its_cause(load, text, cause):
    with pytest.raises(Refused, match="DBT_RUNNER_AFTER") as refusal:
        load(DBT_RUNNER_AFTER=text)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--debug source freshness -s a b", ["source freshness", "--debug", "-s", "a b"]),
        ("--target test run --select build", ["run", "--target", "test", "--select", "build"]),
        ("--select a test build", ["build", "--select", "a test"]),
        ("plan --select test", ["plan", "--select", "test"]),
    ],
)
def test_the_command_is_found_among_its_flags(typed, meant):
    assert normalise(typed.split()) == meant


def test_another_command_than_the_jobs_own_gets_neither_its_trigger_nor_its_steps(job, load):
    job.drop_trigger()
    job.env |= {"DBT_SELECT": "a", "DBT_RUNNER_AFTER": "docs generate"}
    with pytest.raises(Refused, match="would consume it without a whole build"):
        load("test")
    assert load("run", {"trigger": str(job.trigger)}).trigger

    job.env["DBT_RUNNER_DEPLOYED"] = '{"select": "a"}'
    assert (load("test").trigger, load("test").after) == (None, ())
    assert load().trigger and load().after

    own = load("run", DBT_RUNNER_DEPLOYED='{"select": "a", "command": "run", "upstream": false}')
    assert own.trigger and own.after
