"""One refusal and its granted twin from each part whose own tests run only as an ordinary user."""

import json
import socket

import pytest

from tests.support.agents import echo_mcp_server
from tests.support.agents.refusing_proxy import RefusingProxy
from tests.support.box import succeeded
from tests.support.gate import Live
from tests.support.mcp.peer import text_of
from tests.support.mcp.product import Product
from tests.support.net.origin import Origin
from tests.support.net.site import BEARER, CURL, HOLDS_KEY, NAMES, Site

pytestmark = pytest.mark.timeout(90)


def profile(box, text):
    return "-p", box.write("task.toml", f'extends = ["shell"]\n{text}')


def test_the_gate_grants_only_what_may_be_asked_for(box):
    for name in ("docs/a.md", "docs/b.md"):
        box.write(name, f"text of {name}\n")
    session = Live(box, '[expand]\nread = ["docs"]\n[forbid]\nread = ["docs/b.md"]\n')
    for name in ("docs/a.md", "docs/b.md"):
        assert "text of" not in session.fails(f"capwrap open {name} || cat {name}")
        session.why("read", name)
    assert "forbids" in session.refused("read", "docs/b.md")
    assert session.request("read", "docs/a.md")["granted"]
    assert session.ok("capwrap open docs/a.md") == "text of docs/a.md"
    assert "text of" not in session.fails("capwrap open docs/b.md || cat docs/b.md")


def test_a_sub_agent_reads_only_what_its_parent_may_pass_on(box):
    box.write("own/file", "own\n")
    box.write("shared/file", "shared\n")
    parent = profile(box, 'needs.read = ["own", { resource = "shared", delegation = "allowed" }]')
    result = box.sh("cat own/file; capwrap run cat shared/file own/file", *parent)
    assert (result.returncode, result.stdout) == (1, "own\nshared\n"), result.stderr


def test_labelled_data_reaches_only_a_host_that_is_cleared_for_it(box, keep):
    origin = keep(Origin())
    host = f"localhost:{origin.port}"
    box.write("customers/list", "Acme\n")

    def send(cleared):
        text = f"""
            needs.read = ["customers"]
            needs.connect = [{{ resource = "{host}", data_labels = {cleared} }}]
            labels.secret = ["customers"]
        """
        return box.sh(f"{CURL} --fail http://{host}/ --data-binary @customers/list", *profile(box, text))

    assert "not cleared for data labelled secret" in send([]).stderr
    assert origin.connections == 0
    succeeded(send(["secret"]))
    assert [each.body for each in origin.requests] == [b"Acme\n"]


def test_only_a_granted_mcp_call_reaches_its_server(box, keep):
    product = keep(Product(box))
    product.program("echo", *echo_mcp_server.command(box))
    product.grant("tool:echo:shout")

    def call(name):
        params = {"name": name, "arguments": {"text": "Hello"}}
        line = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}) + "\n"
        return succeeded(box.sh("capwrap mcp echo", "--with", product.save(), input=line))

    assert text_of(json.loads(call("shout"))) == "HELLO"
    assert "hello" not in call("whisper")
    assert product.outcomes() == [("tool:echo:shout", "ok"), ("tool:echo:whisper", "denied")]


def test_a_secret_goes_only_to_its_host_and_only_when_granted(box, keep, company_ca):
    origin = keep(Origin(company_ca.server_context(*NAMES)))
    elsewhere = keep(RefusingProxy(socket.create_server(("127.0.0.1", 0))))
    site = Site(box, origin, company_ca, elsewhere)
    assert succeeded(site.sh(f"{CURL} https://api.test/", "--connect", "api.test:443")) == "ok"
    site.profile(HOLDS_KEY)
    both = f'{CURL} --header "Authorization: Bearer $API_KEY" https://api.test/ https://docs.test/'
    placeholder, replies = succeeded(site.sh(f"echo $API_KEY; {both}", "--connect", "docs.test:443")).split()
    assert replies == "okok"
    assert [header for _, _, header in site.seen()] == [None, BEARER, f"Bearer {placeholder}"]
    assert site.files_with_secret() == elsewhere.asked == []
