import subprocess
import sys

from tests.rig.processes import clean_environment

SCHEMAS = """
import json, sys
from runner.worker.engine.dbt_core import patches
if sys.argv[1:]:
    patches.lean_serialisers()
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
