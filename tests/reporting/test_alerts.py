"""Alerts: real runs into a loopback webhook, and the text that each kind of webhook gets."""

import json

import pytest

from runner.reporting.alerts.message import Alert, payload_for
from tests.rig.server import Recorder, Reply, error

SECRET_PATH = "/services/T000/B000/very-secret"


@pytest.fixture
def webhook(job):
    with Recorder() as server:
        job.env["DBT_RUNNER_WEBHOOK"] = server.url + SECRET_PATH
        yield server


def test_another_commands_success_is_no_recovery_of_the_build(job, webhook):
    job.new_project({"models/orders.sql": "select no_such_column"}).run().expect("failed", 1)
    job.run("seed").expect("succeeded", 0)
    assert [request.json()["event"] for request in webhook.requests] == ["failed"]


@pytest.mark.thorough
def test_fail_fail_again_hold_and_recover(job, gcs, webhook):
    job.new_project(
        {
            "models/orders.sql": "{{ config(materialized='table') }} select v::int as v from gate",
            "tests/lenient.sql": "{{ config(severity='warn') }} select 1",
        }
    )
    job.rows("create table gate as select '<!channel> & hunter2' as v")
    job.env |= {"DBT_RUNNER_TRIGGER": "gs://landing/ready", "DBT_RUNNER_STORE": None, "DBT_RUNNER_MAX_ATTEMPTS": "2"}
    job.env |= {"CLOUD_RUN_JOB": "nightly", "GOOGLE_CLOUD_PROJECT": "demo-project", "DBT_ENV_SECRET_X": "hunter2"}
    gcs.put("ready")
    runs = []

    def execute(outcome, code, **env):
        """The alerts that one more execution sends."""
        before = len(webhook.requests)
        runs.append(job.run(CLOUD_RUN_EXECUTION=f"nightly-{len(runs)}", **env).expect(outcome, code))
        return [request.json() for request in webhook.requests[before:]]

    (failed,) = execute("failed", 1)
    assert (failed["event"], failed["job"], failed["nodes"]) == ("failed", "nightly", ["model.tiny.orders"])
    assert failed["first_error"].startswith("models/orders.sql: ")
    assert "&lt;!channel&gt; &amp; *****" in failed["text"]
    assert failed["report"] == "https://storage.cloud.google.com/landing/_dbt_runner/runs/nightly-0/report.html"
    assert gcs.buckets["landing"]["_dbt_runner/runs/nightly-0/report.html"].content_type == "text/html"
    assert "run_id%3D%22nightly-0%22" in failed["logs"]
    assert failed["logs"].endswith("?project=demo-project")
    assert execute("failed", 1) == []
    (held,) = execute("held", 4)
    assert (held["event"], "build --force" in held["message"]) == ("held", True)
    assert execute("held", 4) == []

    job.rows("update gate set v = '1'")
    gcs.put("ready")
    assert [alert["event"] for alert in execute("succeeded", 0)] == ["recovered"]
    assert execute("idle", 0) == []
    gcs.put("ready")
    (warned,) = execute("succeeded", 0, DBT_RUNNER_ALERT_ON_WARNINGS="yes")
    assert (warned["event"], warned["nodes"]) == ("warnings", ["test.tiny.lenient"])

    everything = [run.stdout.encode() for run in runs] + [request.body for request in webhook.requests]
    everything += [gcs.get(name) for name in gcs.names()]
    assert not [text for text in everything if b"hunter2" in text or b"very-secret" in text]


@pytest.mark.thorough
def test_a_job_with_no_trigger_tells_of_the_same_trouble_once(job, gcs, webhook):
    job.new_project({"models/a.sql": "select nothing"})
    job.env |= {"DBT_RUNNER_TRIGGER": None, "DBT_RUNNER_STORE": "gs://landing/store", "CLOUD_RUN_JOB": "hourly"}
    for execution in ("first", "second"):
        job.run(CLOUD_RUN_EXECUTION=execution).expect("failed", 1)
    job.write({"models/b.sql": "select nothing"})
    job.run(CLOUD_RUN_EXECUTION="third").expect("failed", 1)

    told = [(request.json()["run_id"], request.json()["node_count"]) for request in webhook.requests]
    assert told == [("first", 1), ("third", 2)]


