locals {
  labels        = { dbt-runner = var.name }
  store_bucket  = "${var.project}-${var.name}-store"
  builds_bucket = "${var.project}-${var.name}-builds"

  trigger_buckets   = toset([for trigger in local.triggers : trigger.bucket])
  lakehouse_buckets = toset(compact([var.lakehouse_bucket]))
  data_buckets      = setunion(local.trigger_buckets, local.lakehouse_buckets)
}

resource "google_storage_bucket" "store" {
  project                     = var.project
  name                        = local.store_bucket
  location                    = var.region
  labels                      = local.labels
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"

  # Each renewal of the lock would leave a soft-deleted copy.
  soft_delete_policy {
    retention_duration_seconds = 0
  }

  lifecycle_rule {
    action {
      type = "Delete"
    }
    condition {
      age = var.keep_runs_days
      # Nothing else may expire. However old they are, a later run relies on ledger/ and triggers/, and on
      # batches/ and baselines/ in a store from version 0.1. The overview and docs/ stay too.
      matches_prefix = ["runs/", "history/", "requests/", "cache/", "waiting/"]
    }
  }

  depends_on = [google_project_service.api]
}

resource "google_storage_bucket" "data" {
  for_each = setsubtract(local.data_buckets, var.existing_buckets)

  project                     = var.project
  name                        = each.key
  location                    = upper(var.location)
  labels                      = local.labels
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"

  depends_on = [google_project_service.api]
}
