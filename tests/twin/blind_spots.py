"""Makes the runner ignore one part of the ledger's record, to show that the twin would notice."""

import contextlib
from dataclasses import replace as amend

from msgspec.structs import replace

from runner.records import Appends
from runner.reuse import appends, rules
from runner.reuse.currency import Action
from runner.worker.engine.dbt_core.patches import require, wrap
from runner.worker.ledger import LedgerCache


def _taken_as_equal(part):
    """`part` gives the fields that make a record agree with the present."""

    def decide(original, built, present, request, *rest):
        return original(built and replace(built, **part(present, request)), present, request, *rest)

    return rules, "decide", decide


def _built_though_dirty(original, ledger, node):
    return original(ledger, node) or (None if node.is_test else ledger.table(node.key).built)


def _owing_nothing(original, ledger, key):
    return replace(original(ledger, key), batches=None)


def _passed_for_good(original, rule, seen):
    decision, state = original(rule, seen), rule.state
    return (
        amend(decision, action=Action.REUSE, reused=state.earlier) if state.node.is_test and state.earlier else decision
    )


_PATCHES = {
    "statement": _taken_as_equal(lambda now, _: {"statement": now.statement}),
    "recipe": _taken_as_equal(lambda now, _: {"recipe": now.recipe}),
    "inputs": _taken_as_equal(lambda now, _: {"inputs": {key: each.stamp for key, each in now.inputs.items()}}),
    "own stamp": _taken_as_equal(lambda now, _: {"stamp": now.own.stamp} if now.own else {}),
    "dirty mark": (LedgerCache, "built", _built_though_dirty),
    "request": _taken_as_equal(lambda _, request: {"request": request.id}),
    "served triggers": (appends, "settle", lambda original, _, table: original(Appends(), table)),
    "owed batches": (LedgerCache, "table", _owing_nothing),
    "passed tests": (rules.Rule, "judge", _passed_for_good),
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
