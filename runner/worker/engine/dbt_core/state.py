"""Answers `state:` and `source_status:` terms from the user's `--state`, or else from the ledger."""

from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from dbt.artifacts.exceptions import IncompatibleSchemaError
from dbt.contracts.state import PreviousState
from dbt.graph import SelectionCriteria
from dbt.graph.selector_methods import StateSelectorMethod

from runner.phrases import some
from runner.protocol import BaselineOffer
from runner.records import Recipe
from runner.worker.changes import LedgerChanges

Search = Callable[[Any, Any], set[str]]
_PARTS = {f"modified.{part}": part for part in Recipe.__struct_fields__ if part not in ("values", "given")}


class WithUsersState:
    """`freshness` checks some sources. It is None for a command that must not touch the warehouse."""

    def __init__(self, task: Any, search: Search, freshness: Callable[[set[str]], list[Any]] | None) -> None:
        self.matched: dict[str, list[str]] = {}
        self.warnings: list[str] = []
        self.can_stamp = freshness is not None
        self._task = task
        self._search = search
        self._freshness = freshness

    def search(self, candidates: Any, spec: Any) -> set[str]:
        return set(self._fresher) if _is_fresher(spec) else self._search(candidates, spec)

    def recorded_and_changed(self) -> tuple[set[str], set[str]]:
        return set(), set()

    @cached_property
    def _fresher(self) -> set[str]:
        """Where it cannot be told, a source counts as fresher: a green run must not have skipped new data."""
        sources, artifact = set(self._task.manifest.sources), self._task.previous_state.sources
        if not (self._freshness and artifact):
            return sources
        earlier, now = _load_times(artifact.results), _load_times(self._freshness(sources))
        if unknown := [source for source, loaded_at in now.items() if not loaded_at]:
            self.warnings.append(f"The freshness of {some(unknown)} could not be checked, so it counts as fresher.")
        return {source for source in sources if not ((a := now.get(source)) and (b := earlier.get(source)) and a <= b)}


class WithLedger:
    def __init__(
        self, changes: Callable[[], LedgerChanges], search: Search, earlier: Mapping[str, list[str]], can_stamp: bool
    ) -> None:
        """`earlier` is what the terms matched in earlier attempts, whose plan a retry must not shrink."""
        self.matched = dict(earlier)
        self.warnings: list[str] = []
        self.can_stamp = can_stamp
        self._changes = changes
        self._search = search
        self._asked: set[str] = set()

    def search(self, candidates: Any, spec: Any) -> set[str]:
        method, value = str(spec.method), str(spec.value)
        if method == "result":
            raise ValueError("result: needs --state. A failed request resumes without it")
        if not (_is_fresher(spec) or method == "state"):
            return self._search(candidates, spec)
        if value in ("old", "unmodified"):
            return set(candidates) - self._match({"old": "new", "unmodified": "modified"}[value], False)
        if method == "state" and value not in ("new", "modified", *_PARTS):
            raise ValueError("use state:modified, state:new, state:unmodified or state:old")
        return self._match(value, bool(spec.children or spec.childrens_parents)).intersection(candidates)

    def _match(self, value: str, with_children: bool) -> set[str]:
        changes = self._changes()
        if value == "fresher":
            found = changes.fresher | (changes.behind_on_data() if with_children else set())
        else:
            found = changes.new() if value == "new" else changes.modified(_PARTS.get(value))
            found |= changes.behind_on_code() if with_children else set()
        self._asked.add(value)
        term = f"{value}+" if with_children else value
        self.matched[term] = sorted(found.union(self.matched.get(term, ())))
        return set(self.matched[term])

    def recorded_and_changed(self) -> tuple[set[str], set[str]]:
        """If a term has asked: the nodes of which the ledger knows a build, and all that has changed since."""
        if not self._asked:
            return set(), set()
        changed = self._match("modified", True) | (self._match("fresher", True) if "fresher" in self._asked else set())
        return self._changes().recorded(), changed


def unmodified_since(baseline: BaselineOffer, task: Any) -> set[str]:
    """By dbt's own comparison with the manifest that a store of format 1 kept."""
    if not baseline.manifest:
        return set()
    folders = Path(baseline.manifest).parent, Path(task.config.target_path), Path(task.config.project_root)
    try:
        method = StateSelectorMethod(task.manifest, PreviousState(*folders), [])
    except IncompatibleSchemaError:
        return set()
    everything = set(task.graph.nodes())
    return set(baseline.built) - set(method.search(everything, "modified"))


def _is_fresher(spec: SelectionCriteria) -> bool:
    if str(spec.method) == "source_status" and spec.value != "fresher":
        raise ValueError("the only source status is source_status:fresher")
    return str(spec.method) == "source_status"


def _load_times(results: list[Any]) -> dict[str, datetime | None]:
    ids = (getattr(result, "unique_id", None) or result.node.unique_id for result in results)
    return {unique_id: getattr(result, "max_loaded_at", None) for unique_id, result in zip(ids, results, strict=True)}
