"""A dbt project and a plan for it, as plain values."""
