"""Faults of Google's services, injected between the real clients and the rig."""

import json
import time
from types import SimpleNamespace
from urllib.parse import parse_qs

import pytest
from google.auth import compute_engine, jwt
from google.auth.exceptions import RefreshError, TransportError

from runner.clock import Clock
from runner.coordination.lease import Holder
from runner.google import identity
from runner.google.errors import is_outage
from runner.outcome import RunError
from runner.store import Store
from runner.store.base import Unavailable
from runner.store.documents import save
from runner.store.gcs import CloudStorage
from runner.store.local import LocalFolder
from runner.store.location import Location
from runner.warehouse.bigquery import credentials as profile_credentials
from runner.warehouse.bigquery.client import ApiError, BigQuery
from runner.worker.engine.dbt_core.adapter import target_of
from tests.rig.bigquery import PROJECT
from tests.rig.server import Reply, error, error_page, in_turn
from tests.rig.storage import ROBOT

OTHER = "other@demo-project.iam.gserviceaccount.com"
DRIVE = "https://www.googleapis.com/auth/drive"
RATE_LIMIT = error(403, "Exceeded rate limits", "rateLimitExceeded")
DRY_RUN = ("POST", f"projects/{PROJECT}/jobs", {"configuration": {"dryRun": True}})


class HastyClock(Clock):
    """Its pauses take no time."""

    skipped = 0

    def now(self):
        return super().now() + self.skipped

    def pause(self, seconds):
        self.skipped += seconds


def client_of(bigquery, **fields):
    target = {"method": "service-account", "keyfile": str(bigquery.key_file), "api_endpoint": bigquery.url} | fields
    target |= {"method": SimpleNamespace(value=target["method"]), "execution_project": PROJECT}
    return BigQuery(target_of(SimpleNamespace(**target)), HastyClock())


def orphan(**fields):
    return {"id": "dead", "project": PROJECT, "location": "US", "until": time.time()} | fields


def is_token(request):
    return request.path == "/token"


def sent(bigquery, text):
    return [job_id for job_id, job in bigquery.jobs.items() if text in json.dumps(job["configuration"].get("query"))]


def lock_store(job):
    return Store(LocalFolder(Location.parse(str(job.store)).as_folder()), Clock())


def test_a_build_outlasts_passing_faults_and_runs_no_job_twice(job, bigquery):
    names = ["polled", "submitted", "backend", "limited", "hopeless", "script", "wrong", "unheard"]
    job.new_project({f"models/{name}.sql": f"select 'is {name}' as v" for name in names} | {"seeds/s.csv": "id\n1\n"})
    profile = (job.project / "profiles.yml").read_text()
    job.write({"profiles.yml": profile.replace("job_retries: 0", "job_retries: 1").replace("threads: 2", "threads: 8")})
    bigquery.doomed = {
        "is backend": [("backendError", "CREATE_VIEW")],
        "is limited": [("rateLimitExceeded", "CREATE_VIEW")],
        "is hopeless": [("backendError", "CREATE_VIEW")] * 3,
        "is script": [("backendError", "SCRIPT")],
        "is wrong": [("invalidQuery", "CREATE_VIEW")],
    }
    tokens = [error_page(502)]
    polls = {"is polled": [error_page(504), RATE_LIMIT], "is unheard": [error_page(400)]}
    lost_replies, load_failures = [error_page(504)], [{"reason": "backendError", "message": "injected fault"}]
    failed_loads = {}

    def fault(request, answer):
        if is_token(request) and tokens:
            return tokens.pop()
        for text, replies in polls.items():
            if replies and any(f"/queries/{job_id}" in request.path for job_id in sent(bigquery, text)):
                return replies.pop()
        if failed := failed_loads.get(request.path.rpartition("/")[2]):
            return failed
        reply = answer()
        if request.method == "PUT" and load_failures:
            ended = json.loads(reply.body) | {"status": {"state": "DONE", "errorResult": load_failures.pop()}}
            reply = failed_loads[ended["jobReference"]["jobId"]] = Reply(200, ended)
        return lost_replies.pop() if b"is submitted" in request.body and lost_replies else reply

    bigquery.fault = fault
    run = job.run(DBT_TARGET="cloud").expect("failed", 1)

    assert not any([tokens, lost_replies, *polls.values()])
    assert {name: (run.statuses[name], len(sent(bigquery, f"is {name}"))) for name in names} == {
        "polled": ("success", 1),
        "submitted": ("success", 1),
        "unheard": ("success", 1),
        "backend": ("success", 2),
        "limited": ("success", 2),
        "hopeless": ("error", 2),
        "script": ("error", 1),
        "wrong": ("error", 1),
    }
    loads = [each.json() for each in bigquery.requests if each.method == "POST" and "uploadType" in each.query]
    assert [list(each["configuration"]["labels"]) for each in loads] == [["dbt_invocation_id"]] * 2
    assert run.statuses["s"] == "success"


