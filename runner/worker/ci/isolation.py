"""Keeps a pull request's check in datasets of its own: makes them, and lets nothing write outside them."""

import functools
import threading
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from runner.outcome import Refused
from runner.project.node import Compiled
from runner.project.plan import display_name
from runner.project.pull_request import LIFETIME_SECONDS, PullRequest
from runner.sql import Name
from runner.warehouse.base import DatasetLabel, Forbidden, Sandbox
from runner.worker.ci.guard import Territory, plain, sift


def provide(sandbox: Sandbox, request: PullRequest, names: Collection[str]) -> None:
    """Make these datasets or renew them, and drop those of any pull request that was left to expire."""
    labels, now = sandbox.labels(), int(time.time())
    for name in names:
        if name in labels and not _is_of(labels[name], request):
            raise Refused(
                f"The dataset {name} exists, and was not made for this pull request of this deployment. "
                "Drop it, or give --pr another id."
            )
    for name, label in labels.items():
        if name not in names and label and label.deployment == request.deployment and label.expires < now:
            sandbox.drop(name)
    for name in names:
        sandbox.put(
            name, DatasetLabel(request.deployment, request.id, now + LIFETIME_SECONDS), is_new=name not in labels
        )


def clean(sandbox: Sandbox, request: PullRequest) -> list[str]:
    own = sorted(name for name, label in sandbox.labels().items() if _is_of(label, request))
    for name in own:
        sandbox.drop(name)
    return own


def _is_of(label: DatasetLabel | None, request: PullRequest) -> bool:
    return label is not None and (label.deployment, label.pull_request) == (request.deployment, request.id)


class WriteGuard:
    """It stands between dbt and the warehouse. Until `allow`, nothing may be written."""

    def __init__(self, sandbox: Sandbox, dialect: str, database: str, current_node: Callable[[], str]) -> None:
        # By the name of a node: what of it was left out.
        self.skipped: dict[str, list[str]] = {}
        self._sandbox = sandbox
        self._dialect = dialect
        self._databases = "", plain(database).lower(), database
        self._current_node = current_node
        self._datasets: set[str] = set()
        self._tables: set[Name] = set()
        self._session = threading.local()
        sandbox.guard(self._sendable, self._is_own)

    def allow(self, datasets: Iterable[str], tables: Iterable[Name]) -> None:
        self._datasets.update(self._sandbox.fold(tuple(datasets)))
        self._tables.update((name[-2].lower(), plain(name[-1]).lower()) for name in tables)

    def end_session(self) -> None:
        """This thread's connection has closed, and its temporary tables are gone."""
        self._session.node = None

    def as_sent(self, compiled: Compiled) -> Compiled:
        """A statement that is never sent is no reason to build again."""
        # A temporary table that is only rehearsed must not cover for production's table of that name.
        sendable = functools.partial(self._sifted, Territory(self._is_own, set(self._tables), set()))
        try:
            queries, pre_hooks = (list(map(sendable, part)) for part in (compiled.queries, compiled.pre_hooks))
            post_hooks = {hook: list(map(sendable, statements)) for hook, statements in compiled.post_hooks.items()}
        except Forbidden:
            return compiled
        return replace(compiled, queries=queries, pre_hooks=pre_hooks, post_hooks=post_hooks)

    def _is_own(self, place: Name) -> bool:
        place = self._sandbox.fold(place)
        return bool(place) and place[-1] in self._datasets and ".".join(place[:-1]).lower() in self._databases

    def _sendable(self, sql: str) -> str:
        node, session = self._current_node(), self._session
        if not self._sandbox.has_sessions or getattr(session, "node", None) != node:
            session.node, session.temporary = node, set()
        return self._sifted(Territory(self._is_own, self._tables, session.temporary), sql)

    def _sifted(self, territory: Territory, sql: str) -> str:
        sifted = sift(sql, self._dialect, territory)
        if sifted.skipped:
            known = self.skipped.setdefault(display_name(self._current_node()), [])
            known += [each for each in dict.fromkeys(sifted.skipped) if each not in known]
        return sifted.sql
