"""The parse cache's way to a worker and back, kept off the build's own path."""

from runner.clock import Clock, Task
from runner.logs import Log
from runner.project.names import CACHE_FILE
from runner.protocol import CacheOffer, Parsed
from runner.run.services import Worker
from runner.state.parse_cache import ParseCache


class CacheExchange:
    def __init__(self, cache: ParseCache, worker: Worker, clock: Clock, log: Log) -> None:
        self._cache = cache
        self._worker = worker
        self._clock = clock
        self._log = log
        # Fetched while the worker imports dbt.
        self._lookup = Task(clock, cache.find)
        self._upload: Task[None] | None = None

    def offer(self) -> CacheOffer:
        found = self._lookup.result()
        path = self._worker.give_file(f"cached-{CACHE_FILE}", found.data) if found.data else found.path
        return CacheOffer(str(path) if path else None, self._cache.can_keep)

    def note_parse(self, parsed: Parsed) -> None:
        found = self._lookup.result()
        if parsed.used_cache:
            self._log.info("parse", f"Used the parse cache from {found.origin}.", cache_used=True)
            return
        why = parsed.obstacle or (
            f"dbt rejected the cache from {found.origin}" if found.path or found.data else found.origin
        )
        self._log.info("parse", f"Parsed in full: {why}.", cache_used=False)
        if data := self._worker.take_file(CACHE_FILE):
            self._upload = Task(self._clock, lambda: self._cache.keep(data, self._log.mask))

    def finish(self) -> None:
        if self._upload:
            self._upload.result()
