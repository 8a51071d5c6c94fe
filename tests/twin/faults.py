"""Failures and kills that strike a run at a chosen statement or store write, so that a seed replays."""

import itertools
import json
import os
import re
import signal
from dataclasses import dataclass

from dbt_common.events.contextvars import get_node_info

from runner.records import digest
from runner.store.local import LocalFolder
from runner.worker.engine.dbt_core.patches import wrap

WRITE = r"(?i)\b(create|insert|update|delete|merge|alter|drop|comment on|commit)\b"
HOOK = r"/\* hook \*/"
COMMIT = r"(?i)^\s*commit\b"
# How often these are written depends on time.
_TIMED = ("runs/", "history/", "cache/", "leases/", "hooks.json")


@dataclass(frozen=True)
class StatementFault:
    # "error", "kill" for the whole container, or "kill_dbt".
    action: str
    # A node's name, or "" for any node and for the project's hooks.
    node: str
    pattern: str = WRITE
    skip: int = 0
    after: bool = False

    def arm_worker(self, supervisor):
        matches = itertools.count()

        def strike(sql, send):
            is_aimed_at = self.node in ("", get_node_info().get("node_name")) and re.search(self.pattern, sql)
            if not is_aimed_at or next(matches) != self.skip:
                return send(sql)
            if self.action == "error":
                return send("select error('The warehouse faltered.')")
            if self.after:
                send(sql)
            _kill(*([supervisor] if self.action == "kill" else []), os.getpid())

        if "DBT_DUCKDB_PATH" in os.environ:
            from dbt.adapters.duckdb.environments.local import DuckDBCursorWrapper

            def execute(original, cursor, sql, *rest):
                return strike(sql, lambda sent: original(cursor, sent, *rest))

            wrap(DuckDBCursorWrapper, "execute", execute)
        else:
            from google.cloud.bigquery import Client

            # Below all that dbt or the runner adds. The emulator has finished a job when it answers.
            def query(original, client, query, **named):
                return strike(query, lambda sent: original(client, sent, **named))

            wrap(Client, "query", query)

    def arm_supervisor(self, workers):
        pass


@dataclass(frozen=True)
class StoreFault:
    """Kills the container around a write to the store, or around the deletion of a trigger."""

    method: str
    skip: int
    after: bool

    def arm_worker(self, supervisor):
        pass

    def arm_supervisor(self, workers):
        matches = itertools.count()

        def change(original, folder, name, *rest, **named):
            if name.startswith(_TIMED) or next(matches) != self.skip:
                return original(folder, name, *rest, **named)
            if self.after:
                original(folder, name, *rest, **named)
            for worker in workers:
                worker.kill()
            _kill(os.getpid())

        wrap(LocalFolder, self.method, change)


def shorten_leases(store):
    """After a kill, the next run takes over the dead one's leases without first watching them for a minute."""
    for path in [*store.glob("leases/*.json"), *store.glob("hooks.json")]:
        fields = json.loads(path.read_text()) | {"ttl": 0}
        del fields["checksum"]
        path.write_text(json.dumps(fields | {"checksum": digest(fields)}))


def _kill(*processes):
    for process in processes:
        os.kill(process, signal.SIGKILL)
