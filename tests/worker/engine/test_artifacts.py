import json

from runner.worker.engine.dbt_core.commands import write_manifest
from tests.rig.shop import copy_shop
from tests.worker.in_process import build_all, plan_of, with_parsed


def test_the_manifest_is_the_one_that_dbt_writes(job):
    def use(build):
        build_all(build, plan_of(job, build.project, DBT_SELECT="revenue report"))
        write_manifest(build.task.manifest, job.folder / "ours.json")
        build.task.manifest.write(str(job.folder / "dbt.json"))

    with_parsed(copy_shop(job), use)
    ours, theirs = (json.loads((job.folder / name).read_text()) for name in ("ours.json", "dbt.json"))
    assert "eph_orders" in ours["nodes"]["model.shop.orders"]["compiled_code"]
    assert ours == theirs
