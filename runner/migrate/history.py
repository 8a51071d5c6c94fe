"""Version 0.1 named an entry of the history by its run alone, with no key for its job."""

import re

_MADE_UP_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")


def cloud_run_job_of(run_id: str) -> str | None:
    """Cloud Run names an execution after its job. Anywhere else, the runner made the id up."""
    return None if _MADE_UP_ID.fullmatch(run_id) else run_id.rpartition("-")[0]
