"""The twin test goes red when the runner ignores any one part of a build's record, its trace or its receipt."""

import pytest

from tests.twin.play import play_script, play_seed
from tests.twin.server import servers

# How the twin's complaint begins, and the parts that lead to it.
COMPLAINTS = {
    "parent is": [
        *("statement", "recipe", "inputs", "own stamp", "fittings", "dirty mark", "request"),
        *("trace: the materialization", "trace: statements"),
        *("receipt: rows that did not", "receipt: SQL", "receipt: inputs"),
        *("batches: failed", "batches: outage", "batches: skipped"),
    ],
    "report is": ["trace: values of the run", "batches: paid late"],
    "['parent'] changed": ["trace: macros", "trace: vars", "trace: variables"],
    "parent held": ["receipt: triggers", "receipt: rows that landed", "receipt: hooks"],
    "parent had to fail": ["receipt: variables"],
    "The run ended failed": ["receipt: job"],
    "The run is green where plain dbt fails": ["passed tests"],
}
PARTS = {part: complaint for complaint, parts in COMPLAINTS.items() for part in parts}
# Seeds that tests/twin shows to be green with the whole record. A change to the generator needs new ones.
SEEDS = {"inputs": 1, "batches: skipped": 0}


@pytest.fixture(scope="module")
def server():
    with servers(1) as server:
        yield server


@pytest.mark.parametrize("part", PARTS)
def test_a_scripted_history_is_red_only_without_the_part(server, part):
    whole, blind = server.map(play_script, [part, part], [None, part])
    assert not whole.mismatch, whole
    assert (blind.mismatch or "").startswith(PARTS[part]), blind


@pytest.mark.parametrize(("part", "seed"), SEEDS.items())
def test_a_random_history_is_red_without_the_part(server, part, seed):
    verdict = server.submit(play_seed, seed, ignored=part).result()
    assert verdict.mismatch, verdict
    assert "Traceback" not in verdict.mismatch, verdict
