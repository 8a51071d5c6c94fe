"""The docker command, for cloud_build.py. It records each call, and can hand it to buildah or podman."""

import json
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

from tests.slow import images

DIGEST = "sha256:" + "ab" * 32


def values(call, flag):
    return [value for name, value in pairwise(call) if name == flag]


def build(call, image):
    (file,) = values(call, "--file")
    secrets = [Path(secret.removeprefix("id=git_token,src=")) for secret in values(call, "--secret")]
    arguments = dict(argument.split("=", 1) for argument in values(call, "--build-arg"))
    images.build(Path(call[-1]), image, git_token=next(iter(secrets), None), file=file, **arguments)


def run(call, image):
    words = [images.tag_of(image) if "-docker.pkg.dev/" in word else word for word in call[1:]]
    sys.exit(subprocess.run([*images.PODMAN, "run", *images.CONFINED.split(), *words]).returncode)


def copy_summary(target):
    """A check leaves the text in SUMMARY, if there is one."""
    calls = map(json.loads, Path(os.environ["CALLS"]).read_text().splitlines())
    if "SUMMARY" not in os.environ or not any("--summary" in call for call in calls):
        sys.exit("No such container or path")
    Path(target).write_text(os.environ["SUMMARY"])


def main(call):
    with Path(os.environ["CALLS"]).open("a") as calls:
        print(json.dumps(call), file=calls)
    if call[0] == os.environ["FAILING"]:
        sys.exit(1)
    image = os.environ["LOCAL_IMAGE"]
    match call:
        case ["buildx", "build", *_] if image:
            build(call, image)
        case ["run", *_] if image:
            run(call, image)
        case ["image", "inspect", *_, name]:
            print(os.environ.get("PROMOTE", ""), f"{name.rpartition(':')[0]}@{DIGEST}", sep="\n")
        case ["run", *_] if "ci" in call:
            sys.exit(int(os.environ.get("VERDICT", "0")))
        case ["cp", _, target]:
            copy_summary(target)


if __name__ == "__main__":
    main(sys.argv[1:])
