"""Orders findings so that the most likely cause of missing memory comes first."""

from collections.abc import Sequence

from turnkeep.models import Finding

_RANKS_BY_LEVEL = {"failure": 0, "warning": 1, "note": 2, "ok": 3}

# These notes describe the normal progress of jobs. They rank last, after the `ok` finding.
_ROUTINE_CODES = frozenset({"summary_not_due", "facts_not_due", "under_way", "nothing_learnt"})

# Maps a cause to the notes that are only its symptoms, and whose suggested fixes would have no effect.
_SYMPTOM_CODES_BY_CAUSE = {
    "new_conversation_ids": ("summary_not_due",),
    "memory_disabled": ("facts_not_due", "nothing_learnt"),
    "no_worker": ("facts_not_due",),
}


def rank_findings(findings: Sequence[Finding]) -> list[Finding]:
    """Omit symptoms, and sort the rest by severity. Findings of equal rank keep their order."""
    symptom_codes = {code for finding in findings for code in _SYMPTOM_CODES_BY_CAUSE.get(finding.code, ())}
    return sorted(
        (finding for finding in findings if finding.code not in symptom_codes),
        key=lambda finding: (finding.code in _ROUTINE_CODES, _RANKS_BY_LEVEL[finding.level]),
    )
