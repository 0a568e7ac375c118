import json

import msgspec
import pytest

from turnkeep_core.repositories.erasures import parse_receipt

TARGET = {
    "user": "0" * 40,
    "conversation": "a" * 32,
    "key": None,
    "first_seq": 2,
    "last_seq": 2,
    "since": "2027-01-05T09:00:00.684511Z",
    "cutoff": "2027-01-05T09:30:00Z",
}
RECEIPT = {
    "id": "6f0c1d5e-8a44-4b0e-9d53-0f2a7c1e9b77",
    "status": "pending",
    "scope": "turns",
    "reason": "requested",
    "removed": {"turns": 1},
    "remaining": None,
    "requested_at": "2027-01-05T09:30:00Z",
    "finished_at": None,
    "target": TARGET,
}


@pytest.mark.parametrize("fields", [{}, {"requested_by": "key_0a1b2c3d4e5f"}], ids=["released", "current"])
def test_valid_receipt_round_trips(fields):
    assert msgspec.to_builtins(parse_receipt(json.dumps(RECEIPT | fields))) == RECEIPT | {"requested_by": None} | fields


@pytest.mark.parametrize(("field", "value"), [("status", "failed"), ("scope", "all"), ("reason", "expired")])
def test_invalid_field_is_rejected(field, value):
    with pytest.raises(msgspec.DecodeError, match=field):
        parse_receipt(json.dumps(RECEIPT | {field: value}))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("user", "0" * 32),
        ("conversation", ""),
        ("key", "z" * 32),
        ("first_seq", 0),
        ("last_seq", 2**31),
        ("since", "yesterday"),
        ("cutoff", "2027-01-05T09:30:00"),
        ("cutoff", None),
    ],
)
def test_invalid_target_field_is_rejected(field, value):
    with pytest.raises(msgspec.DecodeError, match=field):
        parse_receipt(json.dumps(RECEIPT | {"target": TARGET | {field: value}}))


@pytest.mark.parametrize("missing_field", TARGET)
def test_missing_target_field_is_rejected(missing_field):
    target = {field: value for field, value in TARGET.items() if field != missing_field}
    with pytest.raises(msgspec.DecodeError, match=missing_field):
        parse_receipt(json.dumps(RECEIPT | {"target": target}))
