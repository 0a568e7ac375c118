"""Committing the results of jobs."""

from datetime import datetime
from typing import Literal, NamedTuple

from turnkeep_core.domain.jobs import JobName
from turnkeep_core.postgres.database import Session

ADVANCE_WATERMARK_SQL = "SELECT turnkeep.advance_watermark($1, $2, $3, $4, $5, $6)"
STORE_RESULT_SQL = "SELECT turnkeep.{function}({placeholders})"

INSERT_DEAD_LETTER_SQL = """
INSERT INTO turnkeep.dead_letters (user_id, conversation_id, job, seq, cause)
VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING
"""


class FunctionCall(NamedTuple):
    """A call of a SQL function. `arguments` follow those of `WatermarkUpdate` and the generation."""

    function: Literal["store_keywords", "store_vectors", "store_summary"]
    arguments: tuple[object, ...]


class WatermarkUpdate(NamedTuple):
    """The arguments of `turnkeep.advance_watermark`."""

    user_id: bytes
    conversation_id: bytes
    input_version: int
    job_name: JobName
    expected_seq: int
    new_seq: int


async def advance_watermark(session: Session, update: WatermarkUpdate) -> bool:
    """Compare and set. Return False if the watermark is not `expected_seq` or the job's input is stale."""
    return bool(await session.fetchval(ADVANCE_WATERMARK_SQL, *update))


async def advance_watermark_and_store(
    session: Session, update: WatermarkUpdate, generation: datetime, call: FunctionCall
) -> bool:
    """Advance the watermark and, if that succeeds, execute `call`, in one round trip."""
    arguments = (*update, generation, *call.arguments)
    placeholders = ", ".join(f"${number}" for number, _ in enumerate(arguments, start=1))
    query = STORE_RESULT_SQL.format(function=call.function, placeholders=placeholders)
    return bool(await session.fetchval(query, *arguments))


async def insert_dead_letter(
    session: Session, *, user_id: bytes, conversation_id: bytes, job_name: JobName, seq: int, cause: str
) -> None:
    await session.execute(INSERT_DEAD_LETTER_SQL, user_id, conversation_id, job_name, seq, cause)
