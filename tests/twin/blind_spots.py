"""Makes the runner ignore one part of the ledger's record, to show that the twin would notice."""

import contextlib
from dataclasses import replace as amend

from msgspec.structs import replace

from runner.records import Appends
from runner.reuse import appends
from runner.worker import visits as visit
from runner.worker.engine.dbt_core.patches import require, wrap
from runner.worker.ledger import Memory


def _taken_as_equal(part):
    """`part` gives the fields that make a record agree with the present."""

    def decide(original, built, present, circumstances, *rest):
        return original(built and replace(built, **part(present, circumstances)), present, circumstances, *rest)

    return visit, "decide", decide


def _built_though_dirty(original, memory, node):
    return original(memory, node) or (None if node.is_test else memory.table(node.key).built)


def _owing_nothing(original, memory, key):
    return replace(original(memory, key), batches=None)


def _passed_for_good(original, turn, *rest):
    original(turn, *rest)
    if turn.node.is_test and turn.earlier:
        turn.decision = amend(turn.decision, reuses=True)


_PATCHES = {
    "statement": _taken_as_equal(lambda now, _: {"statement": now.statement}),
    "recipe": _taken_as_equal(lambda now, _: {"recipe": now.recipe}),
    "inputs": _taken_as_equal(lambda now, _: {"inputs": {key: each.stamp for key, each in now.inputs.items()}}),
    "own stamp": _taken_as_equal(lambda now, _: {"stamp": now.own.stamp} if now.own else {}),
    "dirty mark": (Memory, "built", _built_though_dirty),
    "request": _taken_as_equal(lambda _, circumstances: {"request": circumstances.request}),
    "served triggers": (appends, "settle", lambda original, _, table: original(Appends(), table)),
    "owed batches": (Memory, "table", _owing_nothing),
    "passed tests": (visit.Visit, "_examine", _passed_for_good),
}


@contextlib.contextmanager
def ignoring(part):
    """The forks that are made inside inherit the patch. With None, nothing is ignored."""
    with contextlib.ExitStack() as undo:
        if part:
            owner, name, wrapper = _PATCHES[part]
            undo.callback(setattr, owner, name, require(owner, name))
            wrap(owner, name, wrapper)
        yield
