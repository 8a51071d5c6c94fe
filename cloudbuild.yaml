# Builds the image, checks it, pushes it, and moves every job labelled dbt-runner=_NAME to its digest.
# The scripts get substitutions through `env`, so a $ in them is the shell's.
substitutions:
  _NAME: dbt-runner
  _REGION: us-central1
  # The jobs' own values, so that their first run can use the parse cache in the image.
  _DATASET: analytics
  _LOCATION: US
  _VARS: ""
  # Other variables that the project reads, written as a URL's query: REGION=north&DAYS=3. Never a secret.
  _ENV: ""
  # The Secret Manager secret with the token for private dbt packages. Blank means none.
  _GIT_TOKEN_SECRET: ""
  _DOCKERFILE: Dockerfile
  # Another deployment's image, as NAME@sha256:DIGEST, to take in place of a build.
  _PROMOTE: ""
  # false stops after the push.
  _DEPLOY: "true"

serviceAccount: projects/${PROJECT_ID}/serviceAccounts/${_NAME}-build@${PROJECT_ID}.iam.gserviceaccount.com
timeout: 1800s
# gcloud shows a build's log in the terminal only when it is kept in a bucket.
logsBucket: gs://${PROJECT_ID}-${_NAME}-builds/logs
options:
  logging: GCS_ONLY
  # Not in /workspace, all of which goes into the image.
  volumes:
    - name: handover
      path: /handover

steps:
  - id: token
    name: gcr.io/google.com/cloudsdktool/cloud-sdk:slim
    env:
      - PROJECT=${PROJECT_ID}
      - SECRET=${_GIT_TOKEN_SECRET}
    script: |
      #!/usr/bin/env bash
      set -euo pipefail
      if [[ -n ${SECRET:-} ]]; then
        gcloud secrets versions access latest --secret "$SECRET" --project "$PROJECT" --out-file /handover/git_token
      fi

  - id: image
    name: gcr.io/cloud-builders/docker
    env:
      - IMAGE=${_REGION}-docker.pkg.dev/${PROJECT_ID}/${_NAME}/dbt
      - TAG=${BUILD_ID}
      - DOCKERFILE=${_DOCKERFILE}
      - PROMOTE=${_PROMOTE}
      - DBT_BIGQUERY_PROJECT=${PROJECT_ID}
      - DBT_BIGQUERY_DATASET=${_DATASET}
      - DBT_BIGQUERY_LOCATION=${_LOCATION}
      - DBT_VARS=${_VARS}
      - JOB_ENV=${_ENV}
    script: |
      #!/usr/bin/env bash
      set -euo pipefail
      build=() check=()
      for name in DBT_BIGQUERY_PROJECT DBT_BIGQUERY_DATASET DBT_BIGQUERY_LOCATION DBT_VARS JOB_ENV; do
        build+=(--build-arg "$name=${!name:-}")
        check+=(--env "$name=${!name:-}")
      done
      if [[ -e /handover/git_token ]]; then
        build+=(--secret id=git_token,src=/handover/git_token)
      fi

      if [[ ${PROMOTE:-} =~ @sha256:[0-9a-f]{64}$ ]]; then
        # A copy, since the other deployment's clean-up does not know which images these jobs run.
        docker pull "$PROMOTE"
        docker tag "$PROMOTE" "$IMAGE:$TAG"
        docker tag "$PROMOTE" "$IMAGE:latest"
      elif [[ -n ${PROMOTE:-} ]]; then
        echo "_PROMOTE is '$PROMOTE', which does not end in a digest. Write it as NAME@sha256:DIGEST." >&2
        exit 1
      else
        # The packages are installed in earlier stages. Only mode=max caches those, and it needs a builder of its own.
        # That builder does not know Cloud Build's mirror of Docker Hub, and Docker Hub limits anonymous pulls.
        printf '%s\n' '[registry."docker.io"]' 'mirrors = ["mirror.gcr.io"]' > /handover/buildkitd.toml
        docker buildx create --name dbt-runner --driver docker-container --config /handover/buildkitd.toml
        docker buildx build --builder dbt-runner --progress plain --file "$DOCKERFILE" "${build[@]}" \
          --cache-from "type=registry,ref=$IMAGE-cache:latest" \
          --cache-to "type=registry,ref=$IMAGE-cache:latest,mode=max,ignore-error=true" \
          --tag "$IMAGE:$TAG" --tag "$IMAGE:latest" --load .
      fi

      # `dbt-runner plan`, with a stand-in for each variable that only the jobs have.
      docker run --rm "${check[@]}" --entrypoint python "$IMAGE:$TAG" /app/cloudrun/image/steps.py plan

      docker push "$IMAGE:$TAG"
      docker push "$IMAGE:latest"
      docker image inspect --format '{{range .RepoDigests}}{{println .}}{{end}}' "$IMAGE:$TAG" > /handover/digests
      grep -F -m 1 "$IMAGE@" /handover/digests > /handover/digest

  - id: jobs
    name: gcr.io/google.com/cloudsdktool/cloud-sdk:slim
    env:
      - PROJECT=${PROJECT_ID}
      - REGION=${_REGION}
      - NAME=${_NAME}
      - DEPLOY=${_DEPLOY}
    script: |
      #!/usr/bin/env bash
      set -euo pipefail
      image=$(< /handover/digest)
      echo "Pushed $image"
      touch /handover/moved /handover/left
      case ${DEPLOY,,} in
        true) ;;
        false) exit 0 ;;
        *) echo "_DEPLOY is '$DEPLOY', so no job was moved. Use true or false." >&2; exit 1 ;;
      esac

      place=(--project "$PROJECT" --region "$REGION")
      # Anchored, since a filter's = can match part of a value.
      jobs=$(gcloud run jobs list "${place[@]}" --filter "metadata.labels.dbt-runner~^$NAME\$" \
        --format 'value(metadata.name)')
      if [[ -z $jobs ]]; then
        echo "No job in $PROJECT, $REGION has the label dbt-runner=$NAME, so nothing runs this image." \
          "Create the jobs first, correct _NAME or _REGION, or set _DEPLOY=false." >&2
        exit 1
      fi

      for job in $jobs; do
        if gcloud run jobs update "$job" "${place[@]}" --image "$image" --quiet; then
          echo "$job" >> /handover/moved
        else
          echo "$job" >> /handover/left
        fi
      done

  # The repository's clean-up spares these tags. Each job has its own, since one that was not moved needs its old image.
  - id: tags
    name: gcr.io/cloud-builders/docker
    env:
      - IMAGE=${_REGION}-docker.pkg.dev/${PROJECT_ID}/${_NAME}/dbt
      - TAG=${BUILD_ID}
    script: |
      #!/usr/bin/env bash
      set -euo pipefail
      for job in $(< /handover/moved); do
        docker tag "$IMAGE:$TAG" "$IMAGE:deployed-$job"
        docker push "$IMAGE:deployed-$job"
      done
      if [[ -s /handover/left ]]; then
        echo "Could not move these jobs to the new image:" $(< /handover/left) >&2
        exit 1
      fi
