"""What the report says limited a run."""

import msgspec
import pytest

from runner.reporting.pages import render_report
from runner.reporting.status import RunStatus


def page(spans, threads, waits=()):
    """Models a, b, c... with the given starts and ends. Only b has a parent, a."""
    nodes = {
        f"model.p.{name}": {
            "status": "success",
            "started_at": start,
            "seconds": end - start,
            "thread": str(at % threads),
        }
        for at, (name, (start, end)) in enumerate(zip("abcdefgh", spans, strict=False))
    }
    status = {"run_id": "r", "outcome": "succeeded", "started_at": "2026-01-01T00:00:00Z", "counts": {}, "failed": []}
    status |= dict.fromkeys(["reused", "bytes_billed", "slot_ms", "estimated_usd", "request_bytes_billed"], 0)
    status |= dict.fromkeys(["job", "report", "fingerprint", "target"]) | {"task_attempt": 0}
    status |= {"nodes": nodes, "threads": threads, "waits": waits}
    return render_report(msgspec.convert(status, RunStatus), {"model.p.b": ["model.p.a"]}, {})


def wait(start, seconds):
    return {"what": "raw.<orders>", "run_id": "daily-7", "started_at": start, "seconds": seconds}


@pytest.mark.parametrize(
    ("spans", "threads", "waits", "words"),
    [
        (
            [(0, 5), (5, 9), (0, 2)],
            4,
            [],
            "Its critical path limited this run.</b> More threads cannot bring it under 9 s",
        ),
        ([(0, 3), (3, 6), (0, 5), (5, 10), (6, 12)], 2, [], "Its nodes took 11 s for each of 2 threads"),
        ([(60, 63), (63, 66), (0, 5)], 2, [wait(0, 40), wait(30, 30)], "For 55 s of 1 min 6 s it could build nothing"),
        ([(0, 30), (30, 60), (20, 21)], 2, [wait(0, 20)], "Its critical path limited"),
        ([], 2, [wait(0, 20)], "A wait limited"),
    ],
)
def test_the_limit_is_named(spans, threads, waits, words):
    shown = page(spans, threads, waits)
    assert (words in shown, shown.count("limited this run")) == (True, 1)
    assert ("raw.&lt;orders&gt;, from run daily-7" in shown) == bool(waits)
