from types import SimpleNamespace

from runner.worker.lookahead import Lookahead


def test_at_most_eight_are_marked_ahead_though_another_thread_advances_meanwhile():
    sent = []

    def may_mark(node):
        if node.key == "0":
            ahead.advance()
        return True

    nodes = [SimpleNamespace(unique_id=str(number), key=str(number)) for number in range(30)]
    ahead = Lookahead(nodes, may_mark, SimpleNamespace(send=lambda message: sent.append(message.key)))
    ahead.advance()
    assert sent == list("01234567")
    ahead.advance(begun="0")
    assert sent == list("012345678")
