from runner.project.fingerprint import scan


def test_only_code_changes_the_fingerprint(job):
    shared = job.folder / "shared"
    shared.mkdir()
    job.new_project({"sql/a.sql": "select 1\n", "dbt_packages/p/macros/m.sql": ""}, "model-paths: [sql]")
    (job.project / "sql/shared").symlink_to(shared)
    seen = [scan(job.project, job.project).fingerprint]

    def changes(files):
        seen.append(scan(job.write(files).project, job.project).fingerprint)
        return seen[-1] != seen[-2]

    assert not changes({"sql/a.sql": "select 1\r\n", "target/a.sql": "x", "README.md": "x", "sql/.a.sql": "x"})
    for name in ("sql/a.sql", "sql/shared/b.sql", "seeds/s.csv", "selectors.yml", "dbt_packages/p/macros/m.sql"):
        assert changes({name: "changed"}), name


def test_the_variables_that_a_project_reads(job):
    model = """{{ env_var("A") }} {{ env_var( 'B', 'x') }} {{ env_var('DBT_DUCKDB_PATH') }}"""
    model += "{{ env_var ('D', 'x') }} {{ env_var(default='x', var='E') }}"
    code = scan(
        job.new_project({"models/a.sql": model, "models/a.yml": "x: '{{ env_var(''C'') }}'"}).project, job.project
    )
    assert code.env_names - code.required_env_names == {"B", "D", "E"}
    assert code.connection_env_names == {"DBT_BIGQUERY_PROJECT", "DBT_BIGQUERY_DATASET"}
    assert code.required_env_names - code.connection_env_names == {"A", "C", "DBT_DUCKDB_PATH"}


def test_links_that_form_loops_add_nothing(job):
    job.new_project({"models/a/m.sql": "select 1", "models/b/n.sql": "select 2"})
    plain = scan(job.project, job.project).fingerprint
    for name, target in {
        "a/up": "..",
        "b/up": "..",
        "a/b": "../b",
        "b/a": "../a",
        "top": "..",
        "x.sql": "x.sql",
    }.items():
        (job.project / "models" / name).symlink_to(target)
    assert scan(job.project, job.project).fingerprint == plain


def test_templated_paths_lead_where_dbt_looks(job, monkeypatch):
    monkeypatch.setenv("MODELS", "../outside")
    for packages in ("env_var('PACKAGES', 'vendor')", "var('packages')"):
        settings = f"""model-paths: ["{{{{ env_var('MODELS') }}}}"]\npackages-install-path: "{{{{ {packages} }}}}" """
        job.new_project({"vendor/p/dbt_project.yml": "name: p"}, settings)
        for name in ("../outside/a.sql", "vendor/p/macros/m.sql"):
            before = scan(job.project, job.project).fingerprint
            assert scan(job.write({name: packages}).project, job.project).fingerprint != before, name
