"""After the set changes, `rejudge` cuts exactly the connections that it no longer allows."""

import http.client
import queue

import pytest

from tests.support.net.rig import ask
from tests.support.net.servers import Server, echo, read_all
from tests.support.net.table import Grant


def echoes(sock):
    sock.sendall(b"\0")
    return sock.recv(1) == b"\0"


@pytest.fixture
def stream(origin):
    """Opens an event stream, and gives the reply and the queue that feeds it."""
    events = queue.Queue()
    origin.default = lambda handler: handler.stream(iter(events.get, None))

    def start(rig):
        connection = rig.https("api.test")
        connection.request("GET", "/events")
        reply = connection.getresponse()
        events.put(b"before\n")
        assert reply.read1() == b"before\n"
        return reply, events

    yield start
    events.put(None)


def test_a_revoked_tunnel_is_cut_and_its_neighbour_is_not(launch, keep):
    names = ("a.test:7", "b.test:7")
    rig = launch(*names, hosts=dict.fromkeys(names, keep(Server(echo))))
    revoked, kept = map(rig.dial, names)
    assert echoes(revoked) and echoes(kept)
    assert rig.revoke(Grant("a.test:7")) == ["a.test:7"]
    assert read_all(revoked) == read_all(rig.dial("a.test:7")) == b""
    assert echoes(kept)
    assert (rig.authority.denied, rig.authority.failures) == (
        [("a.test:7", "no grant for connect a.test:7")],
        [],
    )


def test_a_tunnel_that_another_grant_still_covers_is_kept(launch, keep):
    rig = launch("a.db.test:7", "*.db.test:7", hosts={"a.db.test:7": keep(Server(echo))})
    sock = rig.dial("a.db.test:7")
    assert echoes(sock)
    assert rig.revoke(Grant("a.db.test:7")) == []
    assert echoes(sock)


def test_a_tunnel_is_cut_when_a_rule_comes_to_apply(launch, origin):
    rig = launch("api.test:443", hosts={"api.test:443": origin})
    connection = rig.https("api.test")
    assert ask(connection, "DELETE").status == 200
    rig.authority.grants.append(Grant("api.test:443", ("GET /**",)))
    assert rig.revoke(Grant("api.test:443")) == ["api.test:443"]
    assert read_all(connection.sock) == b""
    assert [rig.request("api.test", method).status for method in ("DELETE", "GET")] == [403, 200]


def test_a_stream_under_a_revoked_credential_stops(keyed, stream):
    reply, events = stream(keyed)
    assert keyed.revoke(keyed.authority.grants[0]) == ["api.test:443"]
    events.put(b"after\n")
    with pytest.raises((http.client.IncompleteRead, OSError)):
        reply.read1()
    assert keyed.authority.failures == []


def test_a_stream_outlives_the_count_that_it_spent(launch, origin, key, stream):
    rig = launch(Grant("api.test:443", (), "key", count=1), hosts={"api.test:443": origin}, credentials=[key])
    reply, events = stream(rig)
    assert rig.broker.rejudge() == []
    events.put(b"after\n")
    assert reply.read1() == b"after\n"


def test_the_next_request_on_an_idle_connection_meets_the_new_set(keyed, origin):
    connection = keyed.https("api.test")
    assert ask(connection).status == 200
    keyed.authority.grants.clear()
    assert (ask(connection).status, len(origin.requests)) == (403, 1)
