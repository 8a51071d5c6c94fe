# Lets one GitHub repository's pull request workflows act as the account for pull requests, with no key.

locals {
  ci_on_github = can(regex("^[1-9][0-9]*$", local.ci.github_repository_id))
}

resource "google_project_service" "github" {
  for_each = toset(local.ci_on_github ? ["iamcredentials", "sts"] : [])

  project            = var.project
  service            = "${each.key}.googleapis.com"
  disable_on_destroy = false

  depends_on = [terraform_data.checks]
}

# A deleted pool's id is taken for 30 days.
resource "time_static" "github" {
  count = local.ci_on_github ? 1 : 0
}

resource "google_iam_workload_identity_pool" "github" {
  count = local.ci_on_github ? 1 : 0

  project                   = var.project
  workload_identity_pool_id = format("dbt-%s-%d", substr(sha256(var.name), 0, 8), time_static.github[0].unix)
  display_name              = "${var.name} ci"

  depends_on = [google_project_service.api, google_project_service.github]
}

resource "google_iam_workload_identity_pool_provider" "github" {
  count = local.ci_on_github ? 1 : 0

  project                            = var.project
  workload_identity_pool_id          = google_iam_workload_identity_pool.github[0].workload_identity_pool_id
  workload_identity_pool_provider_id = "github"

  # GitHub signs tokens for every repository. A fork gets none for this event, but it can for pull_request_target.
  attribute_condition = "assertion.repository_id == '${local.ci.github_repository_id}' && assertion.event_name == 'pull_request'"
  attribute_mapping = {
    # Audit logs then name the workflow's run.
    "google.subject"          = "assertion.run_id"
    "attribute.repository_id" = "assertion.repository_id"
  }

  oidc {
    issuer_uri = "https://token.actions.githubusercontent.com"
  }
}

resource "google_service_account_iam_member" "github" {
  count = local.ci_on_github ? 1 : 0

  service_account_id = "projects/${var.project}/serviceAccounts/${google_service_account.ci[0].email}"
  role               = "roles/iam.workloadIdentityUser"
  member = join("/", [
    "principalSet://iam.googleapis.com/${google_iam_workload_identity_pool.github[0].name}",
    "attribute.repository_id/${local.ci.github_repository_id}",
  ])
}
