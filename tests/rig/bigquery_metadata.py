"""What BigQuery knows of its tables and routines, and the emulator does not."""

import itertools
import json
import re
import threading
import time
from dataclasses import dataclass, field
from urllib.parse import unquote

from tests.rig.bigquery_emulator import PROJECT
from tests.rig.bigquery_sql import full_name, statements
from tests.rig.server import Reply, Request, error

_RESOURCE = re.compile(
    r"/bigquery/v2/projects/([^/]+)/datasets/([^/]+)(?:/(tables|routines)(?:/([^/]+)(/rowAccessPolicies)?)?)?"
)
_REFERENCE = ("projectId", "datasetId", "tableId")
_OPTIONS = {
    r"expiration_timestamp\s*=(?!\s*null)": {"expirationTime": "4102444800000"},
    r"partition_expiration_days\s*=(?!\s*null)": {"timePartitioning": {"type": "DAY", "expirationMs": "86400000"}},
    r"require_partition_filter\s*=\s*true": {"requirePartitionFilter": True},
}


@dataclass
class _Table:
    created: int
    modified: int
    fields: dict = field(default_factory=dict)
    # What a view names.
    reads: frozenset | None = None
    frozen: dict | None = None
    has_policy: bool = False


class Metadata:
    """Stands before `execute`, and follows each statement, load, copy and API call that writes a table.

    Routines and row access policies are kept and described, but a query can neither call the one nor is filtered by the
    other. `denied` holds the permissions that answer 403, and `dataset_fields` is added to every dataset. A method's
    `table` is a name in the test's dataset, or `dataset.table`.
    """

    def __init__(self, dataset, execute):
        self.denied = set()
        self.dataset_fields = {}
        # By its id, the jobs of each script that read under a row access policy.
        self.children = {}
        self._dataset = dataset
        self._execute = execute
        self._tables = {}
        self._routines = {}
        self._datasets = {}
        self._statistics = {}
        self._ticks = itertools.count(int(time.time() * 1000))
        self._lock = threading.RLock()

    def describe_as(self, table, **fields):
        """Add these fields to what `tables.get` says, until the table is replaced."""
        self._table(self._name(table)).fields.update(fields)

    def freeze(self, table):
        """Its times, rows and bytes stand still, whatever is written, until it is thawed or replaced."""
        name = self._name(table)
        request = Request("GET", "/bigquery/v2/projects/{}/datasets/{}/tables/{}".format(*name), {}, b"")
        found = json.loads(self._describe(name, request).body)
        self._table(name).frozen = {key: found[key] for key in ("lastModifiedTime", "numRows", "numBytes")}

    def buffer(self, table):
        """Rows that are inserted from now on wait in a streaming buffer: queries see them, and metadata does not."""
        self.freeze(table)
        self._table(self._name(table)).frozen["streamingBuffer"] = {"estimatedRows": "1"}

    def thaw(self, table):
        """End `freeze` or `buffer`."""
        self._table(self._name(table)).frozen = None

    def foresee(self, sql):
        """The statistics of a dry run."""
        return _statistics(self._read_by(statements(sql)))

    def answer(self, request):
        if found := _RESOURCE.fullmatch(request.path):
            return self._answer_for_resource(request, *(part and unquote(part) for part in found.groups()))
        if request.method == "POST" and re.fullmatch(r"/bigquery/v2/projects/[^/]+/(jobs|queries)", request.path):
            sent = request.json()
            if "query" in (query := sent.get("configuration", {}).get("query", sent)):
                return self._query(request, sent, query)
        reply = self._execute(request)
        if reply.status == 200 and request.path.endswith("/datasets"):
            return self._follow_datasets(request, json.loads(reply.body))
        if reply.status != 200 or b'"configuration"' not in reply.body:
            return reply
        job = json.loads(reply.body)
        transfer = job["configuration"].get("load") or job["configuration"].get("copy")
        if transfer and request.method != "GET" and not _has_failed(reply):
            self._touch(tuple(map(transfer["destinationTable"].get, _REFERENCE)))
        return self._with_statistics(job)

    def _follow_datasets(self, request, body):
        if request.method == "POST":
            self._datasets[PROJECT, body["datasetReference"]["datasetId"]] = request.json()
        for each in body.get("datasets", ()):
            each |= self._datasets.get((PROJECT, each["datasetReference"]["datasetId"]), {})
        return _reply(body)

    def _name(self, table):
        return full_name(table) if "." in table else (PROJECT, self._dataset, table)

    def _table(self, name):
        with self._lock:
            return self._tables.get(name) or self._create(name)

    def _create(self, name):
        now = next(self._ticks)
        self._tables[name] = _Table(now, now)
        return self._tables[name]

    def _touch(self, name):
        self._table(name).modified = next(self._ticks)

    def _drop(self, name):
        with self._lock:
            for held in (self._tables, self._routines) if len(name) == 2 else (self._tables,):
                for key in [key for key in held if key[:2] == name] if len(name) == 2 else [name]:
                    held.pop(key, None)

    def _refusal(self, permission):
        if permission in self.denied:
            return error(403, f"Access Denied: Permission {permission} denied.", "accessDenied")
        return None

    def _answer_for_resource(self, request, project, dataset, collection, member, policies):
        name = (project, dataset, member) if member else (project, dataset)
        if request.method == "PATCH" and not collection:
            self._datasets[name].update(request.json())
            return _reply(self._datasets[name])
        if request.method != "GET":
            reply = self._execute(request)
            if reply.status < 300 and request.method == "DELETE":
                self._drop(name)
            elif reply.status < 300 and collection == "tables":
                self._touch(name if member else (*name, request.json()["tableReference"]["tableId"]))
            return reply
        if policies:
            listed = {"rowAccessPolicies": [{"filterPredicate": "TRUE"}]} if self._table(name).has_policy else {}
            return self._refusal("bigquery.rowAccessPolicies.list") or _reply(listed)
        if member and collection == "routines":
            found = _reply(self._routines[name]) if name in self._routines else error(404, "Not found", "notFound")
            return self._refusal("bigquery.routines.get") or found
        if member:
            return self._refusal("bigquery.tables.get") or self._describe(name, request)
        reply = self._execute(request)
        if collection or reply.status != 200:
            return reply
        return self._refusal("bigquery.datasets.get") or _reply(json.loads(reply.body) | self.dataset_fields)

    def _describe(self, name, request):
        reply = self._execute(request)
        if reply.status != 200:
            return reply
        found, table = json.loads(reply.body), self._table(name)
        found |= {"creationTime": str(table.created), "lastModifiedTime": str(table.modified)}
        found["numBytes"] = str(8 * int(found.get("numRows", 0)) * len(found.get("schema", {}).get("fields", [])))
        if lifetime := self._datasets.get(name[:2], {}).get("defaultTableExpirationMs"):
            found["expirationTime"] = str(table.created + int(lifetime))
        return _reply(found | table.fields | (table.frozen or {}))

    def _query(self, request, sent, query):
        script = statements(query["query"])
        read = self._read_by(script)
        each_read = [_statistics(self._read_by([statement])) for statement in script]
        if refusal := self._refusal("bigquery.jobs.create") or (read and self._refusal("bigquery.tables.getData")):
            return refusal
        if any(table.fields.get("requirePartitionFilter") for table in read.values()) and not re.search(
            r"\bwhere\b", query["query"], re.I
        ):
            return error(400, "Cannot query over table without a filter for partition elimination", "invalidQuery")
        if script and all(map(_is_beyond_emulator, script)):
            query["query"] = "select 1"
        query["query"] = re.sub(r"(?<=`) clone (?=`)", " as select * from ", query["query"])
        reply = self._execute(Request("POST", request.target, {}, json.dumps(sent).encode()))
        with self._lock:
            for statement in script:
                if not _has_failed(reply):
                    self._follow(statement)
                elif len(script) > 1 and statement.target in self._tables:
                    # A script keeps what it did before it failed.
                    self._touch(statement.target)
        if _has_failed(reply) or "configuration" not in sent:
            return reply
        job = json.loads(reply.body)
        job_id = job["jobReference"]["jobId"]
        # As on BigQuery, a script's own job names no tables.
        if len(script) == 1:
            self._statistics[job_id] = each_read[0]
        elif any(table.has_policy for table in read.values()):
            self._statistics[job_id] = {"numChildJobs": str(len(script))}
            self.children[job_id] = [
                {
                    "jobReference": job["jobReference"] | {"jobId": f"script_{job_id}_{number}"},
                    "configuration": {"query": {"query": statement.sql}},
                    "statistics": statistics,
                }
                for number, (statement, statistics) in enumerate(zip(script, each_read, strict=True))
            ]
        return self._with_statistics(job)

    def _with_statistics(self, job):
        if added := self._statistics.get(job["jobReference"]["jobId"]):
            query = job["statistics"]["query"] | added.get("query", {})
            if "rowLevelSecurityStatistics" in added:
                query = {key: value for key, value in query.items() if not key.startswith("totalBytes")}
            job["statistics"] |= added | {"query": query}
        return _reply(job)

    def _read_by(self, script):
        with self._lock:
            return self._tables_behind({name for statement in script for name in statement.names}, set())

    def _tables_behind(self, names, seen):
        read = {}
        for name in names - seen:
            seen.add(name)
            if table := self._tables.get(name):
                read |= {name: table} if table.reads is None else self._tables_behind(table.reads, seen)
        return read

    def _follow(self, statement):
        name, verb, kind = statement.target, statement.verb, statement.kind
        if kind == "schema" and verb == "drop":
            self._drop(name)
        elif len(name) != 3:
            return
        elif kind == "policy":
            self._table(name).has_policy = verb == "create"
        elif kind.endswith("function") and verb == "drop":
            self._routines.pop(name, None)
        elif kind.endswith("function"):
            self._routines[name] = _routine(statement)
        elif verb == "drop":
            self._drop(name)
        elif verb == "alter" and (renamed := re.match(r"\s*rename\s+to\s+`?([^`\s]+)", statement.options)):
            self._drop(name)
            self._create((*name[:2], renamed[1]))
        elif verb != "create":
            self._touch(name)
            self._table(name).fields.update(_options(statement))
        elif not (statement.is_conditional and name in self._tables):
            table = self._create(name)
            table.fields = _options(statement)
            if kind == "view":
                table.fields["view"] = {"query": statement.body, "useLegacySql": False}
            elif kind == "materialized view":
                table.fields |= {"type": "MATERIALIZED_VIEW", "materializedView": {"query": statement.body}}
            table.reads = statement.names if kind.endswith("view") else None


