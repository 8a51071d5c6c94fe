"""`dbt-runner init`: add the files that deploy a dbt repository, or bring them to this version."""

import os
import platform
import re
import shlex
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from runner import __version__
from runner.cli.console import Console
from runner.cli.init import ignores, template, upgrade
from runner.cli.init.profile import UNSET, Profile, read_profile
from runner.cli.init.repository import Repository, find_repository
from runner.cli.init.survey import survey, survey_unparsed
from runner.cli.init.template import GIT_IGNORE, PROFILES, TERRAFORM, TFVARS, Files, Layout
from runner.cli.init.tfvars import INCOMPLETE, tfvars
from runner.outcome import Ending, Failed, Refused
from runner.phrases import some

_STEPS_AFTER_FAILED_PARSE = """
Next: mend that, and run dbt-runner init again. dbt-runner prepare installs missing packages, as dbt deps does, and a
variable that you export is used."""


def init(console: Console, is_upgrade: bool = False) -> None:
    try:
        repository = find_repository(console.raw)
        if repository.root == template.template_folder().resolve():
            raise Refused(f"{repository.root} is dbt-runner's own repository. Run init in yours.")
        (_upgrade if is_upgrade else _add)(console, repository, template.layout_for(repository.root))
    except OSError as error:
        raise Refused(f"Cannot use {error.filename}: {error.strerror}. Mend that and run init again.") from None


def _add(console: Console, repository: Repository, layout: Layout) -> None:
    root, current = repository.root, template.current_template()
    earlier = upgrade.earlier_template(root, current)
    if earlier not in (None, current):
        console.say(f"The files in {root} are from another version. To upgrade them, run: dbt-runner init --upgrade")
        return
    profile = read_profile(console.raw, repository)
    dbt_version = template.older_dbt_version(current, repository)
    files = _personalise(template.adapt(current, repository, layout, dbt_version), repository, layout, profile)
    if not earlier:
        _refuse_clashes(root, files)
        ignores.refuse_gaps_in_git_ignore(root, files)

    console.say(f"In {root}, for the dbt project in {repository.project}/ and its profile {repository.profile!r}:\n")
    missing = [name for name in files if not os.path.lexists(root / name)]
    if not earlier:
        # First, so that an init that is cut short is not taken for version 0.1.
        upgrade.record(root, current)
    for name in missing:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(files[name])
    for part, names in _by_folder(files).items():
        console.say(f"  {'kept' if {*names}.isdisjoint(missing) else 'wrote':<6} {part}")
    notes, is_complete = _write_tfvars(console, repository, profile)

    if PROFILES in missing:
        notes.insert(0, _profile_note(profile))
    if dbt_version:
        notes.append(f"The image has dbt {dbt_version}, the newest that the project's require-dbt-version allows.")
    if layout != Layout():
        notes.append(
            f"This repository builds other things too, so the jobs' image is built from {layout.dockerfile}, with "
            "ignore files of its own."
        )
    _finish(console, root, layout, notes, _steps_after_init(root) if is_complete else _STEPS_AFTER_FAILED_PARSE)


def _upgrade(console: Console, repository: Repository, layout: Layout) -> None:
    root, current = repository.root, template.current_template()
    earlier = upgrade.earlier_template(root, current)
    if not earlier:
        raise Refused(f"{root} has no files of an earlier init. Run init without --upgrade.")
    dbt_version = template.older_dbt_version(current, repository)
    base, new = (template.adapt(each, repository, layout, dbt_version) for each in (earlier, current))
    fresh = _personalise(new, repository, layout, read_profile(console.raw, repository))
    changes = upgrade.changes(root, base, new, fresh)
    for change in changes:
        upgrade.apply(root, change)
    if earlier != current:
        upgrade.record(root, current)
    if not changes:
        console.say(f"The files in {root} are those of dbt-runner {__version__} already.")
        return

    console.say(f"In {root}, to dbt-runner {__version__}:\n")
    routine = [change.name for change in changes if change.action in ("added", "updated", "removed")]
    actions = {change.name: change.action for change in changes}
    for part, names in _by_folder(routine).items():
        console.say(f"  {'updated' if part.endswith('/') else actions[names[0]]:<9}{part}")
    for change in changes:
        if change.name not in routine:
            console.say(f"  {change.action:<9}{change.name}")
    notes = []
    if actions.get(layout.gcloudignore) == "added" and layout != Layout():
        notes.append(
            f"This repository builds other things too, so the image now uses {layout.dockerignore} and "
            f"{layout.gcloudignore}. You can take dbt-runner's patterns out of the ignore files at the root."
        )
    _finish(console, root, layout, notes, _steps_after_upgrade(root))
    _fail_on_conflicts(changes)


def _refuse_clashes(root: Path, files: Files) -> None:
    """A profile or a .gitignore of the user's own can serve. Any other file would be mistaken for init's."""
    there = [name for name in files if name not in (PROFILES, GIT_IGNORE) and (root / name).is_file()]
    if clashes := [name for name in there if template.read(root / name) != files[name]]:
        raise Refused(f"init needs these names for its own files: {some(clashes, 10)}. Move yours, and run it again.")


