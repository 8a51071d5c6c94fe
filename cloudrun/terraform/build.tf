# What cloudbuild.yaml needs. It works these names out from _NAME and _REGION.

resource "google_artifact_registry_repository" "images" {
  project       = var.project
  location      = var.region
  repository_id = var.name
  format        = "DOCKER"
  labels        = local.labels

  cleanup_policies {
    id     = "delete-old"
    action = "DELETE"
    condition {
      older_than = "${30 * 86400}s"
    }
  }

  # The build tags the image that each job runs as deployed-JOB.
  cleanup_policies {
    id     = "keep-deployed"
    action = "KEEP"
    condition {
      tag_state    = "TAGGED"
      tag_prefixes = ["deployed-", "latest"]
    }
  }

  cleanup_policies {
    id     = "keep-newest"
    action = "KEEP"
    most_recent_versions {
      keep_count = 20
    }
  }

  depends_on = [google_project_service.api]
}

resource "google_storage_bucket" "builds" {
  project                     = var.project
  name                        = local.builds_bucket
  location                    = var.region
  labels                      = local.labels
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"
  force_destroy               = true

  lifecycle_rule {
    action {
      type = "Delete"
    }
    condition {
      age = 7
    }
  }

  depends_on = [google_project_service.api]
}

resource "google_service_account" "build" {
  project      = var.project
  account_id   = "${var.name}-build"
  display_name = "${var.name}: builds and deploys the image"

  depends_on = [google_project_service.api]
}

# Listing jobs can only be granted on the project.
resource "google_project_iam_member" "build" {
  for_each = toset(["roles/run.viewer"])

  project = var.project
  role    = each.key
  member  = google_service_account.build.member
}

# Cloud Build asks for this role on the bucket that takes its log.
resource "google_storage_bucket_iam_member" "build" {
  bucket = google_storage_bucket.builds.name
  role   = "roles/storage.admin"
  member = google_service_account.build.member
}

resource "google_artifact_registry_repository_iam_member" "build" {
  project    = var.project
  location   = var.region
  repository = google_artifact_registry_repository.images.repository_id
  role       = "roles/artifactregistry.writer"
  member     = google_service_account.build.member
}

resource "google_artifact_registry_repository_iam_member" "promote" {
  for_each = toset(compact([var.promote_from]))

  project    = split("/", each.key)[1]
  location   = trimsuffix(split("/", each.key)[0], "-docker.pkg.dev")
  repository = split("/", each.key)[2]
  role       = "roles/artifactregistry.reader"
  member     = google_service_account.build.member
}

resource "google_cloud_run_v2_job_iam_member" "build" {
  for_each = local.jobs

  project  = var.project
  location = var.region
  name     = google_cloud_run_v2_job.job[each.key].name
  role     = "roles/run.developer"
  member   = google_service_account.build.member
}

# Updating a job counts as acting as its account.
resource "google_service_account_iam_member" "build" {
  service_account_id = "projects/${var.project}/serviceAccounts/${google_service_account.run.email}"
  role               = "roles/iam.serviceAccountUser"
  member             = google_service_account.build.member
}

resource "google_secret_manager_secret_iam_member" "build" {
  for_each = toset(compact([var.git_token_secret]))

  project   = var.project
  secret_id = each.key
  role      = "roles/secretmanager.secretAccessor"
  member    = google_service_account.build.member
}
