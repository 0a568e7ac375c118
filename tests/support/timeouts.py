"""The short timeouts after which a request succeeds without the cache, without recall or without a vector.

A slow machine can deschedule a process for longer than these, and a test would then see the degraded result.
"""

EXTENDED_TIMEOUTS = dict.fromkeys(
    (
        "turnkeep_core.application.memory_search._EMBEDDING_TIMEOUT_SECONDS",
        "turnkeep_core.application.recall.RECALL_TIMEOUT_SECONDS",
        "turnkeep_core.application.search._RECALL_EMBEDDING_TIMEOUT_SECONDS",
        "turnkeep_core.application.search._SEARCH_EMBEDDING_TIMEOUT_SECONDS",
        "turnkeep_core.redis.node.COMMAND_TIMEOUT_SECONDS",
        "turnkeep_core.redis.persistence._TIMEOUT_SECONDS",
        "turnkeep_core.redis.router.COMMAND_TIMEOUT_SECONDS",
    ),
    30,
)
REAL_TIMEOUTS = {}
