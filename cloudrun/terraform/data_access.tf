# The jobs' access to datasets, buckets and policy tags. Granting needs an administrator of each, so the module grants
# only what is known to be yours, and gives the commands for the rest.

locals {
  full_ids = { for id in setunion(var.source_datasets, local.written_datasets) : id => strcontains(id, ".") ? id : "${var.project}.${id}" }
  dataset_roles = merge(
    { for id in toset([for id in var.source_datasets : local.full_ids[id]]) : id => "dataViewer" },
    # dataEditor could not apply dbt's grants or policy tags, or create an Iceberg table.
    { for id in toset([for id in local.written_datasets : local.full_ids[id]]) : id => "dataOwner" },
  )
  bucket_roles = merge(
    { for bucket in local.external_buckets : bucket => "objectViewer" },
    # This also lets a job write the next one's marker.
    { for bucket in local.trigger_buckets : bucket => "objectUser" },
    { (local.store_bucket) = "objectUser" },
  )
  # One role sets a tag on a column, and the other lets tests and later models read that column.
  taxonomy_roles = {
    for pair in setproduct(var.policy_taxonomies, ["viewer", "categoryFineGrainedReader"]) :
    join(" ", pair) => { taxonomy = pair[0], role = "roles/datacatalog.${pair[1]}" }
  }

  external_buckets = toset([for uri in local.external_files : split("/", uri)[2]])
  elsewhere = setunion(
    [for id in keys(local.dataset_roles) : id if !startswith(id, "${var.project}.")],
    formatlist("gs://%s", setsubtract(local.external_buckets, setunion(local.data_buckets, [local.store_bucket]))),
    [for taxonomy in var.policy_taxonomies : taxonomy if split("/", taxonomy)[1] != var.project],
  )
  left_to_owners = setsubtract(local.elsewhere, var.administered)

  readers = [
    {
      member     = google_service_account.run.member
      datasets   = local.dataset_roles
      buckets    = local.bucket_roles
      taxonomies = local.taxonomy_roles
    },
    {
      member     = local.ci_member
      datasets   = { for id in local.ci_datasets : id => "dataViewer" }
      buckets    = { for bucket in local.ci_read_buckets : bucket => "objectViewer" }
      taxonomies = local.ci_taxonomy_roles
    },
  ]
  owner_commands = flatten([
    for reader in local.readers : [
      [
        for id, role in reader.datasets : format(
          "bq query --project_id %s --nouse_legacy_sql 'GRANT `roles/bigquery.%s` ON SCHEMA `%s` TO \"%s\"'",
          split(".", id)[0], role, id, reader.member,
        ) if contains(local.left_to_owners, id) && !startswith(id, "bigquery-public-data.")
      ],
      [
        for bucket, role in reader.buckets : format(
          "gcloud storage buckets add-iam-policy-binding gs://%s --member %s --role roles/storage.%s --condition None",
          bucket, reader.member, role,
        ) if contains(local.left_to_owners, "gs://${bucket}")
      ],
      [
        for grant in reader.taxonomies : format(
          "gcloud data-catalog taxonomies add-iam-policy-binding %s --member %s --role %s",
          grant.taxonomy, reader.member, grant.role,
        ) if contains(local.left_to_owners, grant.taxonomy)
      ],
    ]
  ])
}

# Not google_bigquery_dataset_iam_member, which drops a dataset's authorized views.
resource "google_bigquery_dataset_access" "run" {
  for_each = { for id, role in local.dataset_roles : id => role if !contains(local.left_to_owners, id) }

  project       = split(".", each.key)[0]
  dataset_id    = split(".", each.key)[1]
  role          = "roles/bigquery.${each.value}"
  user_by_email = google_service_account.run.email

  depends_on = [google_bigquery_dataset.written]
}

resource "google_storage_bucket_iam_member" "run" {
  for_each = { for bucket, role in local.bucket_roles : bucket => role if !contains(local.left_to_owners, "gs://${bucket}") }

  bucket = each.key
  role   = "roles/storage.${each.value}"
  member = google_service_account.run.member

  depends_on = [google_storage_bucket.store, google_storage_bucket.data]
}

resource "google_data_catalog_taxonomy_iam_member" "run" {
  for_each = { for key, grant in local.taxonomy_roles : key => grant if !contains(local.left_to_owners, grant.taxonomy) }

  taxonomy = each.value.taxonomy
  role     = each.value.role
  member   = google_service_account.run.member
}
