variable "project" {
  description = "The Google Cloud project's id."
  type        = string
  nullable    = false

  validation {
    condition     = can(regex("^[a-z][a-z0-9-]{4,28}[a-z0-9]$", var.project))
    error_message = "Set project to your project's id, such as my-project-123."
  }
}

variable "region" {
  description = "Where the jobs, their image and their store are."
  type        = string
  default     = "us-central1"
  nullable    = false

  validation {
    condition     = can(regex("^[a-z]+-[a-z]+[0-9]+$", var.region))
    error_message = "Set region to one such as us-central1."
  }
}

variable "name" {
  description = "Starts the name of everything that this module makes."
  type        = string
  default     = "dbt-runner"
  nullable    = false

  validation {
    # NAME-invoke must fit the 30 characters of a service account's id.
    condition     = can(regex("^[a-z][a-z0-9-]{0,21}[a-z0-9]$", var.name))
    error_message = "Set name to 2 to 23 lower-case letters, digits and hyphens, starting with a letter."
  }
}

variable "jobs" {
  description = "The jobs, by short name. job_settings.tf lists their settings."
  # An object type would drop a misspelt `select` in silence, and the job would build everything.
  type     = any
  nullable = false

  validation {
    condition     = try(length(keys(var.jobs)) > 0 && alltrue([for job in var.jobs : can(keys(job))]), false)
    error_message = "Set jobs to a map with at least one job, such as { daily = { schedule = \"0 6 * * *\" } }."
  }
}

variable "env" {
  description = "Variables that every job and the image's build get. A job's own env adds to them."
  type        = map(string)
  default     = {}
  nullable    = false
}

variable "secrets" {
  description = "Variables that every job gets from Secret Manager, each with its secret's name."
  type        = map(string)
  default     = {}
  nullable    = false
}

variable "vars" {
  description = "dbt vars that every job and the image's build get. A job's own vars add to them."
  type        = any
  default     = {}
  nullable    = false

  validation {
    condition     = can(keys(var.vars))
    error_message = "Set vars to a map, such as { days = 3 }."
  }
}

variable "dataset" {
  description = "The BigQuery dataset that dbt builds in."
  type        = string
  nullable    = false

  validation {
    condition     = can(regex("^\\w+$", var.dataset))
    error_message = "Set dataset to a name of letters, digits and underscores, with no project."
  }
}

variable "location" {
  description = "The BigQuery location. New trigger and lakehouse buckets go there too."
  type        = string
  default     = "US"
  nullable    = false

  validation {
    condition     = can(regex("^(US|EU|[a-z]+-[a-z]+[0-9]+)$", var.location))
    error_message = "Set location to US, EU or a region such as europe-west2."
  }
}

variable "extra_datasets" {
  description = "Other datasets that dbt writes: those of custom schemas, snapshots and stored test failures."
  type        = set(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for dataset in var.extra_datasets : can(regex("^([a-z][a-z0-9-]+\\.)?\\w+$", dataset))])
    error_message = "Write each of extra_datasets as DATASET, or as PROJECT.DATASET for one that exists in another project."
  }
}

variable "existing_datasets" {
  description = "Those of dataset and extra_datasets that exist already, and only need the grant."
  type        = set(string)
  default     = []
  nullable    = false

  validation {
    condition     = length(setsubtract(var.existing_datasets, setunion([var.dataset], var.extra_datasets))) == 0
    error_message = "Each of existing_datasets must be dataset or in extra_datasets. One to read goes in source_datasets."
  }
}

variable "source_datasets" {
  description = "Datasets that dbt reads, as DATASET or PROJECT.DATASET."
  type        = set(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for id in var.source_datasets : can(regex("^([a-z][a-z0-9-]+\\.)?\\w+$", id))])
    error_message = "Write each of source_datasets as DATASET or PROJECT.DATASET."
  }
}

variable "external_files" {
  description = "The gs:// URIs behind your external tables. The jobs may read them, and no trigger may match them."
  type        = set(string)
  default     = []
  nullable    = false

  validation {
    condition = alltrue([
      for uri in var.external_files : can(regex("^gs://[a-z0-9][a-z0-9._-]+[a-z0-9]/[^*]*(\\*[^*]*|[^*])$", uri))
    ])
    error_message = "Write each of external_files as gs://BUCKET/NAME, with at most one *."
  }
}

