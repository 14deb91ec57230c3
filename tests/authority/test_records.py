import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capwrap import Capability, PermissionDecision, PermissionExpansionRequest
from capwrap.authority.records import Constraints

ACTIONS = ["read", "write", "execute", "connect", "invoke"]
HELD = Capability("repair", "read", "/w/a.py", Constraints(), "forbidden", 100, "sha256:1")
REQUEST = PermissionExpansionRequest(HELD, (HELD,), "need", "why", "evidence", ("tried",), "risk")
DECISION = PermissionDecision(HELD, (HELD,), True, REQUEST, "deny")
FIELDS = [
    (HELD, "principal action resource constraints delegation expiry provenance"),
    (HELD.constraints, "arguments workflow_state task_id time count data_labels"),
    (DECISION, "requested currently_granted reason_required expansion decision"),
    (
        REQUEST,
        "requested_capability current_capabilities task_requirement why_insufficient evidence "
        "alternatives_attempted risk",
    ),
]
each_record = pytest.mark.parametrize("record", [HELD, REQUEST, DECISION], ids=lambda r: type(r).__name__)

names = st.text(min_size=1, max_size=5)
texts = st.lists(names, max_size=2).map(tuple)
counts = st.none() | st.integers(1, 99)
bounds = st.builds(
    Constraints, st.none() | texts, st.none() | names, st.none() | names, counts, counts, st.none() | texts
)
delegation = st.sampled_from(["allowed", "forbidden"])
capabilities = st.builds(
    Capability, names, st.sampled_from(ACTIONS), names, bounds, delegation, st.integers(0), names
)


@pytest.mark.parametrize(("record", "fields"), FIELDS)
def test_a_record_has_exactly_its_fields(record, fields):
    assert list(record._fields) == list(record.to_dict()) == fields.split()


@settings(max_examples=30, deadline=None, derandomize=True)
@given(capabilities, capabilities, names, texts)
def test_records_survive_json(wanted, held, text, tried):
    request = PermissionExpansionRequest(wanted, (held,), text, text, text, tried, text)
    denied = PermissionDecision(wanted, (held,), True, request, "deny")
    for record in (wanted, request, denied, PermissionDecision(wanted, (held,), False, None, "grant")):
        assert type(record).from_json(record.to_json()) == record
        assert json.loads(record.to_json()) == record.to_dict()


@each_record
def test_a_record_cannot_be_changed(record):
    with pytest.raises(AttributeError):
        setattr(record, record._fields[0], None)


@each_record
def test_an_extra_field_is_refused(record):
    with pytest.raises(ValueError, match='unknown field "note"'):
        type(record).from_dict({**record.to_dict(), "note": ""})


@each_record
def test_each_missing_or_mistyped_field_is_refused_by_name(record):
    whole = record.to_dict()
    for field in whole:
        for broken in ({key: whole[key] for key in whole if key != field}, {**whole, field: 1.5}):
            with pytest.raises(ValueError, match=field):
                type(record).from_dict(broken)


@pytest.mark.parametrize(
    ("record", "field", "value"),
    [
        (HELD, "action", "delete"),
        (HELD, "action", "READ"),
        (HELD, "delegation", "maybe"),
        (HELD, "principal", ""),
        (HELD, "expiry", True),
        (HELD, "constraints", {"colour": "red"}),
        (REQUEST, "alternatives_attempted", [1]),
        (DECISION, "decision", "ask"),
        (DECISION, "reason_required", False),
        (DECISION, "expansion", None),
    ],
)
def test_a_value_outside_the_contract_is_refused(record, field, value):
    with pytest.raises(ValueError, match=field):
        type(record).from_dict({**record.to_dict(), field: value})


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (HELD.to_json()[:-1] + ', "action": "write"}', "appears twice"),
        (HELD.to_json().replace("100", "NaN"), "NaN"),
        ("[" * 200_000, "nested too deeply"),
        ("[]", "expected an object"),
    ],
    ids=["repeat", "nan", "deep", "list"],
)
def test_json_that_could_be_read_two_ways_or_not_at_all_is_refused(text, problem):
    with pytest.raises(ValueError, match=problem):
        Capability.from_json(text)
