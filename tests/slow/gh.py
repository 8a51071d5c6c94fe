"""`gh api`, for one pull request that is kept in the file that PULL_REQUEST names."""

import json
import os
import sys
from pathlib import Path

from tests.slow.docker import values

BOT = "github-actions[bot]"


def main(call):
    file = Path(os.environ["PULL_REQUEST"])
    state = json.loads(file.read_text())
    (path,) = (word.removeprefix("repos/acme/shop/") for word in call if word.startswith("repos/"))
    bodies = [Path(field.removeprefix("body=@")).read_text() for field in values(call, "--field")]
    match [*values(call, "--method"), *path.split("/")]:
        case ["pulls", "7"]:
            print(json.dumps({"head": {"sha": state["head"]}}))
        case ["issues", "7", "comments"]:
            pages = [[comment] for comment in state["comments"]] or [[]]
            print(*map(json.dumps, pages if "--paginate" in call else pages[:1]), sep="")
        case ["POST", "issues", "7", "comments"]:
            state["comments"].append({"id": len(state["comments"]), "user": {"login": BOT}, "body": bodies[0]})
        case ["PATCH", "issues", "comments", number]:
            state["comments"][int(number)]["body"] = bodies[0]
        case _:
            sys.exit(f"Not found: {call}")
    file.write_text(json.dumps(state))


if __name__ == "__main__":
    main(sys.argv[1:])
