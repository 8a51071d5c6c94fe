"""The warehouse is chosen here, once. No code outside this package asks which it is."""

from runner.warehouse.base import Connection, Warehouse


def warehouse_behind(connection: Connection) -> Warehouse:
    """It connects when it is first used. Each warehouse's libraries are imported only for that warehouse."""
    if connection.kind == "bigquery":
        from runner.warehouse.bigquery.warehouse import BigQueryWarehouse

        return BigQueryWarehouse.behind(connection)
    if connection.kind == "duckdb" and not connection.option("remote"):
        from runner.warehouse.duckdb import DuckDbWarehouse

        return DuckDbWarehouse(connection)
    from runner.warehouse.other import OtherWarehouse

    return OtherWarehouse(connection)
