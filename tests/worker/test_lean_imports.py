import subprocess
import sys

from tests.rig.processes import clean_environment

SCRIPT = """
import sys
from runner.worker.engine.dbt_core.lean_imports import lean_bigquery
with lean_bigquery():
    from dbt.adapters.bigquery import clients, python_submissions as submit
assert not [name for name in sys.modules if name.startswith(("google.cloud.dataproc", "pandas", "pyarrow"))]

batch = submit.Batch({"runtime_config": submit.RuntimeConfig(version="2.2")})
batch = submit._update_batch_from_config({"labels": {"a": "b"}}, batch)
request = submit.CreateBatchRequest(parent="projects/p", batch=batch)
print(type(request).__module__, request.batch.runtime_config.version, dict(request.batch.labels))
print(clients.BatchControllerClient.batch_path("p", "l", "b"))
"""


def test_dataproc_is_imported_only_when_a_python_model_uses_it():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=clean_environment(), text=True)
    assert printed.splitlines() == [
        "google.cloud.dataproc_v1.types.batches 2.2 {'a': 'b'}",
        "projects/p/locations/l/batches/b",
    ]


SCHEMAS = """
import json, sys
from runner.worker.engine.dbt_core import lean_imports
if sys.argv[1:]:
    lean_imports.lean_serialisers()
from dbt.adapters.duckdb import DuckDBCredentials
from dbt.artifacts.resources import ModelConfig, SeedConfig, SnapshotConfig, TestConfig
from dbt.contracts.graph.unparsed import UnparsedModelUpdate, UnparsedSourceDefinition
from dbt.contracts.project import PackageConfig, Project, ProjectFlags
kinds = [DuckDBCredentials, ModelConfig, SeedConfig, SnapshotConfig, TestConfig, UnparsedModelUpdate]
for kind in [*kinds, UnparsedSourceDefinition, PackageConfig, Project, ProjectFlags]:
    print(json.dumps(kind.json_schema(), sort_keys=True, default=str))
"""


def test_dbt_validates_against_the_same_schemas():
    plain, short = (
        subprocess.check_output([sys.executable, "-c", SCHEMAS, *args], env=clean_environment()) for args in ([], ["1"])
    )
    assert b'"default"' in plain
    assert short == plain
