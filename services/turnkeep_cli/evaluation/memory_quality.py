"""Extraction precision and recall, and the stale share of prompts, measured through the public API."""

from dataclasses import dataclass, field

from turnkeep import Client
from turnkeep_cli.evaluation.prompt_coverage import IndexesByTurn, find_cited_indexes
from turnkeep_cli.evaluation.search import EvaluationCase

_LABELS_BY_MEASURE = {"extraction_recall": "Recall", "extraction_precision": "Precision", "stale_share": "Stale share"}


@dataclass
class MemoryQuality:
    """Accumulates one outcome for each labelled message, stored memory and outdated message."""

    outcomes_by_measure: dict[str, list[bool]] = field(
        default_factory=lambda: {measure: [] for measure in _LABELS_BY_MEASURE}
    )

    def measure_case(self, client: Client, user_id: str, case: EvaluationCase, indexes_by_turn: IndexesByTurn) -> None:
        """The messages of `case` must be stored under `user_id`. A measure is skipped if `case` lacks its labels."""
        outcomes = self.outcomes_by_measure
        labelled_indexes = {
            index for index, message in enumerate(case.messages) if message.has_memory and message.role == "user"
        }
        if labelled_indexes:
            memories = list(client.memories(user_id, history=True))
            cited_indexes = find_cited_indexes(memories, case, indexes_by_turn)
            outcomes["extraction_recall"] += [index in cited_indexes for index in labelled_indexes]
            outcomes["extraction_precision"] += [
                not labelled_indexes.isdisjoint(find_cited_indexes([memory], case, indexes_by_turn))
                for memory in memories
            ]
        for question in case.questions:
            if question.outdated:
                context = client.context(user_id, "new", question.query, track_read=False)
                cited_indexes = find_cited_indexes([*context.facts, *context.memories], case, indexes_by_turn)
                outcomes["stale_share"] += [index in cited_indexes for index in question.outdated]

    def compute_percentages(self) -> dict[str, float]:
        return {
            measure: round(100 * sum(outcomes) / len(outcomes), 1)
            for measure, outcomes in self.outcomes_by_measure.items()
            if outcomes
        }

    def format_lines(self) -> list[str]:
        lines = []
        for measure, percentage in self.compute_percentages().items():
            outcomes = self.outcomes_by_measure[measure]
            lines.append(
                f"  {_LABELS_BY_MEASURE[measure]:<12}{percentage:5.1f}% ({sum(outcomes):,} of {len(outcomes):,})"
            )
        return ["Memories", *lines] if lines else []
