# A job's settings with their defaults, and the environment that they become.
# A bad value must get as far as checks.tf, which explains it: hence each try().

locals {
  job_defaults = {
    select            = null
    exclude           = null
    selector          = null
    upstream          = null
    upstream_stop     = null
    reuse             = null
    audit_columns     = null
    vars              = null
    full_refresh      = null
    max_bytes_billed  = null
    alert_on_warnings = null
    trigger           = null
    on_upload         = null
    before            = null
    after             = null
    next              = null
    schedule          = null
    time_zone         = "Etc/UTC"
    overdue_after     = null
    cpu               = 1
    memory            = "1Gi"
    # A job may wait an hour for the lock before it builds.
    timeout = "2h"
    retries = 1
    env     = {}
    secrets = {}
  }

  jobs = {
    for key, job in var.jobs : key => merge(
      local.job_defaults,
      { for setting, value in job : setting => value if value != null },
      { env = try(merge(var.env, lookup(job, "env", {})), job.env) },
      { secrets = try(merge(var.secrets, lookup(job, "secrets", {})), job.secrets) },
    )
  }
  # The settings that take one string or several. A string may hold one a line, and a backslash continues a line.
  list_settings = ["trigger", "before", "after", "next"]
  job_lists = {
    for key, job in local.jobs : key => {
      for setting in local.list_settings : setting => compact([
        for text in try(
          split("\n", replace(job[setting], "/\\\\\\r?\\n/", " ")), tolist([for each in tolist(job[setting]) : tostring(each)]), []
        ) :
        try(trimspace(text), "")
      ])
    }
  }
  steps = {
    for key, lists in local.job_lists : key => {
      for setting in ["before", "after"] : setting => [
        for step in lists[setting] : replace(step, "/^dbt(-runner)?\\s+/", "") if !startswith(step, "#")
      ]
    }
  }
  next_markers = { for key, markers in local.link_markers : key => distinct(values(markers)) }

  job_names = { for key in keys(local.jobs) : key => "${var.name}-${key}" }
  run_urls = {
    for key, name in local.job_names :
    key => "https://run.googleapis.com/v2/projects/${var.project}/locations/${var.region}/jobs/${name}:run"
  }

  # A schedule's longest gap, and some slack. With a trigger, the schedule does not say when work comes.
  overdue_by_schedule = [
    { cron = "^\\S+ \\* \\* \\* \\*$", after = "3h" },
    { cron = "^\\S+ \\S+ \\* \\* \\*$", after = "27h" },
    { cron = "^\\S+ \\S+ \\* \\* \\S+$", after = "8d" },
    { cron = "^\\S+ \\S+ (1?[0-9]|2[0-8]) \\* \\*$", after = "32d" },
  ]
  overdue_after = {
    for key, job in local.jobs : key => try(coalesce(job.overdue_after), [
      for rule in local.overdue_by_schedule : rule.after
      if job.trigger == null && can(regex(rule.cron, replace(trimspace(job.schedule), "/ +/", " ")))
    ][0], "never")
  }

  unit_seconds = { s = 1, m = 60, h = 3600, d = 86400 }
  seconds = {
    for key, job in local.jobs : key => {
      for setting, text in { timeout = job.timeout, overdue_after = local.overdue_after[key] } : setting => try(sum([
        for part in regexall("([0-9]+)([smhd])", regex("^(?:[0-9]+[smhd])+$", text)) :
        part[0] * local.unit_seconds[part[1]]
      ]), 0)
    }
  }

  vars_text = {
    for key, job in local.jobs :
    key => length(var.vars) > 0 ? try(jsonencode(merge(var.vars, job.vars)), "") : try(tostring(job.vars), jsonencode(job.vars))
  }

  # By this the runner tells an override from the job's own run, which alone may consume the trigger, start the next
  # job and give its vars to ancestors.
  deployed = {
    for key, job in local.jobs : key => jsonencode(merge(
      {
        trigger  = try(one(local.job_lists[key].trigger), local.job_lists[key].trigger)
        select   = try(tostring(job.select), null)
        exclude  = try(tostring(job.exclude), null)
        selector = try(tostring(job.selector), null)
        nodes    = try(tostring(job.env.DBT_RUNNER_NODES), null)
        upstream = try(tostring(coalesce(job.upstream)), tostring(job.env.DBT_RUNNER_UPSTREAM), null)
        # The variable's very text, so that the runner reads both alike.
        vars = try(coalesce(local.vars_text[key]), {})
        # A blank stands for whatever the image sets.
        env = {
          for name in local.place_variables :
          name => try(coalesce(tostring(merge(job.env, local.connection_env)[name])), "") if !can(local.job_secrets[key][name])
        }
        # The runner compares those that the project reads. Null stands for any value.
        variables = merge(
          try({ for name, value in merge(job.env, local.connection_env) : name => tostring(value) if value != null }, {}),
          { for name in keys(local.job_secrets[key]) : name => null },
        )
      },
      {
        full_refresh = try(tostring(coalesce(job.full_refresh)), "false")
        before       = try(local.optional_env[key].DBT_RUNNER_BEFORE, tostring(job.env.DBT_RUNNER_BEFORE), null)
        after        = try(local.optional_env[key].DBT_RUNNER_AFTER, tostring(job.env.DBT_RUNNER_AFTER), null)
      },
      try({ upstream_stop = tostring(coalesce(job.upstream_stop, lookup(job.env, "DBT_RUNNER_UPSTREAM_STOP", null))) }, {}),
      # A secret's value is not known here. Without the key, the runner takes the variable for the job's own.
      anytrue([for name in local.spellings.target : can(local.job_secrets[key][name])]) ? {} : { target = local.dbt_env[key].target },
      can(regex("(?i)^['\"]?(true|t|yes|y|on|1)['\"]?$", local.dbt_env[key].defer)) ? { defer = true } : {},
      {
        for filter in local.filters : filter => join(" ", compact([
          for name in local.spellings[filter] : try(tostring(job.env[name]), "")
        ])) if anytrue([for name in local.spellings[filter] : can(job.env[name])])
      },
    ))
  }
  # Like the target, these say where the tables go. The last are those that profiles.yml reads for that.
  place_variables = distinct(flatten([
    "DBT_PROFILE", "DBT_ENGINE_PROFILE", "DBT_PROFILES_DIR", "DBT_ENGINE_PROFILES_DIR",
    "DBT_PROJECT_DIR", "DBT_ENGINE_PROJECT_DIR",
    "DBT_BIGQUERY_PROJECT", "DBT_BIGQUERY_DATASET",
    [
      for line in regexall("(?m)^\\s*(?:target|project|database|dataset|schema):.*", try(file("${path.module}/../profiles.yml"), "")) :
      [for read in regexall("env_var\\(\\s*['\"](\\w+)", line) : read if length(regexall("^DBT_(ENV_SECRET|(ENGINE_)?TARGET$)", read[0])) == 0]
    ],
  ]))
  filters = ["resource_types", "exclude_resource_types", "event_time_start"]
  # dbt reads each under two names, and prefers the first.
  spellings = {
    for setting in concat(local.filters, ["target", "defer"]) :
    setting => ["DBT_ENGINE_${upper(setting)}", "DBT_${upper(setting)}"]
  }
  dbt_env = {
    for key, job in local.jobs : key => {
      for setting in ["target", "defer"] :
      setting => try(compact([for name in local.spellings[setting] : try(trimspace(job.env[name]), "")])[0], "")
    }
  }

  # While one of these settings is left out, its variable may be given in env.
  optional_env = {
    for key, job in local.jobs : key => {
      for name, value in {
        DBT_RUNNER_UPSTREAM      = job.upstream
        DBT_RUNNER_UPSTREAM_STOP = job.upstream_stop
        DBT_RUNNER_REUSE         = job.reuse
        DBT_RUNNER_AUDIT_COLUMNS = try(join(",", job.audit_columns), job.audit_columns)
        DBT_RUNNER_BEFORE        = job.before == null ? null : jsonencode(local.steps[key].before)
        DBT_RUNNER_AFTER         = job.after == null ? null : jsonencode(local.steps[key].after)
      } : name => value if value != null
    }
  }

  connection_env = {
    DBT_BIGQUERY_PROJECT  = var.project
    DBT_BIGQUERY_DATASET  = var.dataset
    DBT_BIGQUERY_LOCATION = var.location
    DBT_LAKEHOUSE_BUCKET  = var.lakehouse_bucket
    DBT_LAKEHOUSE_FILES   = var.lakehouse_files
  }
  own_env = {
    for key, job in local.jobs : key => merge(local.optional_env[key], local.connection_env, {
      DBT_SELECT                   = job.select
      DBT_EXCLUDE                  = job.exclude
      DBT_SELECTOR                 = job.selector
      DBT_VARS                     = local.vars_text[key]
      DBT_FULL_REFRESH             = job.full_refresh
      DBT_RUNNER_STORE             = "gs://${local.store_bucket}/"
      DBT_RUNNER_TRIGGER           = try(one(local.job_lists[key].trigger), jsonencode(local.job_lists[key].trigger))
      DBT_RUNNER_NEXT_TRIGGER      = try(one(local.next_markers[key]), jsonencode(local.next_markers[key]))
      DBT_RUNNER_DEPLOYED          = local.deployed[key]
      DBT_RUNNER_MAX_BYTES_BILLED  = job.max_bytes_billed
      DBT_RUNNER_ALERT_ON_WARNINGS = job.alert_on_warnings
    })
  }
  job_env = {
    for key, job in local.jobs : key => {
      for name, value in try(merge(job.env, local.own_env[key]), {}) : name => try(tostring(value), "") if value != null
    }
  }
  job_secrets = {
    for key, job in local.jobs : key => {
      for name, secret in try(merge({ DBT_RUNNER_WEBHOOK = var.webhook_secret }, job.secrets), {}) :
      name => try(trimprefix(secret, "projects/${var.project}/secrets/"), "") if secret != null
    }
  }
}
