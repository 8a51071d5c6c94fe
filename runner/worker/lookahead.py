"""Has the next few tables that are sure to be built marked as dirty before their turn, so that none waits for it.

Storage takes one write a second to a name, so a quick table's record could otherwise not be completed on time either.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from runner.project.node import Blueprint
from runner.protocol import MarkAhead
from runner.worker.ledger import Line

# A run that is killed leaves this many tables to be built again, though it had not touched them.
_MOST_AHEAD = 8


class Lookahead:
    def __init__(self, nodes: Iterable[Blueprint], may_mark: Callable[[Blueprint], bool], line: Line) -> None:
        self._waiting = deque(nodes)
        self._may_mark = may_mark
        self._line = line
        self._marked: set[str] = set()
        self._begun: set[str] = set()
        self._mutex = threading.Lock()

    def advance(self, begun: str | None = None) -> None:
        with self._mutex:
            self._begun.update(filter(None, [begun]))
            self._marked.discard(begun or "")
            room = _MOST_AHEAD - len(self._marked)
            nodes = [self._waiting.popleft() for _ in range(min(room, len(self._waiting)))]
            nodes = [node for node in nodes if node.unique_id not in self._begun]
            # Their places are taken now, or another thread would count the same room.
            self._marked.update(node.unique_id for node in nodes)
        for node in nodes:
            if self._may_mark(node):
                self._line.send(MarkAhead(node.key))
            else:
                self._marked.discard(node.unique_id)
