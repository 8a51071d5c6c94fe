"""The report in headless Chromium, on a desktop and on a phone. Screenshots are left in the test's folder."""

import html
import json
import os
import random
import re
import subprocess

import msgspec

from runner.reporting.pages import render_report
from runner.reporting.status import RunStatus
from runner.reporting.trends import Sample
from tests.rig.past_runs import Past, six_jobs
from tests.rig.processes import clean_environment
from tests.rig.server import Reply, Server

MARKUP = "<img src=/probe onerror=alert(1)><script>document.title='run'</script></pre>"
# The report allows no script, so a page of the same origin frames it and takes the measurements.
FRAME = """<iframe src="/report" style="border:0;width:%dpx;height:800px"></iframe><output></output><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  all("details").forEach(details => details.open = true);
  document.querySelector("output").textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    headings: all("h2").map(heading => heading.textContent),
    text: page.body.innerText,
    active: all("script, img, iframe").length,
    links: all("a[href]").map(link => link.href),
    bars: all(".lane i").filter(bar => bar.offsetWidth > 0).length,
    critical: all(".lane i.path").map(bar => bar.title.split(":")[0]),
  });
}</script>"""


class Site(Server):
    def __init__(self, report):
        self._report = report
        super().__init__()

    def answer(self, request):
        page = self._report if request.path == "/report" else FRAME % int(request.query.get("width", 0))
        return Reply(200, page.encode(), {"Content-Type": "text/html"})


def chromium(folder, *args):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = ["chromium", *flags.split(), "--disable-component-update", f"--user-data-dir={folder / 'profile'}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"] + ["--no-sandbox"] * (os.geteuid() == 0)
    done = subprocess.run([*command, *args], env=clean_environment(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def look_at(report, folder, name):
    """What the page shows, once it is seen to fit both screens and to load nothing."""
    with Site(report) as site:
        for width in (1100, 390):
            dom = chromium(folder, "--dump-dom", f"{site.url}/?width={width}")
            seen = json.loads(html.unescape(re.search("<output>(.*)</output>", dom, re.DOTALL)[1]))
            assert (seen["overflow"], seen["active"]) == (0, 0)
        chromium(folder, f"--screenshot={folder / name}.png", "--window-size=1100,1500", f"{site.url}/report")
        assert {request.path for request in site.requests} <= {"/", "/report", "/favicon.ico"}
    return seen


def test_a_failed_run_and_its_resume(job, bigquery):
    job.new_project(
        {
            "models/stage.sql": "select 'dear' as v",
            "models/broken.sql": f"select v, '''{MARKUP}''' as note from {{{{ ref('stage') }}}}",
            "models/<b>mart.sql": "{{ config(alias='mart') }} select * from {{ ref('broken') }}",
        }
    ).drop_trigger()
    job.env["DBT_TARGET"] = "cloud"
    bigquery.billed, bigquery.rewrite = {"'dear'": 10**12}, lambda sql: sql.replace("select v,", "select missing,")
    reports = []
    for outcome, code in (("failed", 1), ("succeeded", 0)):
        run = job.run().expect(outcome, code)
        reports.append((job.store / "runs" / run.finished["run_id"] / "report.html").read_text())
        bigquery.rewrite = None

    failed = look_at(reports[0], job.folder, "failed")
    assert failed["headings"][:4] == ["1 failure", "Timeline", "Slowest", "Dearest"]
    assert all(words in failed["text"] for words in ("models/broken.sql", MARKUP, "<b>mart", "1 TB ($5.68)"))
    assert failed["critical"] and set(failed["critical"]) == {"stage", "broken"}

    resumed = look_at(reports[1], job.folder, "resumed")
    assert "Reused" in resumed["headings"]
    assert all(words in resumed["text"] for words in ("Saved by reuse\n1 TB ($5.68)", "an earlier attempt built it"))
    assert (resumed["bars"], "With earlier attempts" in resumed["text"]) == (2, True)


def test_the_overview_of_six_jobs_and_five_hundred_runs(job):
    six_jobs(Past(job.store))
    Past(job.store).run(None, MARKUP, 5, "failed", nodes={f"model.p.{MARKUP}": {"status": "error"}}, message=MARKUP)
    assert job.run("report", "--all").code == 0
    seen = look_at((job.folder / "overview.html").read_text(), job.folder, "overview")
    assert seen["headings"][:3] == ["Jobs", "Dearest models", "Tables"]
    assert all(words in seen["text"] for words in ("3 of 7 jobs need attention", "Killed", "Running since", MARKUP))
    assert len(seen["links"]) > 100 and all(link.startswith(job.store.as_uri()) for link in seen["links"])


def test_three_thousand_nodes(tmp_path):
    chance, nodes, parents, free_at = random.Random(0), {}, {}, [0.0] * 8
    for number in range(3000):
        node = f"model.p.{'a_very_long_model_name_' * 4}{number}"
        parents[node] = chance.sample(list(nodes)[-200:-20], min(2, max(0, len(nodes) - 20)))
        thread, seconds = free_at.index(min(free_at)), chance.expovariate(0.5)
        start = max([free_at[thread], *(nodes[p]["started_at"] + nodes[p]["seconds"] for p in parents[node])])
        free_at[thread] = start + seconds
        nodes[node] = {"status": "success", "started_at": start, "seconds": seconds, "thread": f"t{thread}"}
        nodes[node] |= {"bytes_billed": chance.randrange(10**11), "slot_ms": 10**5, "rows": 10**9}
    status = {"run_id": "r", "job": "j", "outcome": "running", "started_at": "2026-01-01T00:00:00Z", "nodes": nodes}
    status |= {"counts": {"success": 3000}, "bytes_billed": 10**14, "request_bytes_billed": 10**14, "slot_ms": 10**8}

    status |= {"reused": 0, "failed": [], "estimated_usd": 1, "task_attempt": 0}
    status = msgspec.convert(status | dict.fromkeys(["report", "fingerprint", "target"]), RunStatus)

    seen = look_at(render_report(status, parents, dict.fromkeys(status.nodes, Sample(2.0, 10**10))), tmp_path, "large")
    assert seen["bars"] == 3000
    assert 10 < len(seen["critical"]) < 300