variable "policy_taxonomies" {
  description = "The taxonomies of the policy tags that dbt sets or reads."
  type        = set(string)
  default     = []
  nullable    = false

  validation {
    condition = alltrue([
      for id in var.policy_taxonomies : can(regex("^projects/[a-z0-9-]+/locations/[a-z0-9-]+/taxonomies/[0-9]+$", id))
    ])
    error_message = "Write each of policy_taxonomies as projects/PROJECT/locations/LOCATION/taxonomies/NUMBER."
  }
}

variable "administered" {
  description = "Other projects' datasets and taxonomies, and buckets of external files, on which you may grant roles."
  type        = set(string)
  default     = []
  nullable    = false
}

variable "existing_buckets" {
  description = "The trigger and lakehouse buckets that exist already, and only need the grants."
  type        = set(string)
  default     = []
  nullable    = false
}

variable "keep_runs_days" {
  description = "How long the store keeps the records of a run."
  type        = number
  default     = 90
  nullable    = false

  validation {
    condition     = var.keep_runs_days >= 2 && floor(var.keep_runs_days) == var.keep_runs_days
    error_message = "Set keep_runs_days to a whole number from 2 up, since a run can resume for a day."
  }
}

variable "operators" {
  description = "IAM members who may run the jobs with overrides, follow and cancel them, and read the store."
  type        = set(string)
  default     = []
  nullable    = false

  validation {
    condition = alltrue([
      for member in var.operators : can(regex("^((user|group|serviceAccount):\\S+@|principal(Set)?://)\\S+$", member))
    ])
    error_message = "Write each of operators as serviceAccount:EMAIL, user:EMAIL, group:EMAIL or a principal:// address."
  }
}

variable "pull_requests" {
  description = "Adds an account that checks pull requests. pull_requests.tf lists the settings."
  # An object type would drop a misspelt max_bytes_billed in silence.
  type    = any
  default = null

  validation {
    condition     = var.pull_requests == null || can(keys(var.pull_requests))
    error_message = "Set pull_requests to a map, such as { github_repository_id = 123456789 }."
  }
}

variable "promote_from" {
  description = "Another deployment's image output. This deployment's build may then take images from it."
  type        = string
  default     = null

  validation {
    condition     = var.promote_from == null || can(regex("^[a-z0-9-]+-docker\\.pkg\\.dev/[a-z0-9-]+/[a-z0-9-]+/dbt$", var.promote_from))
    error_message = "Set promote_from to REGION-docker.pkg.dev/PROJECT/NAME/dbt, with no tag or digest."
  }
}

variable "webhook_secret" {
  description = "The Secret Manager secret that holds the webhook's URL, as NAME or projects/PROJECT/secrets/NAME."
  type        = string
  default     = null
}

variable "git_token_secret" {
  description = "The name of this project's Secret Manager secret with a token for private dbt packages."
  type        = string
  default     = null

  validation {
    condition     = var.git_token_secret == null || (can(regex("^[\\w-]+$", var.git_token_secret)) && var.git_token_secret != "SET_ME")
    error_message = "Set git_token_secret to the name of a secret in this project."
  }
}

variable "alert_emails" {
  description = "Addresses that the alert policies notify."
  type        = set(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for address in var.alert_emails : can(regex("^[^@\\s]+@[^@\\s]+$", address))])
    error_message = "Each of alert_emails is one email address."
  }
}

variable "alert_channels" {
  description = "Existing Cloud Monitoring channels that the alert policies notify."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for id in var.alert_channels : can(regex("^projects/[^/]+/notificationChannels/[^/]+$", id))])
    error_message = "Write each of alert_channels as projects/PROJECT/notificationChannels/ID."
  }
}

variable "lakehouse_bucket" {
  description = "The bucket for Iceberg tables. Setting it turns the lakehouse on."
  type        = string
  default     = null

  validation {
    condition     = var.lakehouse_bucket == null || can(regex("^[a-z0-9][a-z0-9._-]+[a-z0-9]$", var.lakehouse_bucket))
    error_message = "Set lakehouse_bucket to a bucket's name, with no gs://."
  }
}

variable "lakehouse_files" {
  description = "The CSV files of the lakehouse's external table: a gs:// URI with one *."
  type        = string
  default     = null

  validation {
    condition = var.lakehouse_files == null || can(
      regex("^gs://[a-z0-9][a-z0-9._-]+[a-z0-9]/[^*]*\\*[^*]*$", var.lakehouse_files)
    )
    error_message = "Write lakehouse_files as gs://BUCKET/FOLDER/*.csv, with exactly one *."
  }

  validation {
    condition     = (var.lakehouse_files == null) == (var.lakehouse_bucket == null)
    error_message = "Set lakehouse_bucket and lakehouse_files together."
  }
}
