ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/venv/bin:$PATH \
    DO_NOT_TRACK=1 \
    DBT_SEND_ANONYMOUS_USAGE_STATS=false


# git and pip stay in the build stages.
FROM base AS tools
RUN command -v git || (apt-get update && apt-get install -y --no-install-recommends git \
    && rm -rf /var/lib/apt/lists/*)
RUN python3 -m venv /opt/installer && python3 -m venv --without-pip /opt/venv
COPY cloudrun/image /opt/image


FROM tools AS packages
# 1.10, 1.11 or 1.12
ARG DBT_VERSION=1.12
# bigquery or duckdb
ARG DBT_ADAPTER=bigquery
RUN python /opt/image/steps.py packages "$DBT_VERSION" "$DBT_ADAPTER"


FROM packages AS project
# These three are folders of the build context. The first holds the runner's wheel, or its source.
ARG RUNNER_SOURCE=runner
ARG PROJECT_DIR=dbt_project
ARG PROFILES_DIR=cloudrun
COPY ${RUNNER_SOURCE} /opt/runner/runner
# The whole context, since a project can reach outside its folder, as local packages do.
COPY . /app
ARG DBT_ADAPTER=bigquery
# auto, true or false
ARG PYTHON_MODELS=auto
# Give these the job's values and its very first run can use the parse cache. They are not set in the image.
ARG DBT_BIGQUERY_PROJECT=""
ARG DBT_BIGQUERY_DATASET=""
ARG DBT_BIGQUERY_LOCATION=""
ARG DBT_TARGET=""
ARG DBT_VARS=""
# Other variables that the project reads, written as a URL's query: REGION=north&DAYS=3
ARG JOB_ENV=""
RUN --mount=type=secret,id=git_token \
    python /opt/image/steps.py project "$PROJECT_DIR" "$PROFILES_DIR" "$DBT_ADAPTER" "$PYTHON_MODELS"


# A stage of its own, so that editing a model installs nothing again.
FROM packages AS python-models
COPY --from=project /opt/python-models.txt /opt/python-models.txt
RUN python /opt/image/steps.py python-models


FROM base
# The official image has no bytecode for the standard library, and a read-only root cannot keep any.
RUN python3 -c "import compileall, re, sysconfig; compileall.compile_dir(sysconfig.get_path('stdlib'), \
    quiet=1, rx=re.compile('/(test|tests|site-packages|idlelib|lib2to3|tkinter|turtledemo|pydoc_data)/'))" \
    && useradd --uid 10001 --no-create-home --no-log-init --home-dir /tmp dbt
COPY --from=python-models /opt/venv /opt/venv
COPY --from=project /opt/runner /opt/runner
COPY --from=project --chown=10001:10001 /app /app
ARG PROJECT_DIR=dbt_project
ARG PROFILES_DIR=cloudrun
ENV DBT_PROJECT_DIR=/app/${PROJECT_DIR} \
    DBT_PROFILES_DIR=/app/${PROFILES_DIR} \
    DBT_RUNNER_LOG_FORMAT=json
WORKDIR /app/${PROJECT_DIR}
USER 10001:10001
ENTRYPOINT ["dbt-runner"]
CMD ["build"]
# Keep this below every ENV line. By it the runner tells the image's own variables from those of a one-off run.
RUN env -0 | grep -ziv '^[a-z]*_proxy=' > .dbt-runner-prepared/image.env
