"""The ledger's writes, with a crash possible at each."""

import itertools

import pytest

from tests.simulation.cloud import Cloud
from tests.simulation.schedules import FILES
from tests.simulation.warehouse import LOG, OTHER


def is_ledger_write(verb, name):
    return verb == "write" and "/ledger/" in name


@pytest.mark.parametrize("crash", ["crash before", "crash after"])
@pytest.mark.parametrize("has_new_upload", [False, True])
def test_a_crash_at_any_write_loses_and_doubles_nothing(crash, has_new_upload):
    for fatal in itertools.count():
        with Cloud() as cloud:
            cloud.upload("b/first.done")
            cloud.run(**FILES)
            cloud.upload("b/second.done")
            writes = itertools.count()
            cloud.fault = lambda _, *call: crash if is_ledger_write(*call) and next(writes) == fatal else None  # noqa: B023
            if cloud.run(**FILES).outcome != "killed":
                break
            if has_new_upload:
                cloud.upload("b/third.done")
            assert cloud.run(**FILES).ending.exit_code == 0
            tables = cloud.warehouse.tables
            assert (len(tables[LOG].rows), tables[OTHER].uploads) == (2 + has_new_upload,) * 2
            assert not cloud.pending("b/")
    assert fatal, "no run was killed"
