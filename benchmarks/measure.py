"""Environments to compare, and paired measurements of commands in them."""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
DBT_VERSION = os.environ.get("DBT_VERSION", "1.11")
IMAGE_LOCKS = ("common", f"dbt-{DBT_VERSION}", "bigquery")
# With these, the packages are those of `pip install dbt-bigquery`, in the same versions.
PLAIN_LOCKS = (*IMAGE_LOCKS, "bigquery-python")


def environment(name: str, locks: tuple[str, ...]) -> Path:
    """The bin folder of a virtual environment with these locks of the image, compiled to bytecode."""
    folder, uv = ROOT / f".venv-{name}-{DBT_VERSION}", [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True)
    files = [f"--requirement={ROOT}/cloudrun/image/{lock}.txt" for lock in locks]
    subprocess.run(
        [*uv, "pip", "install", "--no-deps", "--compile-bytecode", "--python", folder / "bin/python", *files],
        check=True,
    )
    return folder / "bin"


@dataclass(frozen=True)
class Sample:
    seconds: float
    # The largest sum of the own peaks of processes alive at one time, which is at least their peak together.
    megabytes: float
    # Of all its processes. Other work on the machine disturbs this less than `seconds`.
    cpu_seconds: float = 0


def sample(start: Callable[[], Any]) -> Sample:
    began, peak = time.perf_counter(), 0
    ticks: dict[int, int] = {}
    run = start()
    while run.process.poll() is None:
        with contextlib.suppress(OSError):
            family = _family(run.process.pid)
            ticks |= {pid: _cpu_ticks(pid) for pid in family}
            statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in family)
            peak = max(peak, sum(map(int, re.findall(r"VmHWM:\s+(\d+)", statuses))))
        time.sleep(0.02)
    seconds = time.perf_counter() - began
    assert run.code == 0, run.stdout[-3000:] + run.stderr[-3000:]
    return Sample(seconds, peak * 1024 / 1e6, sum(ticks.values()) / os.sysconf("SC_CLK_TCK"))


def _cpu_ticks(pid: int) -> int:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return int(user) + int(system)


def _family(pid: int) -> list[int]:
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [pid, *(member for child in children for member in _family(int(child)))]


class Paired:
    """Each round runs every contender once, in an order that rotates, so that drift falls on all alike."""

    def __init__(self, contenders: Mapping[str, Callable[[], Sample]], rounds: int) -> None:
        names = list(contenders)
        self._samples: dict[str, list[Sample]] = {name: [] for name in names}
        for turn in range(rounds):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                self._samples[name].append(contenders[name]())
        for name, samples in self._samples.items():
            times = sorted(found.seconds for found in samples)
            spread = f"{times[0]:.2f} to {times[-1]:.2f}"
            cpu = statistics.median(found.cpu_seconds for found in samples)
            used = f"{cpu:6.2f} s of CPU {self.megabytes(name):5.0f} MB"
            print(f"  {name:<16} {statistics.median(times):7.2f} s ({spread}) {used}", flush=True)

    def megabytes(self, name: str) -> float:
        return statistics.median(found.megabytes for found in self._samples[name])

    def ratio(self, name: str, other: str) -> float:
        return statistics.median(self.ratios(name, other))

    def ratios(self, name: str, other: str, figure: str = "seconds") -> list[float]:
        pairs = zip(self._samples[name], self._samples[other], strict=True)
        return [getattr(one, figure) / getattr(another, figure) for one, another in pairs]
