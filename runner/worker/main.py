"""The worker's entry point. Its one argument is the folder for its temporary files."""

import contextlib
import gc
import os
import signal
import sys
import traceback
from pathlib import Path

from runner.protocol import LogLine, Verdict
from runner.worker.channel import Channel
from runner.worker.engine.dbt_core.lean_imports import lean_dbt, lean_serialisers


def main() -> None:
    # A shell starts background jobs with SIGINT ignored, and dbt must hear it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Imports and parsing make millions of objects that all stay alive. `session` restarts it.
    gc.disable()
    # When memory runs out the kernel should pick this process, and leave the supervisor to report it.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    channel = Channel()
    try:
        lean_serialisers()
        # The order may not have come yet, and importing dbt does not need it.
        with lean_dbt():
            from runner.worker.session import Session

        channel.send(Session(channel, channel.await_order(), Path(sys.argv[1])).run())
    except KeyboardInterrupt:
        pass
    except MemoryError:
        channel.send(Verdict("out_of_memory"))
    except Exception as bug:
        channel.send(LogLine("ERROR", traceback.format_exc()))
        channel.send(Verdict("error", f"The worker failed: {bug!r}"))
    # Tearing down a large manifest takes seconds and gains nothing.
    os._exit(0)
