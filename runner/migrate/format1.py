"""Reads what a store of format 1 kept in place of the ledger, so that no append is repeated and no batch forgotten.

These documents are never changed or deleted. Each counts only for a table of which the ledger does not know better.
"""

import gzip
from collections.abc import Callable, Collection

import msgspec

from runner.logs import Log
from runner.project.plan import NodeResult
from runner.protocol import BaselineOffer
from runner.records import CALLERS, Batch, Tokens, digest, trigger_token
from runner.settings import Settings
from runner.state.completion import Completion
from runner.state.request import Marks, Setup
from runner.store import Store
from runner.store.documents import load


class Request(Setup, frozen=True):
    trigger: str = msgspec.field(name="the trigger")


class State(msgspec.Struct):
    request: Request
    started_at: float
    attempts: dict[str, Marks]
    planned: bool
    finished: dict[str, NodeResult]
    ever_finished: list[str]
    failed_tests: list[str]
    last_failure: str | None
    bytes_billed: int


class Progress(msgspec.Struct):
    state: State


class Debt(msgspec.Struct):
    table: str
    request: str
    window: list[Batch]
    missing: list[Batch]


class Conditions(msgspec.Struct, frozen=True):
    profile: str = msgspec.field(name="the profile")
    environment: str = msgspec.field(name="the environment")
    flags: str = msgspec.field(name="dbt's flags")


class Facts(msgspec.Struct):
    built: list[str]
    load_times: dict[str, str | None] | None


class Baseline(msgspec.Struct):
    run_id: str
    conditions: Conditions
    facts: Facts
    # Compressed with gzip.
    manifest: bytes


class Touched(msgspec.Struct):
    """The nodes that runs have set out to build since the baseline."""

    since: str
    nodes: list[str]


class _Copy(msgspec.Struct):
    uri: str
    generation: str


class _Copies(msgspec.Struct):
    triggers: list[_Copy]


def progress(store: Store, folder: str) -> State | None:
    found = load(store, f"{folder}/progress.json", Progress).body
    return found.state if found else None


def appended(store: Store, folder: str, origin: str | None, caller: list[str]) -> dict[str, Tokens]:
    """For each node that the folder's last request finished: what it has served. `origin` is None with no trigger."""
    if (state := progress(store, folder)) is None:
        return {}
    tokens: Tokens = {CALLERS: caller}
    if origin:
        name = f"triggers/{digest(msgspec.to_builtins(state.request))}.json"
        copies = (load(store, f"runs/{run}/{name}", _Copies).body for run in _runs_of(state))
        found = next(filter(None, copies), _Copies([]))
        tokens = {origin: [trigger_token(copy.uri, copy.generation) for copy in found.triggers]}
    return dict.fromkeys(state.ever_finished, tokens)


def _runs_of(state: State) -> list[str]:
    return [*state.attempts, *{result["reused_from"] for result in state.finished.values()} - state.attempts.keys()]


def completed(done: Completion | None, tokens: Tokens) -> dict[str, Tokens]:
    return dict.fromkeys(done.statuses, tokens) if done and done.request is None else {}


def owed_batches(store: Store, tables: Collection[str], log: Log) -> dict[str, list[Batch]]:
    """`tables` are digests of relation names."""
    owed = {}
    for table in tables:
        found = load(store, name := f"batches/{table}.json", Debt)
        if found.damaged:
            log.warning("resume", f"{store.uri(name)} is damaged, so a microbatch model may lack batches that it owed.")
        if found.body:
            owed[table] = found.body.missing
    return owed


def baseline(
    store: Store, job: str | None, settings: Settings, setup: Setup, give_file: Callable[[str, bytes], str]
) -> BaselineOffer:
    folder = f"baselines/{digest([job, settings.target, setup.selection, setup.vars])}"
    run = load(store, f"{folder}/complete.json", Baseline).body
    if run is None or run.conditions != Conditions(setup.target, setup.environment, digest(settings.dbt_args)):
        return BaselineOffer()
    since = load(store, f"{folder}/touched.json", Touched)
    if since.damaged:
        return BaselineOffer()
    touched = since.body.nodes if since.body and since.body.since == run.run_id else []
    manifest = give_file("baseline/manifest.json", gzip.decompress(run.manifest))
    return BaselineOffer(manifest, sorted(set(run.facts.built).difference(touched)))
