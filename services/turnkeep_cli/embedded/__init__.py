"""Real PostgreSQL and Valkey servers as child processes, for `turnkeep up` and the tests."""

from turnkeep_cli.embedded.postgres import Postgres
from turnkeep_cli.embedded.valkey import Valkey

__all__ = ["Postgres", "Valkey"]
