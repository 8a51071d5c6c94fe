"""Starting the real command, and reading what it did."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]

# No telemetry, and no probe of the metadata address.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "GCE_METADATA_ROOT": "127.0.0.1:9",
    "CLOUDSDK_CONFIG": str(Path(tempfile.gettempdir()) / "dbt-runner-tests-no-gcloud-login"),
    "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
    "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
    "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
    "CHECKPOINT_DISABLE": "1",
}

# Airflow's tests run in an environment that has no dbt.
PYTHON = os.environ.get("DBT_RUNNER_PYTHON") or sys.executable
_COMMAND = [PYTHON, "-m", "runner"]
_OWN_SETTINGS = ("DBT_", "CLOUD_RUN_", "GOOGLE_", "STORAGE_EMULATOR", "BIGQUERY_EMULATOR")
_GENERATED = shutil.ignore_patterns("target", "logs", ".dbt-runner*", "*.duckdb*", "dbt_packages")


def clean_environment():
    """This process's environment without the developer's own dbt and Google settings."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_OWN_SETTINGS)} | OFFLINE


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


def short(unique_id):
    """`model.shop.orders` is `orders`, a data test `t:name`, a unit test `u:name`."""
    kind, package, *rest = unique_id.split(".")
    if kind == "test":
        return f"t:{rest[0]}"
    if kind == "unit_test":
        return f"u:{rest[-1]}"
    return {"exposure": "exposure:"}.get(kind, "pkg." if package == "pkg" else "") + ".".join(rest)


class Run:
    """One `dbt-runner` process. Its output goes to files, so it can be read while it runs."""

    def __init__(self, command, env, cwd, popen=subprocess.Popen):
        self._folder = Path(tempfile.mkdtemp(prefix="output-", dir=cwd))
        with (
            Path(os.devnull).open("rb") as nothing,
            (self._folder / "out").open("wb") as out,
            (self._folder / "err").open("wb") as err,
        ):
            self.process = popen(command, env=env, cwd=cwd, stdin=nothing, stdout=out, stderr=err)

    def wait(self, seconds=240):
        self.process.wait(seconds)
        return self

    @property
    def code(self):
        return self.process.returncode

    @property
    def stdout(self):
        return (self._folder / "out").read_text(encoding="utf-8")

    @property
    def stderr(self):
        return (self._folder / "err").read_text(encoding="utf-8")

    def events(self, name=None):
        records = [json.loads(line) for line in self.stdout.split("\n")[:-1]]
        return [record for record in records if name in (None, record["event"])]

    @property
    def finished(self):
        last = self.events()[-1]
        assert last["event"] == "run_finished", self.stdout + self.stderr
        return last

    @property
    def outcome(self):
        return self.finished["outcome"]

    @property
    def statuses(self):
        """Short name to status, for every node that finished. Hooks are left out."""
        finished = self.events("node_finished")
        return {short(e["node"]): e["status"] for e in finished if not e["node"].startswith("operation.")}

    @property
    def transcript(self):
        return "\n".join([*(record.get("stack_trace", record["message"]) for record in self.events()), self.stderr])

    def expect(self, outcome, code):
        assert (self.wait().outcome, self.code) == (outcome, code), self.transcript
        return self


class Job:
    """A folder with a dbt project, and the environment that a job would have. `None` unsets a variable."""

    # The fork server's client, under pytest. With None every run is a new process.
    forks = None

    def __init__(self, folder):
        self.folder = folder
        self.project = folder / "project"
        self.database = folder / "warehouse.duckdb"
        self.trigger = folder / "triggers" / "ready"
        self.store = folder / "store"
        self.command = list(_COMMAND)
        self.env = {
            "DBT_PROJECT_DIR": self.project,
            "DBT_DUCKDB_PATH": self.database,
            "DBT_RUNNER_STORE": self.store,
            "DBT_RUNNER_LOG_FORMAT": "json",
        }
        self.trigger.parent.mkdir(parents=True)
        self.project.mkdir()
        self._runs = []

    def copy_project(self, source):
        shutil.copytree(source, self.project, ignore=_GENERATED, dirs_exist_ok=True)
        return self

    def write(self, files):
        for name, text in files.items():
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_text(text, encoding="utf-8")
        return self

    def new_project(self, files, settings=""):
        """A project of the given files, with targets `local` (DuckDB) and `cloud` (BigQuery)."""
        project = f"name: tiny\nprofile: tiny\n{settings}"
        return self.write({"dbt_project.yml": project, "profiles.yml": _PROFILES, **files})

    def drop_trigger(self):
        self.env["DBT_RUNNER_TRIGGER"] = self.trigger
        self.trigger.write_text("go")

    def environment(self, **env):
        return clean_environment() | {k: str(v) for k, v in (self.env | env).items() if v is not None}

    def start(self, *args, **env):
        env = self.environment(**env)
        is_warm = self.forks and self.command == _COMMAND and self.forks.can_run(env)
        popen = self.forks.popen if is_warm else subprocess.Popen
        self._runs.append(Run([*self.command, *(args or ["build"])], env, self.folder, popen))
        return self._runs[-1]

    def run(self, *args, **env):
        return self.start(*args, **env).wait()

    def rows(self, sql):
        import duckdb

        with duckdb.connect(self.database) as connection:
            return connection.execute(sql).fetchall()

    def stored_texts(self):
        """The content of every file in the local store, unpacked."""
        for path in filter(Path.is_file, self.store.rglob("*")):
            data = path.read_bytes()
            packed = data[data.find(b"\x1f\x8b") :]
            yield (gzip.decompress(packed) if path.suffix == ".gz" else data).decode(errors="replace")

    def close(self):
        for run in self._runs:
            if run.process.poll() is None:
                run.process.kill()
            run.process.wait()


_PROFILES = """
tiny:
  target: local
  outputs:
    local: {type: duckdb, path: "{{ env_var('DBT_DUCKDB_PATH') }}", threads: 2}
    cloud:
      type: bigquery
      method: oauth
      project: "{{ env_var('DBT_BIGQUERY_PROJECT') }}"
      dataset: "{{ env_var('DBT_BIGQUERY_DATASET') }}"
      location: US
      threads: 2
      job_retries: 0
"""
