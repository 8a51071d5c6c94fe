"""The promises hold in random schedules, and stop holding when a safeguard is taken away."""

from collections import Counter

import pytest

from runner.coordination import lease, lock
from runner.coordination.orphans import WarehouseJobs
from runner.coordination.tickets import Tickets
from runner.protocol import Claims
from runner.store import Store
from runner.worker.claims.gate import Gate
from runner.worker.ledger import LedgerCache
from tests.simulation.schedules import play
from tests.simulation.warehouse import SimulatedWarehouse

TAKE, CLAIMS, SAVE = Tickets.take, Gate.claims, LedgerCache.save


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in (250, 500, 750))]
)
def test_the_promises_hold_in_every_schedule(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 250):
        violations, outcomes = play(seed)
        assert not violations, f"seed {seed}"
        seen.update(outcomes)
    assert set(seen) >= {"succeeded", "idle", "busy", "failed", "error", "held", "stopped", "killed"}


def _delete_whatever_is_there(store, name, generation):
    store.backend.delete(name, None)


def _be_busy(*_):
    raise lock.Busy("")


def _take_ticket_and_wait_for_no_one(*args):
    return TAKE(*args)[0], [], False


def _forget_orphans(jobs, lease, spared=()):
    lease.note_later(jobs=list(spared), turn=None, claims=None)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("owner", "name", "broken", "symptom"),
    [
        (Store, "delete_if_unchanged", _delete_whatever_is_there, "deleted without a complete build"),
        (lease.Lease, "_is_own", lambda *_: True, "took the lock from a live holder"),
        (WarehouseJobs, "cancel_orphans", _forget_orphans, "has two writers"),
        (lock.Lock, "_queue_up", _be_busy, "ended busy with work undone"),
        (Tickets, "take", _take_ticket_and_wait_for_no_one, "has two writers"),
        (Gate, "claims", lambda gate: Claims(CLAIMS(gate).writes), "out of ticket order"),
        (LedgerCache, "save", lambda ledger, key, table, *_, **__: SAVE(ledger, key, table), "an append was doubled"),
        (SimulatedWarehouse, "has_landed", lambda *_: False, "an append was doubled"),
        (SimulatedWarehouse, "has_landed", lambda *_: True, "an append was lost"),
    ],
)
def test_removing_a_safeguard_turns_it_red(monkeypatch, owner, name, broken, symptom):
    monkeypatch.setattr(owner, name, broken)
    # The rarest symptom shows soon after this first seed.
    assert any(symptom in violation for seed in range(590, 1590) for violation in play(seed)[0])
