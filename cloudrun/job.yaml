# One job, for `gcloud run jobs replace`. Terraform does not use this file. Replace PROJECT_ID and REGION.
apiVersion: run.googleapis.com/v1
kind: Job
metadata:
  name: dbt-runner
  labels:
    # cloudbuild.yaml moves the jobs with this label to each new image.
    dbt-runner: dbt-runner
spec:
  template:
    spec:
      taskCount: 1
      template:
        spec:
          serviceAccountName: dbt-runner-run@PROJECT_ID.iam.gserviceaccount.com
          # A run may wait an hour for the lock before it builds.
          timeoutSeconds: "7200"
          # A retry builds only what the attempt before it left.
          maxRetries: 1
          containers:
            - image: REGION-docker.pkg.dev/PROJECT_ID/dbt-runner/dbt:latest
              resources:
                limits:
                  cpu: "1"
                  memory: 1Gi
              env:
                - name: DBT_BIGQUERY_PROJECT
                  value: PROJECT_ID
                # DBT_RUNNER_DEPLOYED below repeats the dataset.
                - name: DBT_BIGQUERY_DATASET
                  value: analytics
                - name: DBT_BIGQUERY_LOCATION
                  value: US
                # Set even with a trigger, so that a one-off run without the trigger takes the same lock.
                - name: DBT_RUNNER_STORE
                  value: gs://PROJECT_ID-dbt-runner-store/
                # - name: DBT_SELECT
                #   value: tag:hourly
                # The walk upstream stops at these nodes, and builds one only if its table is missing.
                # - name: DBT_RUNNER_UPSTREAM_STOP
                #   value: tag:daily
                # - name: DBT_TARGET
                #   value: cloudrun
                # - name: DBT_VARS
                #   value: '{"days": 3}'
                # - name: DBT_RUNNER_TRIGGER
                #   value: gs://PROJECT_ID-dbt-runner-triggers/ready
                # Repeat the job's selection, target, vars, steps and trigger here. "env" has each variable that says
                # where its tables go, with "" for one that it does not set, and "variables" has each that it sets for
                # any other env_var(), with null for a secret. A run that differs is a one-off run, which leaves
                # the trigger alone. If DBT_VARS comes from a secret, leave "vars" out.
                - name: DBT_RUNNER_DEPLOYED
                  value: >-
                    {"env": {"DBT_BIGQUERY_PROJECT": "PROJECT_ID", "DBT_BIGQUERY_DATASET": "analytics",
                    "DBT_PROFILE": "", "DBT_ENGINE_PROFILE": "", "DBT_PROFILES_DIR": "", "DBT_ENGINE_PROFILES_DIR": "",
                    "DBT_PROJECT_DIR": "", "DBT_ENGINE_PROJECT_DIR": ""},
                    "variables": {"DBT_BIGQUERY_LOCATION": null}, "full_refresh": false,
                    "target": "", "vars": {}}
                  # With all five of the settings above, its last line becomes:
                  #   "select": "tag:hourly", "upstream_stop": "tag:daily", "target": "cloudrun", "vars": {"days": 3},
                  #   "trigger": "gs://PROJECT_ID-dbt-runner-triggers/ready"}
                # - name: DBT_RUNNER_MAX_BYTES_BILLED
                #   value: 500GB
                # - name: DBT_RUNNER_WEBHOOK
                #   valueFrom:
                #     secretKeyRef: {name: dbt-runner-webhook, key: latest}
