"""Pages that are bounded by both row count and bytes."""


def build_page_sql(
    rows_sql: str, *, order_by: str | None, row_bytes: str, max_rows: int | str, max_bytes: int | str
) -> str:
    """Wrap `rows_sql` so that the page ends at `max_rows` rows, or with the row that reaches `max_bytes`.

    `order_by` and `row_bytes` are SQL over the columns of `rows_sql`. With `order_by=None` the rows keep the order
    in which `rows_sql` returns them, and are not sorted again.
    Each row gains the column `has_next`, which is true if `rows_sql` has a row after it.
    """
    ordering = f"ORDER BY {order_by}" if order_by else ""
    return f"""
    SELECT * FROM (
        SELECT *, lead(true, 1, false) OVER preceding_rows AS has_next,
            sum({row_bytes}) OVER preceding_rows - ({row_bytes}) AS preceding_bytes
        FROM ({rows_sql}) candidates
        WINDOW preceding_rows AS ({ordering} ROWS UNBOUNDED PRECEDING) {ordering} LIMIT {max_rows}
    ) page WHERE preceding_bytes < {max_bytes} {ordering}
    """
