"""The names of variables and files that both processes know."""

import re

SECRET_PREFIX = "DBT_ENV_SECRET"
TRIGGERS_VARIABLE = "DBT_RUN_TRIGGERS"
WINDOW_VARIABLES = tuple(f"DBT_{each}EVENT_TIME_{end}" for each in ("", "ENGINE_") for end in ("START", "END"))
ONE_OFF_VARIABLE = re.compile(r"DBT_(ENGINE_)?(FULL_REFRESH|EVENT_TIME_)")
# These differ between attempts at one request.
PER_RUN_VARIABLES = frozenset(
    {TRIGGERS_VARIABLE, "CLOUD_RUN_EXECUTION", "CLOUD_RUN_TASK_ATTEMPT", "CLOUD_RUN_TASK_INDEX", "HOSTNAME"}
)
PREPARED_FOLDER = ".dbt-runner-prepared"
# In that folder: the variables that the image sets, as `env -0` prints them.
IMAGE_VARIABLES = "image.env"
CACHE_FILE = "partial_parse.msgpack"
ARTIFACTS = ("manifest.json", "run_results.json")
SOURCES_FILE = "sources.json"
DOCS_FILES = ("index.html", "manifest.json", "catalog.json")
