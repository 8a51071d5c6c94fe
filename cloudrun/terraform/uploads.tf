# Start on upload. Eventarc can neither filter by object name nor start a job, so a workflow does both.

locals {
  # Any of a job's triggers may be the last to come, so each of them starts it.
  upload_triggers = {
    for label, trigger in local.triggers : label => trigger
    if try(tobool(coalesce(local.jobs[trigger.job].on_upload, contains(local.fed_jobs, trigger.job))), false)
  }
  upload_jobs    = toset([for trigger in local.upload_triggers : trigger.job])
  upload_buckets = toset([for trigger in local.upload_triggers : trigger.bucket])
  any_uploads    = length(local.upload_jobs) > 0
}

resource "google_workflows_workflow" "upload" {
  count = local.any_uploads ? 1 : 0

  project             = var.project
  region              = var.region
  name                = "${var.name}-upload"
  labels              = local.labels
  service_account     = google_service_account.invoke.email
  deletion_protection = false

  # A pattern has its $ and { escaped, so Workflows cannot take a trigger's name for an expression.
  source_contents = templatefile("${path.module}/upload.yaml.tftpl", {
    routes = [
      for label, trigger in local.upload_triggers : { pattern = local.patterns[label].regex, url = local.run_urls[trigger.job] }
    ]
  })

  depends_on = [google_cloud_run_v2_job_iam_member.invoke, time_sleep.grants]
}

# Neither role can be granted on less than the project.
resource "google_project_iam_member" "invoke" {
  for_each = toset(local.any_uploads ? ["roles/eventarc.eventReceiver", "roles/workflows.invoker"] : [])

  project = var.project
  role    = each.key
  member  = google_service_account.invoke.member
}

# Pub/Sub delivers each event as this account. Where it was enabled by April 2021, its agent has no role that allows it.
resource "google_service_account_iam_member" "pubsub" {
  count = local.any_uploads ? 1 : 0

  service_account_id = "projects/${var.project}/serviceAccounts/${google_service_account.invoke.email}"
  role               = "roles/iam.serviceAccountTokenCreator"
  member             = local.agent_members["pubsub"]

  depends_on = [time_sleep.accounts]
}

data "google_storage_bucket" "existing" {
  for_each = setintersection(local.upload_buckets, var.existing_buckets)

  project = var.project
  name    = each.key

  lifecycle {
    postcondition {
      condition     = tostring(self.project_number) == data.google_project.this[0].number
      error_message = "gs://${each.key} is not in ${var.project}, and Eventarc reports uploads only within a project. Use a bucket of this project, or give the job a schedule and on_upload = false."
    }
  }

  depends_on = [google_project_service.api]
}

resource "google_eventarc_trigger" "upload" {
  for_each = local.upload_buckets

  project = var.project
  # A bucket's name can be too long for a trigger's, or have dots.
  name            = "${var.name}-${substr(sha256(each.key), 0, 8)}"
  location        = lower(contains(var.existing_buckets, each.key) ? data.google_storage_bucket.existing[each.key].location : var.location)
  labels          = local.labels
  service_account = google_service_account.invoke.email

  matching_criteria {
    attribute = "type"
    value     = "google.cloud.storage.object.v1.finalized"
  }

  matching_criteria {
    attribute = "bucket"
    value     = each.key
  }

  destination {
    workflow = "projects/${var.project}/locations/${var.region}/workflows/${google_workflows_workflow.upload[0].name}"
  }

  depends_on = [google_storage_bucket.data, time_sleep.grants]
}