def test_jobs_that_dbt_lost_sight_of_end_before_the_lock_goes(job, bigquery):
    job.new_project(
        {"models/blind.sql": "select 'held blind' as v", "models/unpolled.sql": "select 'held unpolled' as v"},
        "on-run-end: select 'held blind hook'",
    )
    # A lock as the released version leaves it, with neither account nor time.
    left = [{"id": "dead", "project": PROJECT, "location": "US"}]
    save(lock_store(job), "lock.json", Holder("x", 0, None, "", 60, released=True, jobs=left), None)
    bigquery.start_as_other("orphan", OTHER, "dead")
    bigquery.hold, bigquery.sees_others, locks = "held", "whole", {}

    def own_lease():
        (path,) = (path for path in job.store.glob("leases/*.json") if path.stem != "format-1")
        return json.loads(path.read_bytes())

    def fault(request, answer):
        if request.path.endswith("/cancel"):
            locks[request.path.split("/")[-2]] = own_lease()
        unanswered = sent(bigquery, "held" if "/queries/" in request.path else "held blind")
        return error_page(400) if request.path.rpartition("/")[2] in unanswered else answer()

    bigquery.fault = fault
    job.run(DBT_TARGET="cloud").expect("failed", 1)

    held = sent(bigquery, "held")
    assert (len(held), bigquery.running) == (3, set())
    assert bigquery.cancelled[:2] == ["orphan", *sent(bigquery, "held unpolled")]
    assert {(locks[job_id]["released"], locks[job_id]["jobs"][0]["account"]) for job_id in held} == {(False, ROBOT)}
    assert own_lease()["jobs"] == []


def test_the_supervisor_outlasts_passing_faults(bigquery):
    client = client_of(bigquery)
    faults = [RATE_LIMIT, error_page(504), error_page(200), Reply(503, {"error": "unavailable"})]
    for call in (lambda: client.call(*DRY_RUN), lambda: client.cancel_jobs(orphan())):
        bigquery.fault = in_turn(lambda request: not is_token(request), *faults)
        call()
        assert bigquery.fault.left == []


@pytest.mark.parametrize(("reply", "status"), [(error_page(403), 403), (Reply(404, []), 404), (RATE_LIMIT, None)])
def test_a_lasting_error_is_told_by_its_status_and_reason(bigquery, reply, status):
    bigquery.fault = lambda request, answer: answer() if is_token(request) else reply
    with pytest.raises(ApiError) as raised:
        client_of(bigquery).call(*DRY_RUN)
    assert raised.value.status == status


def test_an_outage_of_tokens_is_waited_out_and_a_rejection_is_not(bigquery, gcs, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.url)

    def read():
        credentials = client_of(bigquery).credentials
        return Store(CloudStorage(Location("landing", ""), credentials), HastyClock()).read("nothing")

    for call in (read, lambda: client_of(bigquery).call(*DRY_RUN)):
        bigquery.fault = in_turn(is_token, error_page(502), error_page(502))
        call()
        assert bigquery.fault.left == []
        bigquery.fault = in_turn(is_token, Reply(400, {"error": "invalid_grant"}))
        with pytest.raises(RunError, match="rejected"):
            call()


class MetadataOutage(compute_engine.Credentials):
    """Fails once as google-auth does when the metadata server is down, without its 15 seconds of tries."""

    is_down = True

    def with_scopes(self, *_, **__):
        return self

    def refresh(self, request):
        if self.is_down:
            self.is_down = False
            raise RefreshError("unavailable") from TransportError("unavailable")
        self.token, self._service_account_email = "token", ROBOT


