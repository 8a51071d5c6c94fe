# Builds what a pull request changes, beside production, and prints the summary in the build's log.
# The scripts get substitutions through `env`, so a $ in them is the shell's.
substitutions:
  _NAME: dbt-runner
  # A pull request trigger sets this.
  _PR_NUMBER: ""
  # Production's variables, written as a URL's query. It is Terraform's output pull_request_env.
  _ENV: ""
  # Secret Manager secrets: the token for private dbt packages, and NAME=VALUE lines for the project. Blank means none.
  _GIT_TOKEN_SECRET: ""
  _ENV_SECRET: ""
  _DOCKERFILE: Dockerfile
  # true drops the pull request's datasets.
  _CLEAN: "false"

serviceAccount: projects/${PROJECT_ID}/serviceAccounts/${_NAME}-ci@${PROJECT_ID}.iam.gserviceaccount.com
timeout: 7200s
logsBucket: gs://${PROJECT_ID}-${_NAME}-ci/logs
options:
  logging: GCS_ONLY
  # Not in /workspace, all of which goes into the image.
  volumes:
    - name: handover
      path: /handover

steps:
  - id: secrets
    name: gcr.io/google.com/cloudsdktool/cloud-sdk:slim
    env:
      - PROJECT=${PROJECT_ID}
      - GIT_TOKEN_SECRET=${_GIT_TOKEN_SECRET}
      - ENV_SECRET=${_ENV_SECRET}
    script: |
      #!/usr/bin/env bash
      set -euo pipefail
      fetch() {
        [[ -z $1 ]] || gcloud secrets versions access latest --secret "$1" --project "$PROJECT" --out-file "$2"
      }
      touch /handover/secrets
      fetch "${GIT_TOKEN_SECRET:-}" /handover/git_token
      fetch "${ENV_SECRET:-}" /handover/secrets

  - id: dbt
    name: gcr.io/cloud-builders/docker
    env:
      - GOOGLE_CLOUD_PROJECT=${PROJECT_ID}
      - PR=${_PR_NUMBER}
      - JOB_ENV=${_ENV}
      - DOCKERFILE=${_DOCKERFILE}
      - CLEAN=${_CLEAN}
    script: |
      #!/usr/bin/env bash
      set -euo pipefail
      if [[ -z ${PR:-} || -z ${JOB_ENV:-} ]]; then
        echo "Set _PR_NUMBER to the pull request's number, and _ENV to Terraform's output pull_request_env." >&2
        exit 2
      fi
      case ${CLEAN,,} in
        false) work=(--summary /tmp/summary.md) ;;
        true) work=(--clean) ;;
        *) echo "_CLEAN is '$CLEAN'. Use true or false." >&2; exit 2 ;;
      esac
      secret=()
      if [[ -e /handover/git_token ]]; then
        secret=(--secret "id=git_token,src=/handover/git_token")
      fi
      docker buildx build --progress plain --file "$DOCKERFILE" --build-arg "JOB_ENV=$JOB_ENV" "${secret[@]}" \
        --tag dbt-pull-request --load .

      # On Cloud Build's own network, the container acts as the build's account.
      status=0
      docker run --name dbt-pull-request --network cloudbuild --env-file /handover/secrets \
        --env JOB_ENV --env GOOGLE_CLOUD_PROJECT --env DBT_RUNNER_LOG_FORMAT=text --entrypoint python dbt-pull-request \
        /app/cloudrun/image/steps.py run ci --pr "$PR" "${work[@]}" || status=$?
      # A clean-up has no summary, and nor has a check that a later push superseded.
      if docker cp dbt-pull-request:/tmp/summary.md /handover/summary.md 2> /dev/null; then
        cat /handover/summary.md
      fi
      exit "$status"
