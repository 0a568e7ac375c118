"""Sizes for estimating the number of model calls that an import or a rebuild needs."""

from turnkeep_core.derivation.transcript import MIN_CHUNK_TOKENS

BYTES_PER_TOKEN = 4  # average over stored messages


def estimate_bytes_per_call(input_tokens: int) -> int:
    return BYTES_PER_TOKEN * max(input_tokens, MIN_CHUNK_TOKENS)
