"""What a run's BigQuery jobs cost."""

USD_PER_TIB = 6.25
WHAT_IT_COUNTS = (
    "Every query job that dbt saw finish, including hooks and the extra queries of a model. Failed and cancelled "
    f"jobs, loads, Python models and storage are not counted. The estimate is the US on-demand list price, "
    f"${USD_PER_TIB} per TiB, before the free tier; it does not apply under reservations. Under a row access policy "
    "BigQuery hides what a job billed. The whole size of each table that it read is then counted, and the figure says "
    "“at most”."
)


def at_most(is_bound: object) -> str:
    """What stands before a figure that may be a bound."""
    return "at most " if is_bound else ""


def estimated_usd(bytes_billed: float) -> float:
    return round(bytes_billed / 2**40 * USD_PER_TIB, 6)


def dollars(bytes_billed: float) -> str:
    usd = estimated_usd(bytes_billed)
    return "<$0.01" if bytes_billed and usd < 0.005 else f"${usd:,.2f}"
