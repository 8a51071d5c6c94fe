"""What a fork server is asked to do. dbt is imported only there."""

import os
import tempfile
import traceback
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from tests.twin.verdict import Mismatch, Verdict


def play_seed(seed, adapter="duckdb", ignored=None):
    from tests.twin.blind_spots import ignoring
    from tests.twin.history import random_history

    with ignoring(ignored):
        return _play(lambda: random_history(seed, adapter))


def play_script(part, ignored=None):
    from tests.twin.blind_spots import ignoring
    from tests.twin.scripts import SCRIPTS

    with ignoring(ignored):
        return _play(SCRIPTS[part])


def _play(make_history):
    """A history during which a real day ended is played again."""
    from tests.twin.bigquery import bigquery_pair
    from tests.twin.warehouse import duckdb_pair
    from tests.twin.world import ZONES, World

    def dates():
        return [datetime.now(ZoneInfo(zone)).date() for zone in ("UTC", *ZONES)]

    began, cpu_before, mismatch = dates(), sum(os.times()[:4]), None
    project, history = make_history()
    pair = duckdb_pair if project.adapter == "duckdb" else bigquery_pair
    with tempfile.TemporaryDirectory(prefix="twin-") as folder, pair(Path(folder)) as warehouses:
        world = World(Path(folder), project, *warehouses)
        try:
            history(world)
        except Mismatch as found:
            mismatch = str(found)
        except Exception:
            mismatch = f"The twin itself failed:\n{traceback.format_exc()}"
    world.figures["CPU milliseconds"] = round(1000 * (sum(os.times()[:4]) - cpu_before))
    return Verdict(world.figures, world.story, mismatch) if dates() == began else _play(make_history)
