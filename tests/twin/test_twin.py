from collections import Counter

import pytest

from tests.twin.play import play_seed
from tests.twin.server import servers

pytestmark = pytest.mark.thorough

SEEDS = (0, 1, 2)


def test_each_green_run_equals_plain_dbt():
    """One test, so that dbt is warmed once."""
    figures = Counter()
    with servers(1) as server:
        for seed, verdict in zip(SEEDS, server.map(play_seed, SEEDS), strict=True):
            assert not verdict.mismatch, f"python -m benchmarks.twin --histories 1 --first {seed}\n{verdict}"
            figures += verdict.figures
    assert all(figures[name] for name in ("kills", "tables compared", "nodes reused", "nodes built")), figures
