locals {
  build_env = merge(var.env, length(var.vars) > 0 ? { DBT_VARS = jsonencode(var.vars) } : {})
  # In a repository that builds other things too, init puts the build's files in cloudrun/.
  build_config = fileexists("${path.module}/../cloudbuild.yaml") ? "cloudrun/cloudbuild.yaml" : "cloudbuild.yaml"
  build_ignore = fileexists("${path.module}/../.gcloudignore") ? "cloudrun/.gcloudignore" : ".gcloudignore"

  substitutions = merge(
    { _NAME = var.name, _REGION = var.region, _DATASET = var.dataset, _LOCATION = var.location },
    { for secret in compact([var.git_token_secret]) : "_GIT_TOKEN_SECRET" => secret },
    length(local.build_env) == 0 ? {} : {
      _ENV = join("&", [for name, value in local.build_env : "${urlencode(name)}=${urlencode(value)}" if value != null])
    },
  )
  # A promotion installs no packages.
  promotion = { for name, value in local.substitutions : name => value if name != "_GIT_TOKEN_SECRET" }
  submit = join(" ", [
    "gcloud builds submit --project ${var.project} --service-account projects/${var.project}/serviceAccounts/${google_service_account.build.email}",
    "--config ${local.build_config}",
  ])
}

output "build_command" {
  description = "Builds the image and moves the jobs to it. Run it in the repository's root, in bash or PowerShell."
  value = join(" ", [
    local.submit,
    "--ignore-file ${local.build_ignore} --gcs-source-staging-dir gs://${google_storage_bucket.builds.name}/source",
    "--substitutions \"${join(",", [for name, value in local.substitutions : "${name}=${value}"])}\"",
  ])
}

output "promote_command" {
  description = "Moves the jobs to the image of promote_from whose digest is in the shell's variable DIGEST."
  value = var.promote_from == null ? null : join(" ", [
    "${local.submit} --no-source",
    "--substitutions \"${join(",", [for name, value in local.promotion : "${name}=${value}"])},_PROMOTE=${var.promote_from}@$DIGEST\"",
  ])
}

output "image" {
  description = "Where the builds push the image, for another deployment's promote_from."
  value       = "${var.region}-docker.pkg.dev/${var.project}/${google_artifact_registry_repository.images.repository_id}/dbt"
}

output "github_commands" {
  description = "Connects the GitHub repository to the account for pull requests. Run them again when env or vars change."
  value = !local.ci_on_github ? null : join("\n", flatten([
    for provider in google_iam_workload_identity_pool_provider.github : [
      "gh variable set DBT_CI_ENV --body \"${local.ci_env}\"",
      "gh variable set DBT_CI_ACCOUNT --body ${google_service_account.ci[0].email}",
      # Last, since it turns the workflow on.
      "gh variable set DBT_CI_PROVIDER --body ${provider.name}",
    ]
  ]))
}

output "pull_request_env" {
  description = "The variables that a pull request's check runs with, as a URL's query."
  value       = local.has_ci ? local.ci_env : null
}

output "doctor_commands" {
  description = "Checks each job's settings and permissions, as the job itself."
  value = {
    for key, job in google_cloud_run_v2_job.job :
    key => "gcloud run jobs execute ${job.name} --project ${var.project} --region ${var.region} --args doctor --wait"
  }
}

output "owner_commands" {
  description = "Grants on data that is not yours to administer. Send each command to the data's owner."
  value       = join("\n", local.owner_commands)
}

output "default_connection_sql" {
  description = "With the lakehouse, an administrator runs this once, since dbt can only use the default connection."
  value = one([
    for connection in google_bigquery_connection.lakehouse : format(
      "ALTER PROJECT `%s` SET OPTIONS (`region-%s.default_cloud_resource_connection_id` = '%s')",
      var.project, lower(var.location), connection.connection_id,
    )
  ])
}

output "jobs" {
  description = "Each Cloud Run job's name."
  value       = { for key, job in google_cloud_run_v2_job.job : key => job.name }
}

output "overdue_after" {
  description = "How long each job may go without a success before an alert."
  value       = local.overdue_after
}

output "run_account" {
  description = "The jobs' service account, for grants of your own."
  value       = google_service_account.run.email
}

output "store" {
  description = "The jobs' DBT_RUNNER_STORE."
  value       = "gs://${google_storage_bucket.store.name}/"
}
