from collections import Counter

import pytest

from tests.twin.play import play_seed
from tests.twin.server import servers

pytestmark = pytest.mark.thorough

SEEDS = {"duckdb": (0, 1, 2), "bigquery": (0,)}


@pytest.mark.parametrize(("adapter", "seeds"), SEEDS.items())
def test_each_green_run_equals_plain_dbt(adapter, seeds):
    """One test for each adapter, so that dbt is warmed once."""
    figures = Counter()
    with servers(1, adapter) as server:
        for seed, verdict in zip(seeds, server.map(play_seed, seeds, [adapter] * len(seeds)), strict=True):
            replay = f"python -m benchmarks.twin --adapter {adapter} --histories 1 --first {seed}"
            assert not verdict.mismatch, f"{replay}\n{verdict}"
            figures += verdict.figures
    assert all(figures[name] for name in ("kills", "tables compared", "nodes reused", "nodes built")), figures
