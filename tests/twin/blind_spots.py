"""Makes the runner ignore one part of its records, to show that the twin would notice. Only this knows its inside."""

import contextlib
from dataclasses import replace as amend

from msgspec.structs import replace

from runner.project.trace import Definitions, Use
from runner.records import Appends, digest
from runner.reuse import appends, rules
from runner.reuse.batches import BatchRule
from runner.reuse.currency import Action
from runner.reuse.receipts import ReceiptRule
from runner.worker.engine.dbt_core.patches import require, wrap
from runner.worker.engine.dbt_core.tracer import Tracer
from runner.worker.ledger import LedgerCache


def _in_record(part):
    """`part` gives the fields that make the record of a build agree with the present."""

    def decide(original, built, seen, request, *rest):
        return original(built and replace(built, **part(seen, request)), seen, request, *rest)

    return rules, "decide", decide


def _in_observation(**fields):
    return rules, "decide", lambda original, built, seen, *rest: original(built, amend(seen, **fields), *rest)


def _in_receipt(part):
    """The same for a receipt."""

    def decide(original, rule, seen, compiled):
        rule.known = replace(rule.known, latest=rule.known.latest and replace(rule.known.latest, **part(seen)))
        return original(rule, seen, compiled)

    return ReceiptRule, "decide", decide


def _in_rule(owner, **fields):
    return owner, "__init__", lambda original, *args, **given: original(*args, **given | fields)


def _untraced(use):
    return Definitions, "of", lambda original, known, keys: original(known, {*keys}.difference(use.among(keys)))


def _outcome(has_landed):
    return appends, "_by_stamp", lambda *_: has_landed


def _in_ledger(**fields):
    return LedgerCache, "table", lambda original, ledger, key: replace(original(ledger, key), **fields)


def _without_variables(original, rule, seen, compiled):
    rule.known = replace(rule.known, variables={})
    return original(rule, seen, compiled)


def _passed_for_good(original, rule, seen):
    decision, state = original(rule, seen), rule.state
    is_passed = state.node.is_test and state.earlier
    return amend(decision, action=Action.REUSE, reused=state.earlier) if is_passed else decision


_PATCHES = {
    "statement": _in_record(lambda seen, _: {"statement": seen.statement}),
    "recipe": _in_record(lambda seen, _: {"recipe": seen.recipe}),
    "inputs": _in_record(lambda seen, _: {"inputs": {key: each.stamp for key, each in seen.inputs.items()}}),
    "own stamp": _in_record(lambda seen, _: {"stamp": seen.own.stamp} if seen.own else {}),
    "fittings": _in_record(lambda *_: {"fittings": frozenset()}),
    "request": _in_record(lambda _, request: {"request": request.id}),
    "dirty mark": _in_ledger(is_dirty=False),
    "passed tests": (rules.Rule, "judge", _passed_for_good),
    "trace: macros": _untraced(Use.MACRO),
    "trace: vars": _untraced(Use.VAR),
    "trace: variables": _untraced(Use.VARIABLE),
    "trace: the materialization": _in_observation(runs_otherwise=False),
    "trace: statements": (Tracer, "_tell", lambda *_: None),
    "trace: values of the run": _in_rule(rules.NodeState, reader_of_run_value=lambda _: None),
    "receipt: triggers": _in_ledger(appends=Appends()),
    "receipt: rows that landed": _outcome(False),
    "receipt: rows that did not": _outcome(True),
    "receipt: job": _in_rule(ReceiptRule, new_job=lambda: ""),
    "receipt: SQL": _in_receipt(lambda seen: {"sql": digest([seen.sql, seen.day])}),
    "receipt: inputs": _in_receipt(lambda seen: {"inputs": {key: now.stamp for key, now in seen.inputs.items()}}),
    "receipt: hooks": _in_receipt(lambda seen: {"hooks": list(seen.post_hooks)}),
    "receipt: variables": (ReceiptRule, "decide", _without_variables),
    "batches: failed": _in_ledger(batches=None),
    "batches: outage": _in_rule(BatchRule, following=lambda _: ()),
    "batches: skipped": (BatchRule, "skipped", lambda _, rule, window: rule.state.table),
    "batches: paid late": _in_rule(BatchRule, late_above={}),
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
