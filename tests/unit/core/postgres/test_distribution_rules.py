"""The rules of docs/schema.md that can be checked without a Citus cluster. Each is shown a statement that breaks it."""

import re
from importlib import import_module
from pkgutil import walk_packages

import pytest

from turnkeep_core import repositories
from turnkeep_core.postgres.distribution import REFERENCE_TABLES
from turnkeep_core.postgres.migrator import SQL_DIRECTORY, load_migrations


def strip_comments(sql):
    return re.sub(r"--.*", "", sql)


ROUTINES = strip_comments(load_migrations()[-1].sql)
SCHEMA = strip_comments((SQL_DIRECTORY / "schema.sql").read_text())
COLUMNS_BY_TABLE = dict(re.findall(r"CREATE TABLE turnkeep\.(\w+) \((.*?);", SCHEMA, re.DOTALL))
USER_TABLES = [
    "users",
    *(table for table, columns in COLUMNS_BY_TABLE.items() if re.search(r"\buser_id bytea", columns)),
]
LOCAL_TABLES = COLUMNS_BY_TABLE.keys() - {*USER_TABLES, *REFERENCE_TABLES}
PLPGSQL_FUNCTIONS = [
    name
    for name, language in re.findall(r"CREATE FUNCTION turnkeep\.(\w+).*?LANGUAGE (\w+)", ROUTINES, re.DOTALL)
    if language == "plpgsql"
]

USER_TABLE = rf"turnkeep\.(?:{'|'.join(USER_TABLES)}|live_\w+)\b"
READS_USER_TABLE = rf"(?:FROM|JOIN) {USER_TABLE}"
UPDATES_USER_TABLE = rf"\bUPDATE {USER_TABLE}"
CLOCK_FUNCTION = r"\b(?:now|statement_timestamp)\(\)"


def list_statements():
    scripts = [ROUTINES]
    for module in walk_packages(repositories.__path__, f"{repositories.__name__}."):
        for name, value in vars(import_module(module.name)).items():
            if "_SQL" in name:
                scripts += value.values() if isinstance(value, dict) else [value]
    # PL/pgSQL runs the query of an IF or a FOR separately from its body.
    statements = (part for script in scripts for part in re.split(r";|\b(?:THEN|LOOP)\n|\$\$", strip_comments(script)))
    return {" ".join(statement.split()) for statement in statements}


def build_matcher(*patterns):
    return lambda statement: all(re.search(pattern, statement) for pattern in patterns)


RULES = {
    "ctid": (build_matcher(r"\bctid\b"), "DELETE FROM turnkeep.turns WHERE ctid = $1"),
    "empty select list": (build_matcher(r"\b(?:SELECT|PERFORM) FROM\b"), "SELECT FROM turnkeep.users"),
    "SQL-standard function body": (build_matcher(r"\bBEGIN ATOMIC\b"), "CREATE FUNCTION f() BEGIN ATOMIC"),
    "table row as a parameter": (build_matcher(rf"\bp_\w+ {USER_TABLE}"), "CREATE FUNCTION f(p_user turnkeep.users)"),
    "recursive CTE": (
        build_matcher(r"\bWITH RECURSIVE\b", READS_USER_TABLE),
        "WITH RECURSIVE r AS (SELECT 1 FROM turnkeep.turns)",
    ),
    "row lock without a filter on one user": (
        build_matcher(
            READS_USER_TABLE,
            r"\bFOR (?:NO KEY )?UPDATE\b",
            r"^(?!.*\bWHERE \(?(?:\w\.)?(?:user_id|id)\b[\w, ]*\)? = \(?(?:\$\d|[pv]_\w|\w+\.user_id))",
        ),
        "SELECT 1 FROM turnkeep.users WHERE id = ANY ($1) FOR UPDATE",
    ),
    "function that runs a query, called from a query of user data": (
        build_matcher(READS_USER_TABLE, rf"turnkeep\.(?:{'|'.join(PLPGSQL_FUNCTIONS)})\("),
        "SELECT turnkeep.erase_user(tenant_id, id) FROM turnkeep.users",
    ),
    "join of user data and a table of the coordinator": (
        build_matcher(READS_USER_TABLE, rf"(?:FROM|JOIN) turnkeep\.(?:{'|'.join(LOCAL_TABLES)})\b"),
        "SELECT 1 FROM turnkeep.cleanups c JOIN turnkeep.erasures e ON e.parent = c.id",
    ),
    "subquery in the VALUES of an INSERT": (
        build_matcher(rf"INSERT INTO {USER_TABLE}.*\bVALUES\b.*\bSELECT\b"),
        "INSERT INTO turnkeep.users (id) VALUES ((SELECT $1))",
    ),
    "volatile function in an UPDATE": (
        build_matcher(UPDATES_USER_TABLE, r"\b(?:clock_timestamp|random|gen_random_uuid|generate_version)\("),
        "UPDATE turnkeep.users SET logical_clock = clock_timestamp()",
    ),
    "stable function in the CASE or coalesce of an UPDATE": (
        build_matcher(UPDATES_USER_TABLE, rf"(?:\bCASE\b(?:(?!\bEND\b).)*|\bcoalesce\([^()]*){CLOCK_FUNCTION}"),
        "UPDATE turnkeep.users SET sweep_at = coalesce(sweep_at, now())",
    ),
    "CASE with an operand in an UPDATE": (
        build_matcher(UPDATES_USER_TABLE, r"\bCASE (?!WHEN\b)"),
        "UPDATE turnkeep.turns SET seq = CASE seq WHEN 0 THEN 1 END",
    ),
    "batch that is joined without build_rows_sql": (
        build_matcher(READS_USER_TABLE, r"\bunnest\([^()]*\) (?:WITH ORDINALITY )?AS (?!batch\b)\w+ \(user_id\b"),
        "SELECT 1 FROM unnest($1::bytea[]) AS r (user_id) JOIN turnkeep.turns USING (user_id)",
    ),
}


@pytest.mark.parametrize("rule_name", RULES)
def test_no_statement_has(rule_name):
    is_violation, example = RULES[rule_name]
    assert is_violation(example)
    assert list(filter(is_violation, list_statements())) == []


@pytest.mark.parametrize("table", USER_TABLES[1:])
def test_every_unique_key_of_user_data_starts_with_the_user(table):
    assert re.findall(r"(?:PRIMARY KEY|UNIQUE)(?: \((\w+))?", COLUMNS_BY_TABLE[table]) == ["user_id"]
    assert not re.search(rf"UNIQUE INDEX \w+ ON turnkeep\.{table} \((?!user_id\b)", SCHEMA)