@pytest.fixture
def refuse(job, webhook):
    job.new_project({})
    return lambda **env: job.run(DBT_RUNNER_WAIT="soon", **env).expect("refused", 2)


def test_a_refusal_is_told_once_and_a_429_is_waited_out(refuse, webhook):
    replies = [Reply(200), Reply(429, headers={"Retry-After": "1"})]
    webhook.fault = lambda *_: replies.pop()
    assert [refuse().events("clean_up") for _ in range(2)] == [[], []]
    assert [request.json()["event"] for request in webhook.requests] == ["refused"] * 2


@pytest.mark.thorough
def test_an_alert_that_was_not_delivered_changes_no_outcome_and_is_sent_by_the_next_run(refuse, webhook):
    for fault in (
        lambda *_: webhook.closed.wait() and error(500),
        lambda *_: Reply(429, headers={"Retry-After": "60"}),
    ):
        webhook.fault = fault
        run = refuse()
        assert run.events("clean_up")[0]["message"].startswith("No alert was sent.")
        assert "very-secret" not in run.stdout
    webhook.fault = None
    refuse()
    assert len(webhook.requests) == 3


def test_trouble_with_the_store_is_still_told(job, gcs, webhook):
    job.new_project({}).run(DBT_RUNNER_STORE="gs://typo").expect("error", 3)
    assert "the bucket typo does not exist" in webhook.requests[0].json()["message"]


def test_a_bad_address_is_refused_without_being_shown(job):
    run = job.new_project({}).run(DBT_RUNNER_WEBHOOK="hooks.example/very-secret").expect("refused", 2)
    assert run.finished["message"].startswith("DBT_RUNNER_WEBHOOK is not a web address")
    assert "very-secret" not in run.stdout


HOSTILE = "<!channel> <users/all> @here ``` <https://evil.test|click> [a](https://evil.test) & 😀 " * 2000
NODES = [f"model.p.{HOSTILE[:300]}{number}" for number in range(3000)]
WORST = Alert("failed", HOSTILE, "run", "failed", HOSTILE, NODES, HOSTILE, "https://logs.test/a", None)


@pytest.mark.parametrize("host", ["hooks.slack.com", "chat.googleapis.com", "example.test"])
def test_hostile_text_stays_text_and_within_the_limits(host):
    payload = payload_for(f"https://{host}/x", WORST)
    text = payload["text"]
    assert (text.count("<"), text.count("```"), "@here" in text) == (1, 2, False)
    assert text.endswith("<https://logs.test/a|Logs>")
    assert len(text) < 4000
    assert len(json.dumps(payload)) < 32_000
    assert ("nodes" in payload) == (host == "example.test")


def test_discord_gets_content_with_all_of_the_users_text_as_code():
    payload = payload_for("https://discord.com/api/webhooks/1/x", WORST)
    content, description = payload["content"], payload["embeds"][0]["description"]
    assert len(content) <= 2000 and len(description) <= 4096
    assert content.split("`")[::2] == ["**dbt-runner:** ", " failed"]
    assert description.split("```")[::2] == ["", "\nRun `run` · [Logs](<https://logs.test/a>)"]
    assert payload["allowed_mentions"] == {"parse": []}
    assert "text" in payload_for("https://discord.com/api/webhooks/1/x/slack", WORST)


@pytest.mark.parametrize("host", ["prod-1.uksouth.logic.azure.com:443", "a.b.environment.api.powerplatform.com"])
def test_teams_gets_an_adaptive_card_that_reads_no_markdown(host):
    payload = payload_for(f"https://{host}/workflows/1", WORST)
    (attachment,) = payload["attachments"]
    card = attachment["content"]
    assert (attachment["contentType"], card["type"]) == ("application/vnd.microsoft.card.adaptive", "AdaptiveCard")
    assert {inline["type"] for block in card["body"] for inline in block["inlines"]} == {"TextRun"}
    assert [action["url"] for action in card["actions"]] == ["https://logs.test/a"]
    assert len(json.dumps(payload)) < 28_000 and payload["event"] == "failed"
