"""The runner against plain dbt, on the BigQuery emulator, with trigger, lock, record, report, alerts and budget on."""

import argparse
import functools
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.measure import IMAGE_LOCKS, PLAIN_LOCKS, ROOT, Paired, Sample, environment, sample
from benchmarks.patches import REMOVALS, runner_without
from benchmarks.projects import GROUP, generated, last_of_group
from benchmarks.rig import TRIGGER, cloud_job, node_of
from benchmarks.targets import missed, target
from tests.rig.processes import Job
from tests.rig.server import Recorder


def compare(models: int, model: str | None, names: list[str], rounds: int, warm_up: bool = True) -> Paired:
    plain, slim = environment("plain", PLAIN_LOCKS), environment("slim", IMAGE_LOCKS)
    subprocess.run([slim / "python", "-m", "compileall", "-q", ROOT / "runner"], check=True)
    with cloud_job() as (job, storage, bigquery), Recorder() as webhook:
        job.new_project(generated(models))
        job.env |= {"PYTHONPATH": ROOT, "DBT_PROFILES_DIR": job.project}
        job.env |= {"DBT_RUNNER_WEBHOOK": webhook.url, "DBT_RUNNER_MAX_BYTES_BILLED": "1TB", "DBT_RUNNER_REUSE": "none"}

        def runner(*args: str) -> Sample:
            job.command = [slim / "python", "-m", "runner"]
            return sample(lambda: job.start(*args, DBT_SELECT=model))

        def triggered() -> Sample:
            storage.put(TRIGGER)
            bigquery.jobs.clear()
            found = runner("build")
            assert storage.get(TRIGGER) is None
            # Like plain dbt, it must run each model and its two tests.
            assert sum(bool(node_of(sql)) for sql in bigquery.queries) == 3 * (GROUP if model else models)
            return found

        def dbt(*args: str, keep_cache: bool = True) -> Sample:
            job.command, folder = [plain / "dbt"], job.folder / ("warm" if keep_cache else "cold")
            if not keep_cache:
                shutil.rmtree(folder, ignore_errors=True)
            return sample(lambda: job.start(*args, DBT_TARGET_PATH=folder))

        build = ["build", "--select", f"+{model}"] if model else ["build"]
        contenders: dict[str, Callable[[], Sample]] = {
            "baseline": lambda: dbt(*build, keep_cache=False),
            "warm dbt": lambda: dbt(*build),
            "dbt-runner": triggered,
            "no trigger": lambda: runner("build"),
        }
        runner("prepare")
        dbt("parse")
        # Creating a table and replacing one are not the same work, so every measured run replaces.
        if warm_up:
            triggered()
        bigquery.jobs.clear()
        return Paired({name: contenders[name] for name in names}, rounds)


def slice_of_large(rounds: int) -> None:
    times = compare(1000, last_of_group(50), ["baseline", "warm dbt", "dbt-runner"], rounds)
    target("times faster than the baseline", times.ratio("baseline", "dbt-runner"), at_least=3.5)
    target("times faster than warm dbt", times.ratio("warm dbt", "dbt-runner"), at_least=1.5)
    target("memory against the baseline", times.megabytes("dbt-runner") / times.megabytes("baseline"), at_most=1)


def patches(rounds: int) -> None:
    """What the slice loses when one speed patch is left out."""
    slim = environment("slim", IMAGE_LOCKS)
    with cloud_job() as (job, storage, bigquery), Recorder() as webhook:
        job.new_project(generated(1000)).command = [slim / "python", "-m", "runner"]
        job.env |= {"DBT_PROFILES_DIR": job.project, "DBT_SELECT": last_of_group(50)}
        job.env |= {"DBT_RUNNER_WEBHOOK": webhook.url, "DBT_RUNNER_MAX_BYTES_BILLED": "1TB", "DBT_RUNNER_REUSE": "none"}

        def triggered(code: Path) -> Sample:
            storage.put(TRIGGER)
            bigquery.jobs.clear()
            return sample(lambda: job.start("build", PYTHONPATH=code))

        copies = {patch or "all patches": runner_without(patch, job.folder) for patch in (None, *REMOVALS)}
        assert job.run("prepare", PYTHONPATH=copies["all patches"]).code == 0
        triggered(copies["all patches"])
        times = Paired({name: functools.partial(triggered, code) for name, code in copies.items()}, rounds)

    def added(patch: str, figure: str) -> str:
        shares = sorted(ratio - 1 for ratio in times.ratios(patch, "all patches", figure))
        return f"{statistics.median(shares):+.1%} ({shares[0]:+.0%} to {shares[-1]:+.0%})"

    for patch in REMOVALS:
        print(f"  without {patch:<16} time {added(patch, 'seconds')}, CPU {added(patch, 'cpu_seconds')}", flush=True)


