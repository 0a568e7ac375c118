"""A tenant: the unit of isolation, with its own keys, settings and users."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b

from turnkeep_core.domain.tenant_settings import TenantSettings

_USER_ID_PREFIX_BYTES = 4


@dataclass(frozen=True, eq=False)
class Tenant:
    id: int
    name: str
    salt: bytes
    settings: TenantSettings
    api_key_id: str | None = None  # the key by which a request was authenticated; it is recorded on receipts

    def compute_hash(self, plaintext: bytes) -> bytes:
        """The hash is salted, so a receipt or a cache key cannot be matched against a list of likely ids."""
        return blake2b(plaintext, key=self.salt, digest_size=16).digest()

    def compute_key_id(self, user_id: bytes, fact_key: str) -> bytes:
        return self.compute_hash(b"fact" + user_id + fact_key.encode())

    def compute_agent_id(self, user_id: bytes, agent: str) -> bytes:
        return self.compute_hash(b"agent" + user_id + agent.encode())

    @cached_property
    def user_id_prefix(self) -> bytes:
        """Every user id starts with this, so a tenant's rows form one range of every index."""
        return self.user_id_bounds[0]

    @cached_property
    def sentinel_user_id(self) -> bytes:
        """Represents the whole tenant where a user id is required. It is unique across deployments."""
        return self.user_id_prefix + self.compute_hash(b"")

    @property
    def user_id_bounds(self) -> tuple[bytes, bytes]:
        """The exclusive lower and upper bounds of this tenant's user ids."""
        return compute_user_id_bounds(self.id)


def compute_user_id_bounds(tenant_id: int) -> tuple[bytes, bytes]:
    return tenant_id.to_bytes(_USER_ID_PREFIX_BYTES), (tenant_id + 1).to_bytes(_USER_ID_PREFIX_BYTES)


def extract_tenant_id(user_id: bytes) -> int:
    return int.from_bytes(user_id[:_USER_ID_PREFIX_BYTES])
