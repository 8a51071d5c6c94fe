"""The BigQuery emulator, behind a proxy that adds what it lacks: running jobs, cancel, dry runs, byte counts."""

import functools
import json
import re
import time
import uuid

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.rig.bigquery_emulator import PROJECT, emulator, forward
from tests.rig.bigquery_hollow import Hollow
from tests.rig.bigquery_metadata import Metadata
from tests.rig.server import Reply, Request, Server, error
from tests.rig.storage import ROBOT

__all__ = ["PROJECT", "BigQuery", "emulator", "write_key_file"]


@functools.cache
def _private_key():
    return rsa.generate_private_key(public_exponent=65537, key_size=2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def write_key_file(path, token_uri):
    """A service account's key whose tokens come from a loopback server."""
    account = {"type": "service_account", "project_id": PROJECT, "client_email": ROBOT}
    path.write_text(json.dumps(account | {"private_key": _private_key().decode(), "token_uri": token_uri}))
    return path


class BigQuery(Server):
    """Each instance has its own `dataset`, and `env` points cloudrun/profiles.yml at it.

    A query that matches the pattern `hold` stays in `running` until it is cancelled. `billed` maps patterns
    to the bytes that a matching query bills, which a row access policy hides. `rewrite` may change SQL on its way to
    the emulator; `jobs` keeps each job as it was sent. `doomed` maps patterns to lists of (reason, statement type):
    each matching query takes one, and fails with it while it is polled. `others` holds the running jobs of other
    identities, and `sees_others` is how they are listed: "whole", "redacted" or not at all.

    `billed` may also be a function of the SQL. `call_seconds` delays each API call and `query_seconds` each query;
    either is a number or a function of the SQL, which is "" for a call that has none. `metadata` holds what is known of
    tables and routines. With `metadata_only` no SQL is executed and no emulator is needed: see `Hollow`.
    """

    def __init__(self, emulator_port, folder):
        self.dataset = f"test_{uuid.uuid4().hex[:8]}"
        self.jobs = {}
        self.hold = None
        self.running = set()
        self.cancelled = []
        self.billed = {}
        self.rewrite = None
        self.doomed = {}
        self.others = []
        self.sees_others = None
        self.call_seconds = 0
        self.query_seconds = 0
        self.metadata_only = False
        self.metadata = Metadata(self.dataset, self._execute)
        self._failed = {}
        self._emulator_port = emulator_port
        self._hollow = Hollow()
        super().__init__()
        self.key_file = write_key_file(folder / "identity.json", f"{self.url}/token")

    @property
    def env(self):
        return {
            "BIGQUERY_EMULATOR_HOST": self.url,
            "GOOGLE_APPLICATION_CREDENTIALS": str(self.key_file),
            "DBT_BIGQUERY_PROJECT": PROJECT,
            "DBT_BIGQUERY_DATASET": self.dataset,
        }

    @property
    def queries(self):
        return [_sql(job) for job in self.jobs.values()]

    def rows(self, sql):
        """Rows as tuples of strings, which is how the API sends every value. `{dataset}` is filled in."""
        body = {"query": sql.replace("{dataset}", self.dataset), "useLegacySql": False}
        reply = self._forward("POST", f"/bigquery/v2/projects/{PROJECT}/queries", json.dumps(body).encode())
        assert reply.status == 200, reply.body
        return [tuple(cell["v"] for cell in row["f"]) for row in json.loads(reply.body).get("rows", [])]

    def tables(self):
        """For each dataset whose name holds this instance's, the rows of each table."""

        def listed(path, kind):
            found = json.loads(self._forward("GET", f"/bigquery/v2/projects/{PROJECT}/{path}", b"").body)
            return [each[f"{kind}Reference"][f"{kind}Id"] for each in found.get(f"{kind}s", ())]

        return {
            dataset: {
                table: sorted(self.rows(f"select * from {dataset}.{table}"), key=repr)
                for table in listed(f"datasets/{dataset}/tables", "table")
            }
            for dataset in listed("datasets", "dataset")
            if self.dataset in dataset
        }

    def answer(self, request):
        if request.path == "/token":
            return Reply(200, {"access_token": "loopback", "expires_in": 3600})
        self._delay(self.call_seconds, _sql_of(request) if callable(self.call_seconds) else "")
        if re.fullmatch(r"/bigquery/v2/projects/[^/]+/jobs", request.path):
            return self._insert(request) if request.method == "POST" else self._list(request.query)
        found = re.search(r"/(jobs|queries)/([^/]+)(/cancel)?$", request.path)
        job_id = found and found[2]
        if job_id in self._failed:
            return self._answer_for_failed(job_id, results=found[1] == "queries")
        if job_id in self.running or job_id in self.cancelled:
            return self._answer_for_held(job_id, results=found[1] == "queries", cancel=bool(found[3]))
        if found and found[3]:
            return Reply(200, {"job": self._describe(job_id)})
        return self._bill(job_id, self._forward(request.method, request.target, request.body, request.headers))

    def _insert(self, request):
        job = request.json()
        if job["configuration"].get("dryRun"):
            return Reply(200, job | {"status": {"state": "DONE"}, "statistics": self.metadata.foresee(_sql(job))})
        job_id = job["jobReference"]["jobId"]
        if job_id in self.jobs:
            return error(409, f"Already Exists: Job {job_id}", "duplicate")
        self.jobs[job_id] = job
        if _sql(job):
            self._delay(self.query_seconds, _sql(job))
        for pattern, failures in self.doomed.items():
            if failures and re.search(pattern, _sql(job)):
                reason, statement_type = failures.pop(0)
                statistics = {"query": {"statementType": statement_type}}
                running = job | {"status": {"state": "RUNNING"}, "statistics": statistics}
                self._failed[job_id] = running, reason
                return Reply(200, running)
        if self.hold and re.search(self.hold, _sql(job)):
            self.running.add(job_id)
            return Reply(200, self._describe(job_id))
        sent = request.json()
        if self.rewrite and _sql(job):
            sent["configuration"]["query"]["query"] = self.rewrite(_sql(job))
        return self._bill(job_id, self._forward("POST", request.target, json.dumps(sent).encode()))

    def start_as_other(self, job_id, account, invocation_id):
        configuration = {"labels": {"dbt_invocation_id": invocation_id}}
        job = {"jobReference": {"jobId": job_id}, "user_email": account, "configuration": configuration}
        self.jobs[job_id] = job | {"statistics": {"creationTime": int(time.time() * 1000)}}
        self.running.add(job_id)
        self.others.append(job_id)

    def _list(self, query):
        if parent := query.get("parentJobId"):
            return Reply(200, {"jobs": [self._with_bytes(job, _sql(job)) for job in self.metadata.children[parent]]})
        jobs = [self._describe(job_id) for job_id in sorted(self.running) if job_id not in self.others]
        if query.get("allUsers") != "true":
            return Reply(200, {"jobs": jobs})
        if not self.sees_others:
            return error(403, "Access Denied: bigquery.jobs.list", "accessDenied")
        for job in map(self._describe, self.running.intersection(self.others)):
            if int(query["minCreationTime"]) <= job["statistics"]["creationTime"] <= int(query["maxCreationTime"]):
                jobs.append(job if self.sees_others == "whole" else {"status": job["status"]})
        return Reply(200, {"jobs": jobs})

    def _answer_for_failed(self, job_id, results):
        job, reason = self._failed[job_id]
        if not results:
            return Reply(200, job)
        job["status"] = {"state": "DONE", "errorResult": {"reason": reason, "message": "injected fault"}}
        return error({"backendError": 500, "rateLimitExceeded": 403}.get(reason, 400), reason=reason)

    def _answer_for_held(self, job_id, results, cancel):
        if cancel:
            if job_id in self.running:
                self.cancelled.append(job_id)
                self.running.discard(job_id)
            return Reply(200, {"job": self._describe(job_id)})
        if not results:
            return Reply(200, self._describe(job_id))
        if job_id in self.cancelled:
            return error(400, "Job execution was cancelled: User requested cancellation", "stopped")
        self.closed.wait(0.2)
        return Reply(200, {"jobReference": self.jobs[job_id]["jobReference"], "jobComplete": False})

    def _describe(self, job_id):
        stopped = {
            "state": "DONE",
            "errorResult": {"reason": "stopped", "message": "Job execution was cancelled"},
        }
        return {**self.jobs[job_id], "status": {"state": "RUNNING"} if job_id in self.running else stopped}

    def _bill(self, job_id, reply):
        sql = _sql(self.jobs[job_id]) if job_id in self.jobs else ""
        if sql and self.billed and reply.status == 200 and "statistics" in (job := json.loads(reply.body)):
            return Reply(200, json.dumps(self._with_bytes(job, sql)).encode())
        return reply

    def _with_bytes(self, job, sql):
        if callable(self.billed):
            billed = sql and self.billed(sql)
        else:
            billed = sum(size for pattern, size in self.billed.items() if re.search(pattern, sql))
        if billed and "rowLevelSecurityStatistics" not in job["statistics"]:
            counts = {"totalBytesBilled": str(billed), "totalBytesProcessed": str(billed), "totalSlotMs": "1500"}
            job["statistics"].setdefault("query", {}).update(counts)
        return job

    def _delay(self, seconds, sql):
        if seconds := seconds(sql) if callable(seconds) else seconds:
            self.closed.wait(seconds)

    def _forward(self, method, target, body, headers=None):
        return self.metadata.answer(Request(method, target, headers or {}, body))

    def _execute(self, request):
        return self._hollow.answer(request) if self.metadata_only else forward(self._emulator_port, request)


def _sql(job):
    return job["configuration"].get("query", {}).get("query", "")


def _sql_of(request):
    is_job = request.method == "POST" and re.fullmatch(r"/bigquery/v2/projects/[^/]+/jobs", request.path)
    return _sql(request.json()) if is_job else ""