def small(rounds: int) -> None:
    times = compare(10, last_of_group(0), ["baseline", "warm dbt", "dbt-runner", "no trigger"], rounds)
    target("times faster than the baseline", times.ratio("baseline", "dbt-runner"), at_least=1.5)
    target("no trigger, against the baseline", times.ratio("no trigger", "baseline"), at_most=0.15)
    target("no trigger, MB", times.megabytes("no trigger"), at_most=70)


def whole(rounds: int) -> None:
    """A run takes minutes, so there is one pair in each order."""
    times = compare(1000, None, ["warm dbt", "dbt-runner"], min(rounds, 2))
    target("times faster than warm dbt", times.ratio("warm dbt", "dbt-runner"), at_least=1)


def whole_memory(_: int) -> None:
    """One run each. Its times mean nothing, since only the first creates the tables."""
    times = compare(1000, None, ["baseline", "dbt-runner"], 1, warm_up=False)
    target("memory against the baseline", times.megabytes("dbt-runner") / times.megabytes("baseline"), at_most=1)


def planning(rounds: int) -> None:
    """Two ways to plan the whole project: with no selection, and as the ancestors of its marts."""

    def command(job: Any, terms: list[str]) -> Sample:
        return sample(lambda: job.start("plan", "--json", DBT_SELECT=" ".join(terms) or None))

    def step(job: Any, terms: list[str]) -> Sample:
        script = [sys.executable, "-m", "benchmarks.planning_step", *terms]
        return Sample(float(subprocess.check_output(script, env=job.environment(), cwd=ROOT)), 0)

    def growth(measure: Callable[[Any, list[str]], Sample], terms: list[str]) -> float:
        contenders = {size: functools.partial(measure, job, terms) for size, job in jobs.items()}
        return Paired(contenders, rounds).ratio("10,000", "1,000")

    with tempfile.TemporaryDirectory() as folder:
        jobs = {f"{size:,}": Job(Path(folder, str(size))).new_project(generated(size)) for size in (1_000, 10_000)}
        for job in jobs.values():
            assert job.start("prepare").wait(1200).code == 0
        for terms in ([], ["tag:mart"]):
            target(f"the plan command for {terms or 'all'}", growth(command, terms), at_most=12)
            print(f"  its planning step alone: {growth(step, terms):.1f}", flush=True)


def image(_: int) -> None:
    """Needs buildah, podman, runc and mmdebstrap."""
    from tests.slow import images

    with cloud_job() as (job, storage, _bigquery):
        plain = job.folder / "plain"
        plain.mkdir()
        install = "python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir dbt-bigquery 'dbt-core<1.12'"
        (plain / "Dockerfile").write_text(f"ARG BASE_IMAGE\nFROM $BASE_IMAGE\nRUN {install}\n")
        tags = [images.build(ROOT, "example"), images.build(plain, "plain"), images.base_image()]
        ours, theirs, base = (images.inspect(tag)["Size"] / 1e6 for tag in tags)
        print(f"  dbt-runner {ours:.0f} MB, plain {theirs:.0f} MB, their base {base:.0f} MB")
        target("size against the plain image", ours / theirs, at_most=0.45)

        context: Path = images.add_image_files(job.new_project(generated(1000)).project)
        large = images.build(context, "large", PROJECT_DIR=".", PROFILES_DIR=".", DBT_TARGET="cloud")
        del job.env["DBT_RUNNER_STORE"]
        storage.put(TRIGGER)
        with images.Container(job, large, "build", "--select", last_of_group(50)) as container:
            succeeded = container.wait().code == 0
        target("the slice succeeds under 512 MiB, with a full parse", succeeded, at_least=1)


CASES = {
    "slice": slice_of_large,
    "patches": patches,
    "small": small,
    "whole": whole,
    "memory": whole_memory,
    "planning": planning,
    "image": image,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for case in options.cases or CASES:
        print(case, flush=True)
        CASES[case](options.rounds)
    sys.exit(bool(missed))
