# The account that checks pull requests. Whoever can push a branch can act as it, so it writes nothing of production's.

locals {
  ci_defaults = {
    github_repository_id = null
    cloud_build          = false
    max_bytes_billed     = null
    read_policy_tags     = false
    env                  = {}
    vars                 = {}
  }
  has_ci    = var.pull_requests != null
  ci        = merge(local.ci_defaults, try({ for setting, value in var.pull_requests : setting => value if value != null }, {}))
  ci_bucket = "${var.project}-${var.name}-ci"
  ci_member = one(google_service_account.ci[*].member)

  ci_on_cloud_build = try(tobool(local.ci.cloud_build), false)
  ci_datasets       = toset(local.has_ci ? keys(local.dataset_roles) : [])
  ci_read_buckets   = toset(local.has_ci ? setunion([local.store_bucket], local.external_buckets) : [])
  ci_taxonomy_roles = { for key, grant in local.taxonomy_roles : key => grant if try(tobool(local.ci.read_policy_tags), false) }

  # A check compares with what production built, so it needs the variables that the jobs share.
  ci_vars = try(merge(var.vars, local.ci.vars), {})
  ci_own_env = merge(local.connection_env, {
    DBT_VARS                    = length(local.ci_vars) > 0 ? jsonencode(local.ci_vars) : null
    DBT_RUNNER_STORE            = "gs://${local.ci_bucket}/"
    DBT_RUNNER_PRODUCTION_STORE = "gs://${local.store_bucket}/"
    DBT_RUNNER_MAX_BYTES_BILLED = local.ci.max_bytes_billed
  })
  ci_env = try(join("&", [
    for name, value in merge(var.env, local.ci.env, local.ci_own_env) : "${urlencode(name)}=${urlencode(value)}"
    if value != null && !contains(["DBT_RUNNER_BEFORE", "DBT_RUNNER_AFTER"], name)
  ]), "")

  ci_rules = merge(
    {
      for setting in setsubtract(keys(local.ci), keys(local.ci_defaults)) :
      "${setting} is not a setting. Use ${join(", ", keys(local.ci_defaults))}" => false
    },
    { for setting in ["cloud_build", "read_policy_tags"] : "${setting} must be true or false" => can(tobool(local.ci[setting])) },
    {
      for name in try(keys(local.ci.env), []) : "${name} is a secret or is set by this module, so it cannot be in env" => !(
        contains(keys(local.ci_own_env), replace(name, "DBT_ENGINE_", "DBT_")) || can(regex(local.secret_variable, name))
      )
    },
    {
      "github_repository_id must be the number that `gh api repos/OWNER/NAME --jq .id` prints, since a name can change hands" = (
        local.ci.github_repository_id == null || local.ci_on_github
      )
      "max_bytes_billed must be a size above zero, such as 500GB" = local.ci.max_bytes_billed == null || try(
        regex(local.size, local.ci.max_bytes_billed)[0] > 0, false
      )
      "env must map variable names to strings" = try(alltrue([
        for name in keys(local.ci.env) : can(regex("^[A-Za-z_]\\w*$", name)) && can(tostring(local.ci.env[name]))
      ]), false)
      "vars must be a map" = can(keys(local.ci.vars))
    },
  )
}

resource "google_service_account" "ci" {
  count = local.has_ci ? 1 : 0

  project      = var.project
  account_id   = "${var.name}-ci"
  display_name = "${var.name}: checks pull requests"

  depends_on = [google_project_service.api]
}

# Not a folder of production's store, which a pull request must not be able to write.
resource "google_storage_bucket" "ci" {
  count = local.has_ci ? 1 : 0

  project                     = var.project
  name                        = local.ci_bucket
  location                    = var.region
  labels                      = local.labels
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"
  force_destroy               = true

  soft_delete_policy {
    retention_duration_seconds = 0
  }

  lifecycle_rule {
    action {
      type = "Delete"
    }
    condition {
      age = 30
    }
  }

  depends_on = [google_project_service.api]
}

# Cloud Build asks for storage.admin on the bucket that takes its log.
resource "google_storage_bucket_iam_member" "ci_store" {
  count = local.has_ci ? 1 : 0

  bucket = google_storage_bucket.ci[0].name
  role   = local.ci_on_cloud_build ? "roles/storage.admin" : "roles/storage.objectUser"
  member = local.ci_member
}

resource "google_project_iam_member" "ci_queries" {
  count = local.has_ci ? 1 : 0

  project = var.project
  role    = "roles/bigquery.jobUser"
  member  = local.ci_member
}

resource "time_static" "ci" {
  count = local.has_ci ? 1 : 0
}

# BigQuery makes a dataset's creator its owner. bigquery.user would also show every dataset of the project.
resource "google_project_iam_custom_role" "ci" {
  count = local.has_ci ? 1 : 0

  project     = var.project
  role_id     = "${local.role_prefix}_ci_${time_static.ci[0].unix}"
  title       = "${var.name}: creates datasets for pull requests"
  permissions = ["bigquery.datasets.create", "bigquery.jobs.list"]

  depends_on = [google_project_service.api]
}

resource "google_project_iam_member" "ci_datasets" {
  count = local.has_ci ? 1 : 0

  project = var.project
  role    = google_project_iam_custom_role.ci[0].name
  member  = local.ci_member
}

resource "google_bigquery_dataset_access" "ci" {
  for_each = setsubtract(local.ci_datasets, local.left_to_owners)

  project       = split(".", each.key)[0]
  dataset_id    = split(".", each.key)[1]
  role          = "roles/bigquery.dataViewer"
  user_by_email = google_service_account.ci[0].email

  # Each grant rewrites the dataset's whole list.
  depends_on = [google_bigquery_dataset_access.run, google_bigquery_dataset_access.row_policies]
}

resource "google_storage_bucket_iam_member" "ci_reads" {
  for_each = toset([for bucket in local.ci_read_buckets : bucket if !contains(local.left_to_owners, "gs://${bucket}")])

  bucket = each.key
  role   = "roles/storage.objectViewer"
  member = local.ci_member

  depends_on = [google_storage_bucket.store, google_storage_bucket.data]
}

resource "google_data_catalog_taxonomy_iam_member" "ci" {
  for_each = { for key, grant in local.ci_taxonomy_roles : key => grant if !contains(local.left_to_owners, grant.taxonomy) }

  taxonomy = each.value.taxonomy
  role     = each.value.role
  member   = local.ci_member
}
