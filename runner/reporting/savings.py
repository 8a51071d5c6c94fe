"""What reuse saved a run, in words."""

from runner.phrases import dollars, duration, size
from runner.reporting.status import RunSummary


def saved(run: RunSummary) -> str:
    """Empty when nothing was."""
    parts = [f"{size(run.saved_bytes)} ({dollars(run.saved_bytes)})"] if run.saved_bytes else []
    parts += [duration(run.saved_seconds)] if run.saved_seconds else []
    return " and ".join(parts)
