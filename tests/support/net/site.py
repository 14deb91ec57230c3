"""A user whose profile leads a few names to one loopback origin, and declares a credential for the first.

Whatever else capwrap might ask for goes to a proxy that connects to nothing.
"""

import base64
import json
import textwrap

from tests.support.agents.search import files_holding

NAMES = ("api.test", "docs.test", "*.cdn.test", "xn--bcher-kva.test", "localhost")
SECRET = "sk-made-up-0123456789abcdef"
BEARER = f"Bearer {SECRET}"
HOLDS_KEY = '[needs]\ninvoke = ["credential:key"]\n'

CURL = "curl --silent --show-error --max-time 30"
STATUS = f"{CURL} --output /dev/null --write-out '%{{http_code}} '"


def basic(user):
    return "Basic " + base64.b64encode(f"{user}:{SECRET}".encode()).decode()


class Site:
    def __init__(self, box, origin, authority, elsewhere):
        self.box, self.origin = box, origin
        self.ca_file = box.write(box.outside / "ca.pem", authority.path.read_text())
        box.env |= {**elsewhere.env, "SSL_CERT_FILE": str(self.ca_file), "REAL_KEY": SECRET}
        mappings = "".join(f'"{name}:443" = "{origin.address}"\n' for name in NAMES[:-1])
        key = '[credentials.key]\nfrom = "env:REAL_KEY"\nhost = "api.test:443"\nenv = "API_KEY"\n'
        box.write("site.toml", f"[hosts]\n{mappings}{key}")
        self.options = ["--with", "site.toml"]

    def profile(self, text):
        """Give every later command this profile too, in place of the last one."""
        self.box.write("task.toml", textwrap.dedent(text))
        self.options[2:] = ["--with", "task.toml"]

    def sh(self, script, *options, **keywords):
        return self.run("sh", "-c", script, options=options, **keywords)

    def run(self, *command, options=(), **keywords):
        result = self.box.run(*command, options=[*self.options, *options], **keywords)
        assert SECRET not in result.stdout + result.stderr
        return result

    def ask(self, command, *arguments):
        return self.box.capwrap(command, *self.options, *arguments)

    def records(self, kind):
        """Those of the latest ledger."""
        records = map(json.loads, self.box.capwrap("log", "--json").stdout.splitlines())
        return [record for record in records if record["kind"] == kind]

    def seen(self, header="Authorization"):
        return [(each.method, each.target, each.headers[header]) for each in self.origin.requests]

    def files_with_secret(self):
        """Among ledgers, caches and private homes."""
        return files_holding(self.box.state, SECRET, basic("x-access-token")[6:], basic("user")[6:])
