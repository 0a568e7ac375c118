"""Rules for the SQL that can be checked without a server."""

import ast
import re
from pathlib import Path

from turnkeep_core.postgres.migrator import load_migrations

ROOT = Path(__file__).parents[4]
CORE_DIRECTORY = ROOT / "shared/turnkeep_core"
SOURCE_FILES = [
    path for name in ("clients/python", "shared", "services", "workers") for path in (ROOT / name).rglob("*.py")
]
QUERY_PATTERN = re.compile(
    r"\b(?:SELECT|FROM|INTO|UPDATE|JOIN) turnkeep\.|\bSET LOCAL\b|\bpg_[a-z_]+\(|\bcurrent_setting\("
)

RELEASED_CHECKSUM_PREFIXES = {
    "001_tables": "292dc90befdd1f98",
    "002_search": "4ca18a74c74a533c",
    "003_events": "d5049c99c36e305a",
    "004_erasing": "608742de3bbad450",
    "005_writing": "ffbec5a94c4131e9",
    "006_reading": "d76c7f355436d2f4",
    "007_activity": "57bf02f57a55739f",
    "008_deriving": "c7021cafc745c3b0",
}


def list_string_literals(path):
    nodes = ast.walk(ast.parse(path.read_bytes()))
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def is_storage_module(path):
    return path.is_relative_to(CORE_DIRECTORY / "repositories") or path.is_relative_to(CORE_DIRECTORY / "postgres")


def test_released_migrations_are_unchanged():
    checksum_prefixes = {migration.name: migration.checksum[:16] for migration in load_migrations()}
    assert {name: checksum_prefixes.get(name) for name in RELEASED_CHECKSUM_PREFIXES} == RELEASED_CHECKSUM_PREFIXES


def test_only_repositories_contain_sql():
    other_modules = [path for path in SOURCE_FILES if not is_storage_module(path)]
    assert [path for path in other_modules if any(map(QUERY_PATTERN.search, list_string_literals(path)))] == []
