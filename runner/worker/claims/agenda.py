"""Of the nodes that are ready, which starts next: those that another run waits for, then the longest path ahead."""

import graphlib
import heapq
from collections.abc import Collection, Mapping

from runner.project.plan import children_of, reachable
from runner.worker.claims.gate import Gate


def paths_ahead(parents: Mapping[str, Collection[str]], seconds: Mapping[str, float]) -> dict[str, float]:
    """For each node, its own time and that of the longest chain that waits for it."""
    children, ahead = children_of(parents), dict[str, float]()
    for node in reversed(list(graphlib.TopologicalSorter(parents).static_order())):
        ahead[node] = seconds[node] + max((ahead[child] for child in children[node]), default=0)
    return ahead


class Agenda:
    def __init__(self, parents: Mapping[str, Collection[str]], seconds: Mapping[str, float], gate: Gate) -> None:
        self._parents = parents
        self._children = children_of(parents)
        self._ahead = paths_ahead(parents, seconds)
        self._gate = gate
        self._unfinished_parents = {node: len(its_parents) for node, its_parents in parents.items()}
        self._wanted: Collection[str] = ()
        self._urgent: set[str] = set()
        self._ready: list[tuple[bool, bool, float, str]] = []
        # For each ready node that an earlier ticket holds up: the tables in its way.
        self.held_up: dict[str, set[str]] = {}
        for node in (node for node, count in self._unfinished_parents.items() if not count):
            self._offer(node)

    def _offer(self, node: str) -> None:
        if obstacles := self._gate.obstacles(node):
            self.held_up[node] = obstacles
        else:
            # One that may have to wait for a reader would do so on a thread, so the others go first.
            may_wait = bool(self._gate.readers_of(node))
            heapq.heappush(self._ready, (may_wait, node not in self._urgent, -self._ahead[node], node))

    def reconsider(self, wanted: Collection[str]) -> None:
        """After the gate has heard news. `wanted` are the tables that later tickets are waiting for."""
        if wanted != self._wanted:
            holders = (node for node in self._gate.holders_of(wanted) if node in self._parents)
            self._wanted, self._urgent = wanted, reachable(holders, self._parents.__getitem__)
        nodes = [*self.held_up, *(entry[-1] for entry in self._ready)]
        self.held_up, self._ready = {}, []
        for node in nodes:
            self._offer(node)

    def take(self, will_not_run: Collection[str] = ()) -> str | None:
        """A node that is to be skipped need not wait for its tables."""
        if skipped := next((node for node in self.held_up if node in will_not_run), None):
            del self.held_up[skipped]
            return skipped
        return heapq.heappop(self._ready)[-1] if self._ready else None

    def finish(self, node: str) -> None:
        for child in self._children[node]:
            self._unfinished_parents[child] -= 1
            if not self._unfinished_parents[child]:
                self._offer(child)
