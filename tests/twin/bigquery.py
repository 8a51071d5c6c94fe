"""The same warehouse on the BigQuery emulator. The twin is another project there."""

import contextlib
import json
import multiprocessing
import re
import signal
from urllib.parse import urlsplit

from tests.rig.bigquery import PROJECT, BigQuery, emulator
from tests.rig.bigquery_emulator import forward
from tests.rig.server import Request
from tests.twin.warehouse import Content

_TWIN = "twin-project"
_DML = re.compile(r"\s*(?:/\*.*?\*/\s*)?(?:delete from (\S+)|update (\S+) (set .*?)) where (.*)", re.S)


@contextlib.contextmanager
def bigquery_pair(folder):
    """The proxies have a process of their own, since this one forks and must have no other threads."""
    ours, theirs = multiprocessing.Pipe()
    with emulator() as port:
        proxy = multiprocessing.get_context("fork").Process(target=_serve, args=(port, folder, theirs), daemon=True)
        proxy.start()
        try:
            yield [Emulated(ours.recv() | {"DBT_BIGQUERY_PROJECT": project}) for project in (PROJECT, _TWIN)]
        finally:
            proxy.kill()
            proxy.join()


def _serve(port, folder, pipe):
    for name in ("real", "twin"):
        (folder / name).mkdir()
        proxy = BigQuery(port, folder / name)
        proxy.rewrite = _as_merge
        pipe.send(proxy.env)
    signal.pause()


def _as_merge(sql):
    """The emulator has neither UPDATE nor DELETE."""
    if not (found := _DML.fullmatch(sql)):
        return sql
    deleted, updated, assignment, condition = found.groups()
    action = "delete" if deleted else f"update {assignment}"
    return f"merge {deleted or updated} using (select 1 as one) as s on true when matched and {condition} then {action}"


class Emulated:
    def __init__(self, env):
        self.env, self._project = env, env["DBT_BIGQUERY_PROJECT"]
        # For each relation: its kind, and its definition or its rows as they were last read or copied.
        self._held = {}
        self.execute("create schema raw", "create schema marts")

    def _call(self, method, path, body=None):
        request = Request(method, f"/bigquery/v2/projects/{self._project}/{path}", {}, json.dumps(body).encode())
        return json.loads(forward(urlsplit(self.env["BIGQUERY_EMULATOR_HOST"]).port, request).body)

    def _query(self, sql):
        return self._call("POST", "queries", {"query": sql, "useLegacySql": False})

    def execute(self, *statements):
        for statement in statements:
            assert "error" not in (reply := self._query(_as_merge(statement))), (statement, reply)

    def read(self):
        self._held, contents = {}, {}
        for dataset in ("raw", "marts"):
            for table in self._call("GET", f"datasets/{dataset}/tables").get("tables", ()):
                if "__dbt_" in (name := table["tableReference"]["tableId"]):
                    continue
                kind, found = table["type"].lower(), self._query(f"select * from {dataset}.{name}")
                columns = [column["name"] for column in found.get("schema", {}).get("fields", ())]
                rows = sorted((tuple(cell["v"] for cell in row["f"]) for row in found.get("rows", ())), key=repr)
                view = kind == "view" and self._call("GET", f"datasets/{dataset}/tables/{name}").get("view")
                body = view["query"].replace(PROJECT, _TWIN) if view else (columns, rows)
                self._held[f"{dataset}.{name}"] = kind, body
                contents[f"{dataset}.{name}".removeprefix("marts.")] = Content.of(kind, None, columns, rows)
        return contents

    def copy_to(self, other):
        """Only what differed when each was last read. Views come last, and each reads only earlier names."""
        for name, (kind, _) in other._held.items():
            if self._held.get(name, [None])[0] != kind:
                other.execute(f"drop {kind} {name}")
        for name, (kind, body) in sorted(self._held.items(), key=lambda item: item[1][0]):
            if other._held.get(name) != (kind, body):
                query = body if kind == "view" else f"select * from `{PROJECT}`.{name}"
                other.execute(f"create or replace {kind} {name} as {query}")
        other._held = dict(self._held)