def _personalise(files: Files, repository: Repository, layout: Layout, profile: Profile) -> Files:
    """To an upgrade, these additions are edits like the user's own."""
    files = ignores.with_own_folders(files, repository, layout)
    return ignores.with_own_patterns(files, repository, layout) | {PROFILES: profile.apply_to(files[PROFILES])}


def _write_tfvars(console: Console, repository: Repository, profile: Profile) -> tuple[list[str], bool]:
    """Give the notes, and whether the file is complete. One that a failed parse left is completed, with any edits."""
    path, found, notes = repository.root / TFVARS, survey_unparsed(repository), []
    unparsed = INCOMPLETE + tfvars(profile, found)
    before = template.read(path) if path.exists() else None
    if before is not None and INCOMPLETE not in before:
        console.say(f"  kept   {TFVARS}")
        return [], True
    try:
        found = survey(repository, profile, console)
        content = upgrade.merge(before or unparsed, unparsed, tfvars(profile, found))
    except Ending as failure:
        content, cause = before or unparsed, textwrap.indent(str(failure), "  ")
        notes.append(f"dbt could not parse the project, so {TFVARS} lacks its datasets, sources and jobs.\n{cause}")
    notes += found.proposal.notes
    if not profile.location:
        notes.append(f"Your profile gave no location, so {TFVARS} has US. Change it if the data is elsewhere.")
    if not profile.dataset:
        notes.append(f"No target is known to be production's, so the dataset in {TFVARS} is a guess.")
    if names := re.findall(rf'(\w+) += "{UNSET}"', content.decode(errors="replace")):
        notes.append(f"The jobs must be given these, which {TFVARS} marks SET_ME: {', '.join(names)}.")
    if b"<<<<<<<" in content:
        notes.append(f"In {TFVARS}, choose between your edits and what init has found, at the lines marked <<<<<<<.")
    if content != before:
        path.write_bytes(content)
    console.say(f"  {'kept' if content == before else 'wrote':<6} {TFVARS}")
    return notes, INCOMPLETE not in content


def _profile_note(profile: Profile) -> str:
    note = f"The jobs connect with {PROFILES}, whose target is named {profile.target}."
    if profile.origin:
        note += f" It follows {profile.origin}."
    elif profile.other_types:
        note += f" Your own profile is for {' and '.join(profile.other_types)}, but the jobs will run on BigQuery."
    else:
        note += " No BigQuery target was found under your profile's name. Check that name, or give --profiles-dir."
    if profile.settings:
        note += f" It has that target's {', '.join(profile.settings)}."
    if profile.left_out:
        note += f" It leaves out {', '.join(profile.left_out)}, which would need grants of your own."
    return note


def _by_folder(names: Iterable[str]) -> dict[str, list[str]]:
    parts = defaultdict(list)
    for name in sorted(names, key=str.lower):
        folders = (f"{folder}/" for folder in (template.IMAGE, template.RUNNER, TERRAFORM))
        parts[next(filter(name.startswith, folders), name)].append(name)
    return parts


def _finish(console: Console, root: Path, layout: Layout, notes: list[str], steps: str) -> None:
    for note in notes:
        console.say(f"\n{note}")
    if warning := ignores.private_files_warning(root, layout):
        console.say(f"\nWarning: {warning}")
    console.say(steps)


def _fail_on_conflicts(changes: list[upgrade.Change]) -> None:
    advice = {
        "conflict": "Your edits conflict with this version in {}. Choose between the lines marked <<<<<<< and >>>>>>>.",
        "obsolete": "This version no longer has {}, which you edited. Move your edits, then delete the old files.",
    }
    names = {action: [change.name for change in changes if change.action == action] for action in advice}
    if left := [advice[action].format(some(names[action], 10)) for action in advice if names[action]]:
        raise Failed(" ".join(left))


def _steps_after_init(root: Path) -> str:
    return f"""
Next:

1. Check {TFVARS}: the project, which datasets exist already, and the jobs.
2. Sign in, create the jobs, and build their image. tofu works in place of terraform.
{_commands(root, "init")}
3. Have each job check its permissions, with the commands in the output doctor_commands.
4. Commit the new files. Git ignores Terraform's state, so keep that safe, or give the module a backend.
5. To check pull requests, set pull_requests in {TFVARS}, apply, and run the output github_commands."""


def _steps_after_upgrade(root: Path) -> str:
    return f"""
Next:

1. Follow the upgrade steps in dbt-runner's CHANGELOG.md, and review the changes with git diff.
2. Update the jobs, and then their image. tofu works in place of terraform.
{_commands(root, "init -upgrade")}
3. Commit the changes."""


def _commands(root: Path, terraform_init: str) -> str:
    terraform = f"terraform -chdir={TERRAFORM}"
    enter, evaluate = f"cd {shlex.quote(str(root))}", "eval"
    # Git Bash sets MSYSTEM.
    if platform.system() == "Windows" and "MSYSTEM" not in os.environ:
        quoted = str(root).replace("'", "''")
        enter, evaluate = f"Set-Location -LiteralPath '{quoted}'  # in PowerShell", "Invoke-Expression"
    commands = [enter, "gcloud auth login --update-adc", f"{terraform} {terraform_init}", f"{terraform} apply"]
    commands.append(f'{evaluate} "$({terraform} output -raw build_command)"')
    return "\n" + "".join(f"     {command}\n" for command in commands)
