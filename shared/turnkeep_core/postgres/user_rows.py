"""Statements that join a batch of rows, from several users, to the tables of user data.

Stock PostgreSQL runs such a statement once for the whole batch. Citus can plan it only for a constant user id, so
there it runs once for each user, whose id is then also passed as a parameter of its own.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from turnkeep_core.postgres.database import Row, Session, Values, parse_row_count


def build_rows_sql(columns: str, *, first_parameter: int = 1) -> str:
    """Return a subquery for the batch. `columns`, such as "user_id bytea, seq int", must start with `user_id`.

    The subquery also has `row_index`, the index of the row in the batch. `first_parameter` is the number that follows
    the statement's own parameters.
    """
    names, types = zip(*(column.split() for column in f"{columns}, row_index int".split(",")), strict=True)
    assert names[0] == "user_id"
    arrays = ", ".join(f"${number}::{name}[]" for number, name in enumerate(types, start=first_parameter + 1))
    # The planner replaces `user_id` with the parameter's value throughout the statement, unless that value is null.
    return f"""(
        SELECT coalesce(${first_parameter}::bytea, user_id) AS user_id, {", ".join(names[1:])}
        FROM unnest({arrays}) AS batch ({", ".join(names)})
    )"""


async def fetch_with_rows(session: Session, query: str, *arguments: Any, rows: Iterable[Values]) -> list[Row]:
    """Run `query`, which contains `build_rows_sql`. Only the results of one user have a defined order."""
    return [row for batch in _split_batch(session, rows) for row in await session.fetch(query, *arguments, *batch)]


async def execute_with_rows(session: Session, query: str, *arguments: Any, rows: Iterable[Values]) -> int:
    """Run `query`, which contains `build_rows_sql`, and return the number of affected rows."""
    command_tags = [await session.execute(query, *arguments, *batch) for batch in _split_batch(session, rows)]
    return sum(map(parse_row_count, command_tags))


def _split_batch(session: Session, rows: Iterable[Values]) -> Iterator[tuple[Any, ...]]:
    """Yield the subquery's arguments for each execution: a user id or None, and then an array for each column."""
    indexed_rows = [(*row, row_index) for row_index, row in enumerate(rows)]
    if session.is_distributed:
        for user_id, user_rows in groupby(sorted(indexed_rows, key=lambda row: row[0]), key=lambda row: row[0]):
            yield user_id, *zip(*user_rows, strict=True)
    elif indexed_rows:
        yield None, *zip(*indexed_rows, strict=True)
