from runner.clock import Clock
from runner.records import Built, Recipe, Record, TableRecord
from runner.state.ledger import Ledger
from runner.store import Store
from runner.store.documents import load
from runner.store.local import LocalFolder
from runner.store.location import Location
from tests.rig.processes import wait_for

OLD, NEW = (TableRecord(Built(recipe=Recipe(*code * 7))) for code in "ab")


class Counted(LocalFolder):
    writes = 0

    def write(self, *args):
        self.writes += 1
        return super().write(*args)


def ledger_with_a_build(folder):
    store = Store(Counted(Location(None, f"{folder}/")), Clock())
    ledger = Ledger(store, "owner")
    ledger.read(["key"])
    ledger.save_table("key", OLD)
    ledger.settle()
    return ledger, store.backend, lambda: load(store, "ledger/key.json", Record).body


def test_a_mark_ahead_is_taken_back_unless_its_turn_comes_and_then_costs_no_second_write(tmp_path):
    ledger, backend, stored = ledger_with_a_build(tmp_path)
    ledger.mark_ahead("key")
    wait_for(lambda: stored().table.is_dirty)
    assert ledger.read(["key"])["key"].table == OLD
    ledger.settle()
    assert stored().table == OLD

    ledger.mark_ahead("key")
    dirty = wait_for(lambda: stored().table.is_dirty and stored().table)
    ledger.save_table("key", dirty)
    ledger.settle()
    assert (stored().table, backend.writes) == (dirty, 4)


def test_a_build_waits_for_the_passes_of_quick_tests_but_not_for_slow_ones(tmp_path):
    ledger, backend, stored = ledger_with_a_build(tmp_path)
    backend.write_interval = 0.5
    ledger.save_table("key", NEW, expects_tests=True)
    ledger.save_test("key", "test", NEW.built, is_last=True)
    ledger.settle()
    assert (stored(), backend.writes) == (Record(NEW, {"test": NEW.built}), 2)

    ledger.save_table("key", OLD, expects_tests=True)
    assert wait_for(lambda: stored().table == OLD)
