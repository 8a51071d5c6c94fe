import os

import pytest

pytest.register_assert_rewrite("tests.rig")

from tests.rig.bigquery import BigQuery, emulator  # noqa: E402
from tests.rig.forks import Client  # noqa: E402
from tests.rig.processes import OFFLINE, PYTHON, ROOT, Job, clean_environment  # noqa: E402
from tests.rig.storage import FakeStorage  # noqa: E402

os.environ.update(OFFLINE)


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every run as a new process, and fork none")


@pytest.fixture(scope="session", autouse=True)
def _warm_starts(request):
    if not request.config.getoption("cold"):
        Job.forks = Client(PYTHON, clean_environment(), ROOT)
        request.addfinalizer(Job.forks.close)


@pytest.fixture(autouse=True)
def _cold_starts(request, monkeypatch):
    if request.node.get_closest_marker("cold"):
        monkeypatch.setattr(Job, "forks", None)


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.close()


@pytest.fixture
def gcs(job):
    """The storage fake, with the bucket `landing`. The job's environment points at it."""
    with FakeStorage() as storage:
        job.env |= storage.env
        yield storage


@pytest.fixture(scope="session")
def emulator_port():
    with emulator() as port:
        yield port


@pytest.fixture
def bigquery(job, emulator_port):
    """A new dataset on the BigQuery emulator. The job's environment points at it."""
    with BigQuery(emulator_port, job.folder) as proxy:
        job.env |= proxy.env
        yield proxy
