"""The worker's entry point. Its one argument is the folder for its temporary files."""

import contextlib
import gc
import os
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path
from typing import NoReturn

from runner.outcome import Refused
from runner.planning.planner import make_plan
from runner.project.node import Repeat
from runner.project.plan import Plan
from runner.protocol import LogLine, Order, Verdict
from runner.worker.building import Building
from runner.worker.changes import StateComparison
from runner.worker.channel import Channel
from runner.worker.draining import Draining
from runner.worker.engine.base import Engine
from runner.worker.engine.dbt_core.patches import lean_serialisers
from runner.worker.foresight import Foresight
from runner.worker.ledger import LedgerCache
from runner.worker.starving import Starving


def main() -> None:
    # A shell starts background jobs with SIGINT ignored, and dbt must hear it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Imports and parsing make millions of objects that all stay alive. `Building` restarts it.
    gc.disable()
    # When memory runs out the kernel should pick this process, and leave the supervisor to report it.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    channel, scratch = Channel(), Path(sys.argv[1])
    try:
        lean_serialisers()
        # The order may not have come yet, and importing dbt does not need it.
        from runner.worker.engine.dbt_core.engine import with_parsed

        order = channel.await_order()
        channel.send(with_parsed(order, channel, scratch, lambda engine: _obey(engine, order, channel, scratch)))
    except KeyboardInterrupt:
        pass
    except MemoryError:
        channel.send(Verdict("out_of_memory"))
    except Exception as bug:
        channel.send(LogLine("ERROR", traceback.format_exc()))
        channel.send(Verdict("error", f"The worker failed: {bug!r}"))
    # Tearing down a large manifest takes seconds and gains nothing.
    os._exit(0)


def _obey(engine: Engine, order: Order, channel: Channel, scratch: Path) -> Verdict:
    if unseen := Counter(engine.selection_words) - Counter(order.selection.as_command()[1:]):
        raise Refused(
            f"dbt would also select by {' '.join(unseen)!r}, which the plan does not know of. "
            "Give the selection with --select, --exclude or --selector, one flag to a word."
        )
    if order.pull_request and order.build:
        from runner.worker.ci.check import Check

        return Check(engine, order, channel, scratch).run()
    if order.command == "init":
        _outline_each(engine, channel)
    building = Building(engine, order, channel, scratch)
    if order.build:
        return building.run()
    if order.command == "plan":
        return Verdict(plan=building.plan())
    if order.command != "doctor":
        return Verdict(has_python_models=any(node.is_python for node in engine.project.nodes.values()))
    try:
        return Verdict(survey=engine.survey(building.plan().parents, None))
    except Refused as refused:
        # It still leaves the target to check.
        return Verdict(survey=engine.survey([], str(refused)))


def _outline_each(engine: Engine, channel: Channel) -> NoReturn:
    """`init` tries many selections on one parse, each as a further order, and then ends the worker."""
    project, comparison = engine.project, StateComparison(engine, None)
    project.answer_states_with(comparison)
    engine.write_artifacts()
    parts = engine, Plan([]), Foresight(engine, Plan([]), engine.hooks), LedgerCache(channel)
    starving = Starving(*parts, draining := Draining(*parts))
    blind = [node for node in project.nodes if project.repeat_of(node) is Repeat.UNSAFE]
    taking = [node for node in engine.specs.tables if starving.starves(node, is_one_off=False)]
    logged = list(filter(draining.logs_itself, engine.specs.tables))
    channel.send(Verdict(blind_appends=blind, draining=taking, logged=logged))
    while True:
        try:
            channel.send(Verdict(plan=make_plan(project, channel.await_order().selection, comparison, is_outline=True)))
        except Refused as refused:
            channel.send(Verdict("refused", str(refused)))
