"""Random projects go through random histories, and each green run is compared with plain dbt in a twin warehouse."""

import argparse
import sys
from collections import Counter

from tests.twin.play import play_seed
from tests.twin.server import servers

_FIGURES = (
    "runs",
    "kills",
    "forced runs",
    "full refreshes and backfills",
    "green runs",
    "tables compared",
    "nodes reused",
    "nodes built",
)


def judge(seeds: range, processes: int, adapter: str) -> bool:
    figures: Counter[str] = Counter()
    mismatches = 0
    with servers(processes, adapter) as pool:
        for seed, verdict in zip(seeds, pool.map(play_seed, seeds, [adapter] * len(seeds)), strict=True):
            figures += verdict.figures
            print(f"Seed {seed}: {'mismatch' if verdict.mismatch else 'equal'}", file=sys.stderr)
            if verdict.mismatch or len(seeds) == 1:
                print(f"Seed {seed}:\n{verdict}\n", flush=True)
            if verdict.mismatch:
                mismatches += 1
                print(
                    f"Replay: python -m benchmarks.twin --adapter {adapter} --histories 1 --first {seed}\n", flush=True
                )
    print(f"histories: {len(seeds)} (seeds {seeds[0]} to {seeds[-1]})")
    for name in _FIGURES:
        print(f"{name}: {figures[name]}")
    print(f"mismatches: {mismatches}")
    print(f"CPU seconds per history: {figures['CPU milliseconds'] / 1000 / len(seeds):.1f}")
    return not mismatches


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--adapter", choices=("duckdb", "bigquery"), default="duckdb")
    options = parser.parse_args()
    if min(options.histories, options.processes) < 1:
        parser.error("--histories and --processes must be at least 1")
    sys.exit(not judge(range(options.first, options.first + options.histories), options.processes, options.adapter))
