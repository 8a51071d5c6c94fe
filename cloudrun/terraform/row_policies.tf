# Lets the jobs see whether a source has row access policies. Google's roles with that permission can also write.

# A deleted role's id cannot be used again for weeks, so a deployment that is made anew needs new ids.
resource "time_static" "row_policies" {
  count = length(local.own_sources) > 0 ? 1 : 0
}

locals {
  role_prefix = replace(var.name, "-", "_")
  # A project's role cannot be granted in another project.
  own_sources = toset([for id, role in local.dataset_roles : id if role == "dataViewer" && startswith(id, "${var.project}.")])
}

# Without it, whatever reads a source that cannot be counted is never reused.
resource "google_project_iam_custom_role" "row_policies" {
  count = length(time_static.row_policies)

  project     = var.project
  role_id     = "${local.role_prefix}_row_policies_${time_static.row_policies[0].unix}"
  title       = "${var.name}: sees whether a table has row access policies"
  permissions = ["bigquery.rowAccessPolicies.list"]

  depends_on = [google_project_service.api]
}

resource "google_bigquery_dataset_access" "row_policies" {
  for_each = local.own_sources

  project       = var.project
  dataset_id    = split(".", each.key)[1]
  role          = google_project_iam_custom_role.row_policies[0].name
  user_by_email = google_service_account.run.email

  depends_on = [google_bigquery_dataset_access.run]
}