def test_an_outage_of_the_metadata_server_passes(bigquery, gcs, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.url)
    with pytest.raises(Unavailable):
        CloudStorage(Location("landing", ""), MetadataOutage(universe_domain="googleapis.com")).read("nothing")
    monkeypatch.setattr(identity, "default_credentials", MetadataOutage)
    assert client_of(bigquery, method="oauth").account == ROBOT
    assert not is_outage(RefreshError("invalid_grant"))


def test_another_identitys_orphans_are_cancelled_and_its_other_jobs_are_not(bigquery):
    bigquery.start_as_other("orphan", OTHER, "dead")
    bigquery.start_as_other("unrelated", OTHER, "alive")
    bigquery.sees_others = "whole"
    assert client_of(bigquery).cancel_orphans(orphan(account=OTHER, since=time.time()), pytest.fail) == 1
    assert bigquery.running == {"unrelated"}


def test_orphans_that_may_not_be_cancelled_are_awaited(bigquery):
    bigquery.start_as_other("orphan", OTHER, "dead")
    bigquery.sees_others, refusals = "whole", []

    def refuse(request, answer):
        if not request.path.endswith("/cancel"):
            return answer()
        refusals.append(request)
        if len(refusals) == 3:
            bigquery.running.clear()
        return error(403, reason="accessDenied")

    bigquery.fault = refuse
    client_of(bigquery).cancel_orphans(orphan(account=OTHER), pytest.fail)
    assert not bigquery.running


@pytest.mark.parametrize("sees_others", [None, "redacted"])
def test_orphans_that_cannot_be_seen_stop_the_run_while_they_may_live(bigquery, sees_others):
    bigquery.start_as_other("orphan", OTHER, "dead")
    bigquery.sees_others, client, warnings = sees_others, client_of(bigquery), []
    with pytest.raises(RunError, match=f"as {OTHER} may have left"):
        client.cancel_orphans(orphan(account=OTHER), pytest.fail)
    assert client.cancel_orphans(orphan(account=OTHER, until=time.time() - 3 * 86400), pytest.fail) == 0

    client.cancel_orphans(orphan(), warnings.append)
    assert ["not on record who started" in warning for warning in warnings] == [True]
    assert "allUsers" not in bigquery.requests[-1].query


def test_the_listing_is_bounded_in_time(bigquery):
    client = client_of(bigquery)

    def endless(request, answer):
        client._clock.pause(10)
        return answer() if is_token(request) else Reply(200, {"nextPageToken": "more"})

    bigquery.fault = endless
    with pytest.raises(RunError, match="list of jobs did not end"):
        client.cancel_jobs(orphan(since=1_000_000))
    assert bigquery.requests[-1].query["minCreationTime"] == "999400000"


@pytest.mark.parametrize("method", ["service-account", "oauth"])
def test_the_profiles_scopes_and_quota_project_are_used(bigquery, monkeypatch, method):
    default = client_of(bigquery).credentials
    monkeypatch.setattr(identity, "default_credentials", lambda: default)
    client_of(bigquery, method=method, scopes=[DRIVE], quota_project="payer").call(*DRY_RUN)
    token, call = bigquery.requests
    assert jwt.decode(parse_qs(token.body.decode())["assertion"][0], verify=False)["scope"] == DRIVE
    assert call.headers["x-goog-user-project"] == "payer"


def test_a_federated_profile_acts_as_its_own_identity(bigquery, monkeypatch):
    monkeypatch.setattr(profile_credentials, "TOKEN_EXCHANGE", f"{bigquery.url}/token")
    bigquery.fault = in_turn(
        lambda request: request.path == "/entra", error_page(503), Reply(200, {"access_token": "jwt"})
    )
    endpoint = {"type": "entra", "request_url": f"{bigquery.url}/entra", "request_data": "client_id=me"}
    pool = "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/pool/providers/entra"
    client_of(bigquery, method="external-oauth-wif", token_endpoint=endpoint, workload_pool_provider_path=pool).call(
        *DRY_RUN
    )

    _, asked, exchanged, call = bigquery.requests
    form = parse_qs(exchanged.body.decode())
    assert (asked.body, form["subject_token"], form["audience"]) == (b"client_id=me", ["jwt"], [pool])
    assert call.headers["authorization"] == "Bearer loopback"
