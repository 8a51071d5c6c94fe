"""What only a store in a local folder does."""

import subprocess

from runner.store.local import LocalFolder
from runner.store.location import Location


def test_a_new_store_ignores_itself_in_git_and_a_folder_of_yours_does_not(tmp_path):
    (tmp_path / "yours").mkdir()
    stores = [LocalFolder(Location(None, f"{tmp_path}/{name}/")) for name in ("new/store", "yours")]
    for store in stores:
        store.write("runs/a.json", b"{}", None)

    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    seen = subprocess.check_output(["git", "-C", tmp_path, "ls-files", "--others", "--exclude-standard"], text=True)
    assert "yours/runs/a.json" in seen and "new/" not in seen
    assert [entry.name for entry in stores[0].page("", None, 1000, True).entries] == ["runs/a.json"]
