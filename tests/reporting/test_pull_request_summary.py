from types import SimpleNamespace

import pytest

from runner.logs.masking import Mask
from runner.outcome import Failed
from runner.project.pull_request import Findings, TableChanges
from runner.reporting.pull_request_summary import MARKER, summary
from runner.worker.ci.causes import cause_of


def summarised(nodes, findings):
    mask = Mask()
    mask.add(["hunter2"])
    status = SimpleNamespace(nodes=nodes, reused=0, bytes_billed=0, bytes_billed_is_bound=False)
    return summary(Failed("It failed."), status, findings, mask)


@pytest.mark.thorough
def test_a_huge_check_fits_in_a_comment_and_keeps_every_section():
    nodes = [f"model.shop.{'é' * 300}{number}" for number in range(5000)]
    table = TableChanges(added_columns=[f"column_{number}" for number in range(500)])
    findings = Findings(
        reasons=dict.fromkeys(nodes, "changed"), tables=dict.fromkeys(nodes, table), exposures=["board"]
    )
    text = summarised({node: {"status": "error"} for node in nodes}, findings)
    assert 50_000 < len(text.encode()) < 60_000 and text.startswith(MARKER)
    assert (text.count("\n### "), text.count("\nAnd 4,9"), "- `board`" in text) == (4, 3, True)


def test_names_stay_text_and_a_warehouses_message_is_not_repeated():
    node, table = "model.shop.a|b", TableChanges(added_columns=["`@all`\n<img>", "hunter2"])
    result = {"status": "error", "message": "Bad int64 value: ann@example.com. Unrecognized name: totl at [1:2]"}
    causes = {node: cause_of(result["message"], "select totl", None)}
    assert cause_of(result["message"], "select {{ value }}", None) == "unknown column"
    text = summarised({node: result}, Findings(reasons={node: "changed"}, tables={node: table}, causes=causes))
    assert "added `` `@all` <img> ``, `*****`" in text and "| `a\\|b` | changed, error |" in text
    assert "`unknown column totl`" in text and "ann@" not in text
