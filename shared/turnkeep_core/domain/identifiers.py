"""Users and conversations, by the caller's `external_id` and by the hashed `id` used in keys, queues and receipts."""

import re
from typing import NamedTuple, Self

from turnkeep import limits
from turnkeep.errors import BadRequest
from turnkeep_core.domain.tenant import Tenant

_FORBIDDEN_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff/]")


class UserRef(NamedTuple):
    tenant: Tenant
    external_id: str
    id: bytes

    @classmethod
    def from_external_id(cls, tenant: Tenant, external_id: str, param: str = "user") -> Self:
        id_hash = tenant.compute_hash(validate_identifier(external_id, param).encode())
        return cls(tenant, external_id, tenant.user_id_prefix + id_hash)

    def compute_conversation_id(self, external_id: str) -> bytes:
        return self.tenant.compute_hash(self.id + external_id.encode())


class ConversationRef(NamedTuple):
    user: UserRef
    external_id: str
    id: bytes

    @classmethod
    def from_external_id(cls, user: UserRef, external_id: str, param: str = "conversation") -> Self:
        return cls(user, external_id, user.compute_conversation_id(validate_identifier(external_id, param)))


def validate_identifier(identifier: str, param: str) -> str:
    """Return `identifier` unchanged, or raise `BadRequest` for the request parameter `param`."""
    if not 1 <= len(identifier) <= limits.MAX_ID_LENGTH:
        raise BadRequest(
            f"{param} must be 1 to {limits.MAX_ID_LENGTH} characters long, but has {len(identifier):,}.", param=param
        )
    if identifier in (".", "..") or _FORBIDDEN_CHARACTER_PATTERN.search(identifier):
        raise BadRequest(f"{param} may not hold '/' or control characters, and may not be '.' or '..'.", param=param)
    return identifier


def validate_agent(agent: str | None, param: str = "agent") -> str | None:
    return None if agent is None else validate_identifier(agent, param)
