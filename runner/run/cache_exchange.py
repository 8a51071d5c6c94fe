"""The parse cache's way to a worker and back to the store, kept off the build's own path."""

import contextlib
import gzip
import json
import zlib
from pathlib import Path

from runner.clock import Task
from runner.logs import Log
from runner.outcome import RunError
from runner.project.names import CACHE_FILE
from runner.protocol import CacheOffer, Parsed
from runner.records import digest
from runner.run.worker_process import Worker
from runner.state.parse_cache import Lookup, find_prepared
from runner.store import Store
from runner.store.base import ABSENT, Conflict
from runner.store.documents import FORMAT


class ParseCache:
    """Nothing here can fail a run: without a cache, dbt parses."""

    def __init__(self, project_dir: Path, key: dict[str, str], store: Store, worker: Worker, log: Log) -> None:
        self._store = store
        self._worker = worker
        self._log = log
        # New code replaces the cache of the old.
        self._name = f"cache/{digest(key | {'code': None})}.gz"
        self._generation = ABSENT
        self._header = json.dumps({"format": FORMAT, "key": digest(key)}).encode() + b"\n"
        # Fetched while the worker imports dbt.
        self._lookup = Task(store.clock, lambda: self._find(find_prepared(project_dir, key)))
        self._upload: Task[None] | None = None

    def _find(self, prepared: Lookup) -> Lookup:
        if prepared.path or not self._store.remembers:
            return prepared
        with contextlib.suppress(RunError, OSError, EOFError, zlib.error):
            stored = self._store.read(self._name)
            self._generation = stored.generation if stored else ABSENT
            if stored and stored.data.startswith(self._header):
                return Lookup("the store", data=gzip.decompress(stored.data[len(self._header) :]))
        return Lookup(f"{prepared.origin}, and the store has none for this code and these settings")

    def offer(self) -> CacheOffer:
        found = self._lookup.result()
        path = self._worker.give_file(f"cached-{CACHE_FILE}", found.data) if found.data else found.path
        return CacheOffer(str(path) if path else None, self._store.remembers)

    def note_parse(self, parsed: Parsed) -> None:
        found = self._lookup.result()
        if parsed.used_cache:
            self._log.info("parse", f"Used the parse cache from {found.origin}.", cache_used=True)
            return
        why = f"dbt rejected the cache from {found.origin}" if found.path or found.data else found.origin
        self._log.info("parse", f"Parsed in full: {parsed.obstacle or why}.", cache_used=False)
        if data := self._worker.take_file(CACHE_FILE):
            self._upload = Task(self._store.clock, lambda: self._keep(data))

    def _keep(self, data: bytes) -> None:
        if not self._log.mask.occurs_in(data):
            with contextlib.suppress(RunError, Conflict):
                self._store.write(self._name, self._header + gzip.compress(data, compresslevel=1), self._generation)

    def finish(self) -> None:
        if self._upload:
            self._upload.result()
