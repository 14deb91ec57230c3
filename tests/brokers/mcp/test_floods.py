"""What clients can make the proxy hold, alone and together."""

import select
import threading

import pytest

from capwrap.brokers.mcp import contract, conversation
from tests.support.mcp.peer import eventually

MEBIBYTE = 1 << 20


def test_an_endless_line_ends_the_connection(rig):
    client, server = rig.played()
    client.ask("ping", text="x" * (contract.MAX_CLIENT_MESSAGE - 100))
    assert server.receive()["method"] == "ping"
    client.stream.sendall(b"x" * (contract.MAX_CLIENT_MESSAGE + 1))
    assert "too large: a message is longer than 16 MiB" in client.receive()["error"]["message"]
    assert server.line() == b""


@pytest.mark.parametrize("item", [0, "a", [[]], {"b": 1}], ids=repr)
def test_a_message_with_too_many_values_ends_the_connection(rig, item):
    client, server = rig.played()
    client.ask("ping", text='\\\\",[{:' * 200_000, items=[item] * 24_000)
    assert len(server.receive()["params"]["items"]) == 24_000
    client.ask("ping", text="\\", items=[item] * contract.MAX_CLIENT_VALUES)
    assert "more than 100,000 values" in client.receive()["error"]["message"]
    assert server.line() == b""


def test_requests_in_flight_are_bounded(rig, table):
    client, server = rig.played()
    for _ in range(contract.MAX_IN_FLIGHT + 1):
        client.ask("ping")
    eventually(lambda: table.refusals)
    assert len(server.heard_from(client)) == contract.MAX_IN_FLIGHT


@pytest.mark.parametrize("item", [[], {}, "[]"], ids=repr)
def test_an_empty_container_counts_as_one_value(rig, item):
    client, server = rig.played()
    client.ask("ping", items=[item] * (contract.MAX_CLIENT_VALUES - 20))
    assert server.receive()["method"] == "ping"


@pytest.mark.parametrize("load", ["x" * MEBIBYTE, [0] * 20_000], ids=["text", "values"])
def test_what_all_clients_have_in_flight_is_bounded_until_it_is_answered(rig, monkeypatch, load):
    monkeypatch.setattr(conversation, "MAX_HELD", MEBIBYTE)
    (first, its_server), (second, server) = rig.played(), rig.played("other")
    request_id = first.ask("ping", load=load)
    its_server.receive()
    assert "take 1 MiB already" in second.request("ping")["error"]["message"]
    its_server.send(id=request_id, result={})
    first.receive()
    second.ask("ping")
    assert server.receive()["method"] == "ping"


def test_a_reply_counts_until_it_is_read(rig, monkeypatch):
    monkeypatch.setattr(conversation, "MAX_HELD", MEBIBYTE)
    (first, its_server), (second, server) = rig.played(), rig.played("other")
    first.ask("ping")
    its_server.answer(text="x" * 4 * MEBIBYTE)
    assert select.select([first.stream], [], [], 20)[0]
    assert "take 1 MiB already" in second.request("ping")["error"]["message"]
    first.receive()
    eventually(lambda: not first.connection.held())
    second.ask("ping")
    assert server.receive()["method"] == "ping"


@pytest.mark.parametrize("ending", [b"\n", None], ids=["finished", "abandoned"])
def test_long_messages_are_gathered_one_at_a_time_and_short_ones_pass_meanwhile(rig, ending):
    (stalled, _), (waiting, server), (quick, its_server) = rig.played(), rig.played(), rig.played()
    stalled.stream.sendall(b" " * 4 * MEBIBYTE)
    sender = threading.Thread(target=lambda: waiting.ask("ping", text="x" * 4 * MEBIBYTE))
    sender.start()
    quick.ask("ping")
    assert its_server.receive()["method"] == "ping"
    assert not select.select([server.stream], [], [], 0.3)[0]
    if ending:
        stalled.stream.sendall(ending)
    else:
        stalled.close()
    assert len(server.receive()["params"]["text"]) == 4 * MEBIBYTE
    sender.join()
