"""Stores that a release wrote, each packed with its project, warehouse and pending triggers."""

import gzip
import json
import shutil
import subprocess
import sys
import tarfile
from base64 import b64decode
from pathlib import Path

import msgspec

from runner.records import digest
from runner.run.services import Services
from runner.store.documents import Envelope, load
from runner.store.location import Location
from tests.rig.processes import ROOT, Job
from tests.rig.storage import BUCKET, Blob, FakeStorage

# Each is a folder of the archive, whether the job kept it locally or in the bucket.
STORES = ("store", "ci")
PROFILES = """tiny:
  target: local
  outputs:
    local: {type: duckdb, path: "{{ env_var('DBT_ENV_SECRET_WAREHOUSE') }}", threads: 1}
"""


def names_in(folder):
    return sorted(path.name.removesuffix(".tar.xz") for path in folder.glob("*.tar.xz"))


def project(job, files, gate="shut", **env):
    job.new_project(files | {"profiles.yml": PROFILES}, "models: {+materialized: table}")
    job.rows(f"create table gate as select '{gate}' as v")
    job.env |= env


def open_gate(job):
    job.rows("update gate set v = '1'")


def unpack(archive, job, gcs):
    """Set up `job` and `gcs` as the release left them, and give the fixture's facts."""
    with tarfile.open(archive) as packed:
        packed.extractall(job.folder, filter="data")
    facts = json.loads((job.folder / "facts.json").read_text())
    job.env |= facts["env"]
    point_at_warehouse(job)
    job.rows((job.folder / "warehouse.sql").read_text())
    for trigger, generation in facts["triggers"].items():
        gcs.buckets[BUCKET][trigger] = Blob(b"", generation)
    return facts


def rewrite(path, change):
    fields = json.loads(path.read_bytes())
    assert fields.pop("checksum") == digest(fields), f"{path} is damaged"
    change(fields)
    path.write_text(json.dumps(fields | {"checksum": digest(fields)}))


def losses(folder, types, unread):
    """Load every document in a store. Gives each one's path and type, and the places of the values that it lost."""
    store = Services().store(Location(None, f"{folder}/"))
    kinds = {path: kind for pattern, kind in types.items() for path in folder.glob(pattern)}
    assert set(kinds) == {path for path in folder.rglob("*.json") if not any(map(path.match, unread))}
    for path, kind in kinds.items():
        found = load(store, path.relative_to(folder).as_posix(), kind)
        assert found.body is not None, path
        stored = {k: v for k, v in json.loads(path.read_bytes()).items() if k not in Envelope.__struct_fields__}
        yield path, kind, _lost(stored, json.loads(msgspec.json.encode(found.body)))


def _lost(stored, kept, path=""):
    """The places where `kept` lacks a value of `stored`, or has another."""
    if isinstance(stored, dict) and isinstance(kept, dict):
        return [place for key in stored for place in _lost(stored[key], kept.get(key, ...), f"{path}/{key}")]
    if isinstance(stored, list) and isinstance(kept, list) and len(stored) == len(kept):
        return [place for pair in zip(stored, kept, strict=True) for place in _lost(*pair, f"{path}[]")]
    return [] if stored == kept else [path]


def engine_of(python):
    """The versions that a table is built with. With any others it is not current."""
    names = "dbt-core", "dbt-adapters", "dbt-duckdb", "duckdb"
    ask = f"from importlib.metadata import version; print(*map(version, {names}))"
    return dict(zip(names, subprocess.check_output([python, "-c", ask], text=True).split(), strict=True))


def remake_all(scenarios, destination):
    """The command line of each `remake.py`."""
    checkout, folder = (Path(each).resolve() for each in sys.argv[1:3])
    by_name = {each.__name__: each for each in scenarios}
    for name in sys.argv[3:] or by_name:
        folder.mkdir(parents=True)
        try:
            _remake(by_name[name], checkout, folder, destination / f"{name}.tar.xz")
        finally:
            shutil.rmtree(folder)


def _remake(scenario, checkout, folder, archive):
    job, scripts = Job(folder), checkout / ".venv" / "bin"
    job.command = [scripts / "dbt-runner"]
    point_at_warehouse(job)
    with FakeStorage() as gcs:
        job.env |= gcs.env
        rig = dict(job.env)
        runs = [{"run_id": run.finished["run_id"], "outcome": run.outcome} for run in scenario(job, gcs)]
    triggers = {}
    for name, blob in gcs.buckets[BUCKET].items():
        if name.split("/")[0] in STORES:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(blob.data)
        else:
            triggers[name] = blob.generation
    env = {variable: value for variable, value in job.env.items() if value != rig.get(variable)}
    facts = {"env": env, "triggers": triggers, "versions": engine_of(scripts / "python"), "runs": runs}
    (folder / "facts.json").write_text(json.dumps(facts, indent=1))
    (folder / "warehouse.sql").write_text("\n".join(_dump_warehouse(job)))
    stores = [name for name in STORES if (folder / name).exists()]
    for store in stores:
        _slim(folder / store)
        _check_paths(folder / store, checkout)
    with tarfile.open(archive, "w:xz") as packed:
        for part in ("facts.json", "warehouse.sql", "project", *stores):
            packed.add(folder / part, part, filter=_anonymous)


def point_at_warehouse(job):
    """Through a secret, whose value is no part of a request, so that the request is the same in any folder."""
    job.env |= {"DBT_DUCKDB_PATH": None, "DBT_ENV_SECRET_WAREHOUSE": job.database}


def _dump_warehouse(job):
    for (schema,) in job.rows("select schema_name from duckdb_schemas() where not internal order by 1"):
        yield f'CREATE SCHEMA IF NOT EXISTS "{schema}";'
    for schema, table, create in job.rows("select schema_name, table_name, sql from duckdb_tables() order by 1, 2"):
        yield create
        for row in job.rows(f'select columns(*)::varchar from "{schema}"."{table}"'):
            yield f'INSERT INTO "{schema}"."{table}" VALUES ({", ".join(map(repr, row))});'


def _slim(store):
    """These two are large, and the runner needs neither to carry on."""
    for cache in list(store.rglob("cache")):
        shutil.rmtree(cache)
    for manifest in store.glob("**/runs/*/manifest.json"):
        manifest.unlink()


def _check_paths(store, checkout):
    contents = [path.read_bytes() for path in store.rglob("*") if path.is_file()]
    for path in store.glob("baselines/*/complete.json"):
        contents.append(gzip.decompress(b64decode(json.loads(path.read_bytes())["manifest"])))
    for private in (checkout, ROOT, Path(sys.prefix)):
        assert not any(bytes(private) in content for content in contents), f"The store names {private}."


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)
