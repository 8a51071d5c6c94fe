"""Runs the steps of a cloudbuild.yaml as Cloud Build would, with the real gcloud and a stand-in for docker."""

import json
import string
import subprocess

import yaml

from tests.rig.bigquery import PROJECT
from tests.slow.tools import stand_in


class CloudBuild:
    """With `image`, docker really builds and runs, under that name. `failing` names a docker command that fails."""

    def __init__(self, workspace, google, folder, image="", failing="", config="cloudbuild.yaml"):
        self._config = workspace / config
        self._workspace = workspace
        self._volume = folder / "volume"
        self._volume.mkdir()
        self._calls = folder / "docker-calls"
        self._calls.touch()
        docker = stand_in("docker", folder)
        self.env = google.env | {"CALLS": str(self._calls), "LOCAL_IMAGE": image, "FAILING": failing}
        self.env["PATH"] = f"{docker.parent}:{self.env['PATH']}"

    @property
    def docker_calls(self):
        return [json.loads(line) for line in self._calls.read_text().splitlines()]

    def run(self, **substitutions):
        """Whether every step passed. What they printed is in `log`."""
        config = yaml.safe_load(self._config.read_bytes())
        assert set(substitutions) <= set(config["substitutions"])
        # Only those that a manual submit and a repository trigger both have.
        values = config["substitutions"] | substitutions | {"PROJECT_ID": PROJECT, "BUILD_ID": "build-1"}
        (volume,) = config["options"]["volumes"]
        self.log = ""
        for step in config["steps"]:
            env = dict(string.Template(entry).substitute(values).split("=", 1) for entry in step["env"])
            script = self._volume.with_name("script")
            script.write_text(step["script"].replace(volume["path"], str(self._volume)))
            script.chmod(0o755)
            done = subprocess.run(
                script,
                cwd=self._workspace,
                env=self.env | env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            self.log += done.stdout + done.stderr
            if done.returncode:
                return False
        return True
