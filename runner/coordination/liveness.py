"""Whether a run is still going, at one look. This compares two clocks, so it is for people and never for a lock."""

from datetime import datetime

from runner.coordination.lease import Holder
from runner.store import Store
from runner.store.documents import load, load_all

# For a run that names no lease, or a lease that does not say when it was renewed. Cloud Run ends a task after a week.
LONGEST_RUN = 7 * 86400


def has_lapsed(holder: Holder, now: float) -> bool:
    since, allowed = (holder.renewed_at, holder.ttl) if holder.renewed_at else (holder.acquired_at, LONGEST_RUN)
    return bool(since) and now - datetime.fromisoformat(since).timestamp() > allowed


def is_going(store: Store, lease: str, run_id: str, task_attempt: int) -> bool:
    """A lease that has just been released counts, since its run records its outcome at the same time."""
    holder = load(store, lease, Holder).body
    if not holder or (holder.run_id, holder.task_attempt) != (run_id, task_attempt):
        return False
    return not has_lapsed(holder, store.clock.wall())


def live_holders(store: Store, folder: str) -> list[Holder]:
    found = load_all(store, (entry.name for entry in store.list_own(folder)), Holder).values()
    live = [each for each in found if not each.released and not has_lapsed(each, store.clock.wall())]
    return sorted(live, key=lambda holder: holder.acquired_at)
