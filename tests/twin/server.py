"""The processes that play histories. Each imports and warms dbt once, and forks for every run."""

import concurrent.futures
import multiprocessing
import os

from tests.rig.processes import clean_environment
from tests.rig.warm import warm


def servers(count, adapter="duckdb"):
    """An executor. Its processes are new ones, since warming patches dbt and a fork wants no other threads."""
    return concurrent.futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _warm, [adapter])


def _warm(adapter):
    env = clean_environment()
    os.environ.clear()
    os.environ.update(env)
    warm(is_plain=adapter == "duckdb")
