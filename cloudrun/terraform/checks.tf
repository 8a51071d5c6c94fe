# What a variable's own validation cannot say. One plan lists every problem.

locals {
  secret_name     = "^(projects/[a-z0-9-]+/secrets/)?[\\w-]+$"
  secret_variable = "^(DBT_ENV_SECRET|DBT_RUNNER_WEBHOOK$)"
  size            = "(?i)^([0-9]+(?:\\.[0-9]+)?) *(?:[kmgtp]i?b?|b)?$"
  own_buckets     = concat([local.store_bucket, local.builds_bucket], local.has_ci ? [local.ci_bucket] : [])
  cron_field      = "(?:\\*|%[1]s(?:-%[1]s)?)(?:/[1-9][0-9]?)?"
  cron = "(?i)^ *${join(" +", [
    for value in [
      "[0-5]?[0-9]",
      "(?:[01]?[0-9]|2[0-3])",
      "(?:0?[1-9]|[12][0-9]|3[01])",
      "(?:0?[1-9]|1[0-2]|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)",
      "(?:[0-7]|sun|mon|tue|wed|thu|fri|sat)",
    ] : format("${local.cron_field}(?:,${local.cron_field})*", value)
  ])} *$"

  data_extensions = "csv|tsv|psv|tab|parquet|pq|avro|orc|arrow|feather|jsonl|ndjson|geojson|shp|db|sqlite3?|duckdb|xls[xmb]?|ods|gz|tgz|bz2|xz|zst|lz4|snappy|zip|7z|tar"

  recorded_variables = flatten([
    "DBT_RUNNER_NODES", "DBT_RUNNER_UPSTREAM", "DBT_RUNNER_UPSTREAM_STOP",
    [for setting, names in local.spellings : names if setting != "target"],
  ])

  # Cloud Run's least and most GiB for each count of CPUs.
  memory_range = { 1 = [0.5, 4], 2 = [0.5, 8], 4 = [2, 16], 6 = [4, 24], 8 = [4, 32] }
  memory_gib = {
    for key, job in local.jobs :
    key => try(regex("^([0-9]+)[MG]i$", job.memory)[0] / (endswith(job.memory, "Mi") ? 1024 : 1), 0)
  }

  # Whether each rule holds, by what to say when it does not.
  job_rules = {
    for key, job in local.jobs : key => merge(
      {
        for setting in setsubtract(keys(job), keys(local.job_defaults)) :
        "${setting} is not a setting. Use ${join(", ", keys(local.job_defaults))}" => false
      },
      {
        for setting in ["select", "exclude", "selector", "upstream_stop"] :
        "${setting} must be one string, and not blank" => job[setting] == null || can(regex("\\S", job[setting]))
      },
      {
        for setting in ["upstream", "full_refresh", "alert_on_warnings", "on_upload"] :
        "${setting} must be true or false" => can(tobool(job[setting]))
      },
      {
        for setting in ["env", "secrets"] : "${setting} must map variable names to strings" => try(alltrue([
          for name in keys(job[setting]) : can(regex("^[A-Za-z_]\\w*$", name)) && can(tostring(job[setting][name]))
        ]), false)
      },
      {
        for name in setunion(try(keys(job.env), []), try(keys(job.secrets), [])) :
        "${name} is set by this module or by Cloud Run, so it cannot be in env or secrets" => !(
          contains(keys(local.own_env[key]), replace(name, "DBT_ENGINE_", "DBT_")) ||
          can(regex("^(CLOUD_RUN_|X_GOOGLE_)", name))
        )
      },
      {
        for name in try(keys(job.env), []) : "${name} is a secret, so it cannot be in env" => !(
          can(regex(local.secret_variable, name)) || contains(keys(local.job_secrets[key]), name)
        )
      },
      {
        for name in setintersection(keys(local.job_secrets[key]), local.recorded_variables) :
        "${name} is recorded with the job's selection, so it must be in env and not in secrets" => false
      },
      {
        # The value is not shown, since a wrong one is often the secret itself.
        for name, secret in local.job_secrets[key] :
        "the secret for ${name} must be named as NAME or projects/PROJECT/secrets/NAME" => can(regex(local.secret_name, secret))
      },
      {
        for setting in local.list_settings :
        "${setting} must be a string or a list of strings, none of them blank" => job[setting] == null || can(
          regex("\\S", job[setting])
        ) || try(alltrue([for text in tolist(job[setting]) : can(regex("\\S", text))]), false)
      },
      {
        for setting, steps in local.steps[key] :
        "${setting} takes only run-operation NAME, source freshness and docs generate" => alltrue([
          for step in steps : can(regex("^(run-operation\\s+\\S|(source\\s+freshness|docs\\s+generate)(\\s|$))", step))
        ])
      },
      {
        for other in distinct(flatten([for label, trigger in local.triggers : local.overlaps[label] if trigger.job == key])) :
        "trigger overlaps ${other}. Triggers are deleted, so give each its own folder or ending" => false
      },
      {
        "the name must be up to 24 lower-case letters, digits and hyphens" = can(
          regex("^[a-z0-9]([a-z0-9-]{0,22}[a-z0-9])?$", key)
        )
        "select and selector both say what to build. Keep one" = job.select == null || job.selector == null
        "vars must be a map, or a mapping in YAML or JSON" = (
          job.vars == null || can(keys(job.vars)) || can(keys(yamldecode(job.vars)))
        )
        "vars must be a map, not text, to be merged with the shared vars" = (
          length(var.vars) == 0 || job.vars == null || !can(tostring(job.vars))
        )
        "reuse must be upstream, all or none" = job.reuse == null || can(regex("^(upstream|all|none)$", job.reuse))
        "audit_columns must be a list of column names" = job.audit_columns == null || try(
          alltrue([for name in concat(job.audit_columns, []) : can(regex("^\\w+$", name))]), false
        )
        "max_bytes_billed must be a size above zero, such as 500GB" = job.max_bytes_billed == null || try(
          regex(local.size, job.max_bytes_billed)[0] > 0, false
        )
        "trigger must be gs://BUCKET/NAME, with no doubled slash" = alltrue([
          for uri in local.job_lists[key].trigger : can(regex(local.trigger_form, uri))
        ])
        "trigger is an empty list. To build at every start, leave it out" = try(length(tolist(job.trigger)) > 0, true)
        "trigger names data, and triggers are deleted. Use a marker such as _READY" = !anytrue([
          for uri in local.job_lists[key].trigger : can(regex("(?i)\\.(${local.data_extensions})$", uri))
        ])
        "trigger has one of ? [ ] { }, which are not wildcards here. Use * or **" = !can(
          regex("[?\\[\\]{}]", join("", local.job_lists[key].trigger))
        )
        "trigger is in the store, or the bucket for builds or pull requests. Use another bucket" = !anytrue([
          for trigger in local.triggers : contains(local.own_buckets, trigger.bucket) if trigger.job == key
        ])
        "on_upload needs a trigger"                             = !try(tobool(coalesce(job.on_upload, false)), false) || job.trigger != null
        "schedule must be five cron fields, such as 0 6 * * *"  = job.schedule == null || can(regex(local.cron, job.schedule))
        "time_zone must be a tz database name, such as Etc/UTC" = can(regex("^(UTC|GMT|[A-Z]\\w+(/[\\w+-]+)+)$", job.time_zone))
        "retries must be a whole number from 0 to 10"           = can(regex("^([0-9]|10)$", job.retries))
        "cpu must be 1, 2, 4, 6 or 8"                           = can(local.memory_range[job.cpu])
        "memory must be written like 512Mi or 2Gi, and with this cpu be ${try(join(" to ", local.memory_range[job.cpu]), "")} Gi" = try(
          local.memory_gib[key] >= local.memory_range[job.cpu][0] && local.memory_gib[key] <= local.memory_range[job.cpu][1], true
        )
        "timeout must be a duration up to 7d, such as 30m or 1h30m" = (
          local.seconds[key].timeout > 0 && local.seconds[key].timeout <= 7 * 86400
        )
        # Cloud Monitoring keeps a log-based metric for six weeks.
        "overdue_after must be never, or a duration from 1h to 40d" = local.overdue_after[key] == "never" || (
          local.seconds[key].overdue_after >= 3600 && local.seconds[key].overdue_after <= 40 * 86400
        )
      },
    )
  }

  problems = concat(
    flatten([for key, rules in local.job_rules : [for rule, holds in rules : "jobs.${key}: ${rule}." if !holds]]),
    local.link_problems,
    [for rule, holds in local.ci_rules : "pull_requests: ${rule}." if !holds],
    flatten([
      for variable, values in { env = var.env, secrets = var.secrets, vars = var.vars } : [
        for name, value in values :
        "${variable}: ${name} is still SET_ME. Set it, or remove it if the jobs do not need it." if value == "SET_ME"
      ]
    ]),
    [
      for name in setsubtract(var.administered, concat(
        keys(local.dataset_roles), formatlist("gs://%s", keys(local.bucket_roles)), tolist(var.policy_taxonomies),
      )) :
      "administered: ${name} is not among the data that the jobs use. Write it as PROJECT.DATASET, gs://BUCKET or a taxonomy."
    ],
    [
      for bucket in setsubtract(var.existing_buckets, local.data_buckets) :
      "existing_buckets: ${bucket} is neither a trigger's bucket nor lakehouse_bucket. Give the name alone, with no gs://."
    ],
    [
      for bucket in setintersection(local.lakehouse_buckets, local.own_buckets) :
      "lakehouse_bucket: objects in ${bucket} expire. Use another bucket."
    ],
    flatten([
      for bucket in local.lakehouse_buckets : [
        for other in local.overlaps["the Iceberg tables in gs://${bucket}/_dbt/"] :
        "lakehouse_bucket: ${other} could match files under _dbt/. Give them their own folder." if !startswith(other, "jobs.")
      ]
    ]),
  )
}

resource "terraform_data" "checks" {
  lifecycle {
    precondition {
      condition     = length(local.problems) == 0
      error_message = join("\n", local.problems)
    }
  }
}