def _statistics(read):
    if not read:
        return {}
    found = {"query": {"referencedTables": [dict(zip(_REFERENCE, name, strict=True)) for name in sorted(read)]}}
    if any(table.has_policy for table in read.values()):
        found["rowLevelSecurityStatistics"] = {"rowLevelSecurityApplied": True}
    return found


def _options(statement):
    matched = [fields for pattern, fields in _OPTIONS.items() if re.search(pattern, statement.options)]
    return {key: value for fields in matched for key, value in fields.items()}


def _is_beyond_emulator(statement):
    is_stored_function = statement.kind.endswith("function") and len(statement.target) == 3
    return is_stored_function or statement.kind == "policy" or (statement.verb == "alter" and _options(statement))


def _routine(statement):
    is_scalar, is_javascript = statement.kind == "function", re.search(r"language\s+js", statement.options)
    routine = {
        "routineType": "SCALAR_FUNCTION" if is_scalar else "TABLE_VALUED_FUNCTION",
        "language": "JAVASCRIPT" if is_javascript else "SQL",
        "arguments": [{"name": name} for name in re.findall(r"[(,]\s*(\w+)\s", statement.options)],
        "definitionBody": statement.body[1:-1] if is_scalar else statement.body,
    }
    return routine | ({"remoteFunctionOptions": {}} if re.search(r"remote\s+with", statement.options) else {})


def _has_failed(reply):
    return reply.status != 200 or b'"errorResult"' in reply.body


def _reply(body):
    return Reply(200, json.dumps(body).encode())
