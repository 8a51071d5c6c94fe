"""`doctor` on the sources whose readers cannot be reused."""

import json
import re
import shlex

from tests.rig.storage import ROBOT

SOURCES = "sources: [{name: raw, schema: %s, tables: [{name: plain}, {name: days}, {name: files}]}]"


def test_a_missing_permission_to_stamp_is_a_note_with_its_grant(job, gcs, bigquery):
    raw, tables = f"{bigquery.dataset}_raw", ("plain", "days", "files")
    model = "select 1 from " + ", ".join(f"{{{{ source('raw', '{table}') }}}}" for table in tables)
    job.new_project({"models/sources.yml": SOURCES % raw, "models/stage.sql": model})
    bigquery.rows(f"create schema {raw}")
    for table in tables:
        bigquery.rows(f"create table {raw}.{table} (id int64)")
    files = {"sourceFormat": "CSV", "sourceUris": ["gs://landing/*.csv"], "connectionId": "us.lake"}
    bigquery.metadata.describe_as(f"{raw}.files", type="EXTERNAL", externalDataConfiguration=files)
    bigquery.metadata.describe_as(f"{raw}.days", requirePartitionFilter=True)

    gcs.put("one.csv")

    def notes():
        run = job.run("doctor", DBT_TARGET="cloud")
        assert run.code == 0, run.stdout + run.stderr
        return [record for record in run.events("check") if record["check"] == "reuse"]

    assert not notes()
    bigquery.metadata.denied = {"bigquery.datasets.get", "bigquery.rowAccessPolicies.list"}
    gcs.denied = {("landing", "storage.objects.list")}
    found, member = notes(), f"serviceAccount:{ROBOT}"
    assert all("rebuilt each time" in note["message"] for note in found)
    assert {shlex.split(note["fix"])[-1] for note in found} == {
        f'GRANT `roles/bigquery.metadataViewer` ON SCHEMA `demo-project`.`{raw}` TO "{member}"',
        f'GRANT `roles/bigquery.dataOwner` ON TABLE `demo-project`.`{raw}`.`days` TO "{member}"',
        "--condition=None",
    }
    assert any("gs://landing" in note["fix"] and "roles/storage.objectViewer" in note["fix"] for note in found)
    for permission in ("bigquery.datasets.get", "bigquery.rowAccessPolicies.list", "storage.objects.list"):
        assert any(permission in note["message"] for note in found)


def test_each_source_that_prevents_reuse_is_named_with_its_cause_through_views(job, bigquery):
    own, raw = bigquery.dataset, f"{bigquery.dataset}_raw"
    tables = ("plain", "fine", "deep", "guarded", "ticking", "keyed", "over_ours", "days_*")
    listed = [{"name": table.rstrip("*"), "identifier": table} for table in tables]
    model = "select 1 from " + ", ".join(f"{{{{ source('raw', '{table['name']}') }}}}" for table in listed)
    sources = json.dumps({"sources": [{"name": "raw", "schema": raw, "tables": listed}]})
    job.new_project({"models/sources.yml": sources, "models/stage.sql": model, "models/ours.sql": "select 1 as id"})
    for sql in (
        *(f"create schema {dataset}" for dataset in (own, raw)),
        *(f"create table {raw}.{table} (id int64)" for table in ("plain", "expiring", "secured", "keyed")),
        f"create table {own}.ours (id int64)",
        f"create row access policy mine on {raw}.secured filter using (true)",
        f"create view {raw}.fine as select id from {raw}.plain",
        f"create view {raw}.middle as select id from {raw}.expiring",
        f"create view {raw}.deep as select id from {raw}.middle",
        f"create view {raw}.guarded as select id from {raw}.secured",
        f"create view {raw}.ticking as select id, current_timestamp() as seen from {raw}.plain",
        f"create view {raw}.over_ours as select id from {own}.ours",
    ):
        bigquery.rows(sql)
    bigquery.metadata.describe_as(f"{raw}.expiring", timePartitioning={"expirationMs": "1000"})
    # A key counts only in a table that others write.
    for table in (f"{raw}.keyed", "ours"):
        bigquery.metadata.describe_as(table, tableConstraints={"primaryKey": {"columns": ["id"]}})

    run = job.run("doctor", DBT_TARGET="cloud", DBT_SELECT="stage")
    notes = [each["message"].replace(f"demo-project.{raw}.", "") for each in run.events("check")]
    assert (run.code, bigquery.jobs) == (0, {}), run.stdout + run.stderr
    assert dict(re.findall(r"whatever reads (\S+) is rebuilt each time: (.*)\.", "\n".join(notes))) == {
        "deep": "it reads expiring, which has partitions that expire",
        "guarded": "it reads secured, which has row access policies",
        "ticking": "it calls current_timestamp",
        "keyed": "it has a primary key, so change data capture may write it",
        "days_*": "it matches no table",
    }


def test_a_missing_source_that_the_project_builds_is_no_problem(job, bigquery):
    sources = "sources: [{name: raw, schema: '{{ target.schema }}', tables: [{name: rates}]}]"
    files = {"seeds/rates.csv": "id\n1", "models/s.yml": sources, "models/a.sql": "from {{ source('raw', 'rates') }}"}
    bigquery.rows("create schema {dataset}")
    said = job.new_project(files).run("doctor", DBT_TARGET="cloud").transcript
    assert "rates does not exist yet, and the project builds it" in " ".join(said.split())
