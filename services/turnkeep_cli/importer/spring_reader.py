"""Reads a CSV export of SPRING_AI_CHAT_MEMORY, the table of Spring AI's JDBC chat memory.

The table has one row for each message, in any order. Its columns are conversation_id, content, type and timestamp.
Newer versions add sequence_id, the message's position in its conversation. Spring AI Alibaba's ai_chat_memory has
an auto-increment id instead.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter

from turnkeep.errors import BadRequest
from turnkeep_cli.importer.id_format import IdFormat
from turnkeep_cli.importer.spring_order import order_rows
from turnkeep_cli.importer.spring_staging import MessageRow, group_rows
from turnkeep_cli.importer.staging import ParsedRecord
from turnkeep_cli.parsing.dialects import Dialect, parse_table_rows
from turnkeep_cli.parsing.tables import AmbiguousInputError, ErrorCallback, TableHeader, find_header, normalize_name
from turnkeep_cli.parsing.timestamps import TimestampParser, compute_fold_seconds
from turnkeep_core.domain.export_format import TurnLine

_REQUIRED_COLUMNS = {normalize_name(name): name for name in ("conversation_id", "content", "type", "timestamp")}


class SpringCsvReader:
    def __init__(
        self,
        id_format: IdFormat,
        timestamp_parser: TimestampParser,
        report_error: ErrorCallback,
        dialect: Dialect | None = None,
    ) -> None:
        self._id_format, self._timestamp_parser, self._report_error = id_format, timestamp_parser, report_error
        self._dialect = dialect
        self.tool_row_count = 0
        self.tied_row_count = 0  # rows with the same sort key as an earlier row of their conversation

    def read_records(self, lines: Iterator[str]) -> Iterator[ParsedRecord]:
        header = _read_header(lines)
        for table_rows in group_rows(self._parse_rows(header, lines)):
            rows = [row for row in table_rows if not _is_tool_row(row)]
            self.tool_row_count += len(table_rows) - len(rows)
            if not rows:
                continue
            try:
                ordered_rows, tie_count = order_rows(rows)
            except BadRequest as error:
                self._report_error(next(row.line_number for row in rows if row.fold_seconds), error.message)
                continue
            self.tied_row_count += tie_count
            is_single_save = _is_single_save(ordered_rows, len(table_rows))
            for record in _build_records(_group_into_turns(ordered_rows), self._timestamp_parser):
                yield record._replace(may_be_redated=is_single_save)

    def _parse_rows(self, header: TableHeader, lines: Iterator[str]) -> Iterator[MessageRow]:
        get_required_cells = itemgetter(*map(header.column_names.index, _REQUIRED_COLUMNS))
        order_column = next((name for name in ("sequenceid", "id") if name in header.column_names), None)
        order_index = header.column_names.index(order_column) if order_column else None
        split_id, normalize_role = lru_cache(4096)(self._id_format.split_id), lru_cache(64)(normalize_name)
        line_ending = header.text[len(header.text.rstrip("\r\n")) :] or "\n"
        for line_number, cells in parse_table_rows(header, lines, self._dialect, self._report_error):
            conversation_id, content, message_type, raw_timestamp = get_required_cells(cells)
            role = normalize_role(message_type)
            if role == "type":
                continue  # concatenated files repeat the header
            try:
                if role not in ("user", "assistant", "system", "tool"):
                    raise BadRequest(f"type must be USER, ASSISTANT, SYSTEM or TOOL, not {message_type[:40]!r}.")
                user, conversation = split_id(conversation_id)
                timestamp = self._timestamp_parser.parse_timestamp(raw_timestamp)
                order_cell = "0" if order_index is None else cells[order_index]
                sequence_id = _parse_sequence_id(order_cell, is_required=order_column == "sequenceid")
            except BadRequest as error:
                self._report_error(line_number, error.message)
                continue
            except AmbiguousInputError as error:
                raise error.add_line_number(line_number) from None
            yield MessageRow(
                user,
                conversation,
                sequence_id,
                timestamp.timestamp(),
                compute_fold_seconds(timestamp),
                line_number,
                raw_timestamp,
                role,
                content.replace(line_ending, "\n"),
            )


def _read_header(lines: Iterator[str]) -> TableHeader:
    header = find_header(lines, lambda column_names: len(_REQUIRED_COLUMNS.keys() & column_names) > 1)
    if header is None:
        raise AmbiguousInputError(
            f"The file has no header row with the columns {', '.join(_REQUIRED_COLUMNS.values())}. Export the table "
            "with a header, or pass --encoding if the file is not UTF-8. For JSON Lines, omit --id-format."
        )
    for normalized_name, name in _REQUIRED_COLUMNS.items():
        if (count := header.column_names.count(normalized_name)) != 1:
            error = AmbiguousInputError(f"The header must have exactly one column named {name}, but has {count}.")
            raise error.add_line_number(header.line_number)
    return header


def _parse_sequence_id(cell: str, *, is_required: bool) -> int | None:
    if (match := re.fullmatch(r"(\d{1,19})(?:[.,]0+)?", cell.strip())) and (number := int(match[1])) < 2**63:
        return number
    if is_required:
        raise BadRequest(f"sequence_id must be a non-negative 64-bit integer, not {cell[:40]!r}.")
    return None  # an id such as a UUID has no order


def _is_tool_row(row: MessageRow) -> bool:
    """Spring AI stores tool calls and tool results as rows without content."""
    return row.role == "tool" or (row.role == "assistant" and not row.content)


def _is_single_save(rows: list[MessageRow], table_row_count: int) -> bool:
    """Whether Spring AI 1 may have given all of a conversation's `rows` the time of its last save.

    A save dates consecutive rows at most one second apart. `table_row_count` includes the tool rows.
    """
    times = [row.unix_time for row in rows]
    return max(times) - min(times) <= table_row_count


def _group_into_turns(rows: list[MessageRow]) -> list[list[MessageRow]]:
    """A turn is a user message, with the system messages before it and the assistant messages after it."""
    turns: list[list[MessageRow]] = []
    for row in rows:
        if not turns or (row.role != "assistant" and turns[-1][-1].role != "system"):
            turns.append([])
        turns[-1].append(row)
    return turns


def _build_records(turns: list[list[MessageRow]], timestamp_parser: TimestampParser) -> Iterator[ParsedRecord]:
    """A turn's identity is only its roles and text, because Spring AI 1 rewrites every timestamp on each save.

    Spring AI keeps a sliding window of messages, so a later export can start with a reply that has no user message.
    """
    unanswered_texts = {row.content for turn in turns if (row := turn[-1]).role == "user"}
    for turn in turns:
        # The identity excludes system messages, which stay at the start of the window while the turns are evicted.
        identity_rows = [row for row in turn if row.role != "system"] or turn
        identity, first_row = [(row.role, row.content) for row in identity_rows], identity_rows[0]
        line = TurnLine(
            user=first_row.user,
            conversation=first_row.conversation,
            messages=[{"role": row.role, "content": row.content} for row in turn],
            created_at=timestamp_parser.parse_timestamp(first_row.raw_timestamp).replace(fold=first_row.fold),
        )
        is_answered = first_row.role == "user" and first_row.content not in unanswered_texts
        unanswered_identity = identity[:1] if is_answered else None
        is_orphan_reply = first_row.role == "assistant" and len(turns) > 1
        yield ParsedRecord(first_row.line_number, line, identity, unanswered_identity, is_orphan_reply)
