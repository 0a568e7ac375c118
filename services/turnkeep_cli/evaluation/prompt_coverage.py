"""Prompt coverage: the share of a question's evidence that a new conversation's prompt holds."""

from collections.abc import Iterable, Mapping

from turnkeep.models import Context, Fact, Memory
from turnkeep_cli.evaluation.search import EvaluationCase

# Model-written greetings and general questions, for which a prompt should recall nothing.
UNRELATED_INPUTS = (
    "Good afternoon!",
    "Cheers, that helps",
    "How are you doing today?",
    "Morning! Ready to start?",
    "您好",
    "嗯嗯，知道了",
    "你今天过得怎么样？",
    "What is the chemical symbol for gold?",
    "How do airplanes stay in the air?",
    "Who painted the Mona Lisa?",
    "How do I sharpen a kitchen knife?",
    "Explain Bayes' theorem simply.",
    "What does a central bank do?",
    "Write a limerick about a llama.",
    "飞机为什么能飞？",
    "《红楼梦》的作者是谁？",
    "人体有多少块骨头？",
    "帮我算一下144的平方根",
    "怎么疏通下水道？",
    "我想了解一下区块链的原理",
)

type IndexesByTurn = Mapping[tuple[str, int], list[int]]  # from a conversation and seq to indexes of `case.messages`


def find_covered_indexes(context: Context, case: EvaluationCase, indexes_by_turn: IndexesByTurn) -> set[int]:
    """Return the indexes of the messages that `context` recalls, or that one of its facts or memories cites."""
    cited_indexes = find_cited_indexes([*context.facts, *context.memories], case, indexes_by_turn)
    return cited_indexes | {indexes_by_turn[hit.conversation, hit.seq][hit.index] for hit in context.recalled}


def find_cited_indexes(
    memories: Iterable[Fact | Memory], case: EvaluationCase, indexes_by_turn: IndexesByTurn
) -> set[int]:
    return {
        index
        for memory in memories
        for source in memory.sources
        if source.conversation and source.seq
        for index in indexes_by_turn[source.conversation, source.seq]
        if case.messages[index].role == "user"  # a turn of the case has at most one
    }
