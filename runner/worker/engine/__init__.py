"""What parses, compiles and executes a project. dbt's objects stop here."""
