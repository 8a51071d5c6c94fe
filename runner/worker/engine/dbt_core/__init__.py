"""dbt-core, patched."""
