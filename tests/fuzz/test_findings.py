"""The fuzzer's seeds and findings, replayed, and the limits on what each parser takes."""

from pathlib import Path

import pytest

from tests.fuzz import targets

FINDINGS = Path(__file__).with_name("findings")
DEEP = 50_000


@pytest.mark.parametrize("target", targets.SEEDS, ids=lambda target: target.__name__)
def test_seeds_findings_and_their_prefixes_keep_the_invariants(target):
    inputs = [*targets.SEEDS[target], *(path.read_bytes() for path in FINDINGS.glob(f"{target.__name__}-*"))]
    for data in inputs:
        for end in range(len(data) + 1):
            assert target(data[:end]) is None


@pytest.mark.parametrize(
    ("target", "data"),
    [
        (targets.control_message, b"[" * DEEP),
        (
            targets.control_message,
            targets.request("tool:a:b", "X").replace(
                b'"X"', b'{"n":' + b'{"each":' * 800 + b'{"max":1}' + b"}" * 801
            ),
        ),
        (
            targets.mcp_message,
            b'{"jsonrpc":"2.0","method":"a","params":' + b'{"a":' * DEEP + b"1" + b"}" * (DEEP + 1),
        ),
        (targets.graphql_document, b"{a" * DEEP + b"}" * DEEP),
        (targets.tool_constraints, b'{"n":' + b'{"each":' * 800 + b'{"max":1}' + b"}" * 801 + b"\n{}"),
        (targets.http_rule, b"GET " + b"/**/a*a*" * 200 + b"\nGET " + b"/aaa" * 2000),
        (targets.exec_pattern, b"[* *]... " * 50 + b"b\n" + b"a\0" * 2000),
        (targets.host_name, b"a." * DEEP + b":1"),
    ],
    ids=lambda value: getattr(value, "__name__", "input"),
)
def test_deep_or_long_input_is_refused_or_judged_without_a_crash(target, data):
    assert target(data) is None
