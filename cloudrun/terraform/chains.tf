# `next`: the markers that a job writes when it succeeds, and the jobs that they start.

locals {
  # An entry is a job's key, or an object that some job's trigger matches.
  link_markers = {
    for key, job in local.job_lists : key => {
      for entry in distinct(job.next) : entry => startswith(entry, "gs://") ? entry : try(
        replace(one(local.job_lists[entry].trigger), "//$/", "/${key}.done"), ""
      )
    }
  }
  links = flatten([
    for key, markers in local.link_markers : [
      for entry, marker in markers : {
        from   = key
        entry  = entry
        marker = marker
        to = !startswith(entry, "gs://") ? entry : try([
          for label, trigger in local.triggers : trigger.job if can(regex(local.patterns[label].regex, marker))
        ][0], "")
      }
    ]
  ])
  fed_jobs = setintersection([for link in local.links : link.to], keys(local.jobs))

  # The jobs within so many links of each job. The language has no recursion, so each line reaches twice as far.
  within_1 = {
    for key in keys(local.jobs) :
    key => distinct([for link in local.links : link.to if link.from == key && contains(local.fed_jobs, link.to)])
  }
  within_2   = { for key, near in local.within_1 : key => distinct(flatten([near, [for job in near : local.within_1[job]]])) }
  within_4   = { for key, near in local.within_2 : key => distinct(flatten([near, [for job in near : local.within_2[job]]])) }
  within_8   = { for key, near in local.within_4 : key => distinct(flatten([near, [for job in near : local.within_4[job]]])) }
  within_16  = { for key, near in local.within_8 : key => distinct(flatten([near, [for job in near : local.within_8[job]]])) }
  within_32  = { for key, near in local.within_16 : key => distinct(flatten([near, [for job in near : local.within_16[job]]])) }
  within_64  = { for key, near in local.within_32 : key => distinct(flatten([near, [for job in near : local.within_32[job]]])) }
  within_128 = { for key, near in local.within_64 : key => distinct(flatten([near, [for job in near : local.within_64[job]]])) }

  # For each link, the first thing that is wrong with it.
  link_problems = flatten([
    for link in local.links : [
      for problem in slice(concat(compact([
        link.to != "" || !startswith(link.entry, "gs://") ? "" :
        "which no job's trigger matches. Make it the trigger of the job to start",

        contains(keys(local.jobs), link.to) ? "" :
        "which is not a job. Use one of ${join(", ", keys(local.jobs))}",

        !contains(lookup(local.within_128, link.to, []), link.from) ? "" :
        "which leads back to ${link.from}, so the jobs would run for ever. Break the cycle",

        try(length(local.job_lists[link.to].trigger), 0) > 0 ? "" :
        "which has no trigger. Give it one, such as gs://BUCKET/${link.to}/${link.from}.done",

        link.marker != "" ? "" :
        "which waits for several triggers. In place of the key, write the gs:// name of the one that ${link.from} writes",

        !can(regex("[*?\\[\\]{}]|/$", link.marker)) ? "" :
        "which stands for many objects. Write the gs:// name of one object that the trigger matches",

        # A prefix or pattern passes over such names, or refuses them.
        contains(try(local.job_lists[link.to].trigger, []), link.marker) ||
        !can(regex("(?i)/\\.[^/]*$|_\\$folder\\$$|/_dbt_runner/|[^:]//|\\.(${local.data_extensions})$", link.marker)) ? "" :
        "which the runner would not take for a marker. Use a name such as ${link.from}.done",

        link.entry != link.to || length([for other in local.links : other if other.to == link.to && other.from != link.from]) == 0 ? "" :
        join(" ", [
          "which another job starts too. To wait for both, give ${link.to} a trigger for each.",
          "To run after either, keep its one trigger. Then, in place of the key, write the gs:// name that each job writes",
        ]),

        contains(local.upload_jobs, link.to) || contains(keys(local.scheduled_jobs), link.to) ? "" :
        "which nothing would start. Remove its on_upload = false, or give it a schedule",
      ]), [""]), 0, 1) : "jobs.${link.from}: next names ${link.entry}, ${problem}." if problem != ""
    ]
  ])
}
