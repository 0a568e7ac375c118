"""The Python client. It imports no server code.

`operations` defines each method's request, and `transport` encodes and retries it and decodes the response. Neither
does I/O, so the synchronous and asynchronous clients in `clients` share both.
"""

from turnkeep.client.clients import AsyncClient, Client
from turnkeep.client.transport import Unreachable
from turnkeep.models import (
    Cleanup,
    Context,
    Conversation,
    DeadLetter,
    Fact,
    Finding,
    Hit,
    Message,
    Receipt,
    Source,
    Summary,
    Turn,
    User,
    Webhook,
    WebhookDelivery,
)

__all__ = [
    "AsyncClient",
    "Cleanup",
    "Client",
    "Context",
    "Conversation",
    "DeadLetter",
    "Fact",
    "Finding",
    "Hit",
    "Message",
    "Receipt",
    "Source",
    "Summary",
    "Turn",
    "Unreachable",
    "User",
    "Webhook",
    "WebhookDelivery",
]
