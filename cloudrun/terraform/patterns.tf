# Which objects a trigger matches, as the runner reads it, and which patterns could match the same object.

locals {
  trigger_form = "^gs://[a-z0-9][a-z0-9._-]+[a-z0-9]/([^/\\r\\n]+/)*[^/\\r\\n]*$"
  # By the label that a message gives each.
  triggers = merge([
    for key, lists in local.job_lists : {
      for i, uri in lists.trigger :
      "jobs.${key}.trigger${length(lists.trigger) > 1 ? "[${i}]" : ""}" => { job = key, uri = uri, bucket = split("/", uri)[2] }
      if can(regex(local.trigger_form, uri))
    }
  ]...)
  external_files = setunion(var.external_files, compact([var.lakehouse_files]))

  # In a BigQuery URI, * crosses folders.
  pattern_parts = merge(
    {
      for label, trigger in local.triggers :
      label => regexall("\\*\\*/?|\\*|[^*]+", endswith(trigger.uri, "/") ? "${trigger.uri}**" : trigger.uri)
    },
    {
      for uri in local.external_files :
      "the external files ${uri}" => [for part in regexall("\\*|[^*]+", uri) : part == "*" ? "**" : part]
    },
    { for bucket in local.lakehouse_buckets : "the Iceberg tables in gs://${bucket}/_dbt/" => ["gs://${bucket}/_dbt/", "**"] },
  )

  wildcards = { "*" = "[^/]*", "**" = ".*", "**/" = "(?:.*/)?" }
  patterns = {
    for label, parts in local.pattern_parts : label => {
      regex = "(?s)^${join("", [
        for part in parts : lookup(local.wildcards, part, replace(part, "/[\\\\.+?()|\\[\\]{}^$]/", "\\$0"))
      ])}$"
      exact     = length(parts) == 1
      head      = parts[0]
      tail      = startswith(parts[length(parts) - 1], "*") ? "" : parts[length(parts) - 1]
      any_depth = contains(parts, "**") || contains(parts, "**/")
      # With any_depth, only the count means anything: it is the fewest levels that a match has.
      levels = [
        for level in split("/", join("", [for part in parts : part == "**/" ? "*" : part])) :
        { head = regex("^[^*]*", level), tail = regex("[^*]*$", level), exact = !strcontains(level, "*") }
      ]
    }
  }

  # Each test is a proof that no name matches both. Without a proof, the two count as overlapping.
  apart = {
    for label, a in local.patterns : label => {
      for other, b in local.patterns : other => anytrue([
        a.exact && !can(regex(b.regex, a.head)),
        !startswith(a.head, b.head) && !startswith(b.head, a.head),
        !endswith(a.tail, b.tail) && !endswith(b.tail, a.tail),
        !a.any_depth && length(a.levels) < length(b.levels),
        !a.any_depth && !b.any_depth && try(anytrue([
          for i, level in a.levels : level.exact && b.levels[i].exact ? level.head != b.levels[i].head : anytrue([
            !startswith(level.head, b.levels[i].head) && !startswith(b.levels[i].head, level.head),
            !endswith(level.tail, b.levels[i].tail) && !endswith(b.levels[i].tail, level.tail),
          ])
        ]), false),
      ])
    }
  }
  overlaps = {
    for label in keys(local.patterns) : label => [
      for other in keys(local.patterns) : other
      if other != label && !local.apart[label][other] && !local.apart[other][label]
    ]
  }
}
