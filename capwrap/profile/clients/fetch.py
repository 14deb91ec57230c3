"""One GET, through the user's proxy if there is one. Redirects are reported and never followed."""

import http.client
import os
import ssl
from collections.abc import Mapping, Sequence
from pathlib import Path

from capwrap.profile.clients.urls import Url, parse_url

TIMEOUT = 5
MAX_BODY = 1 << 20


def fetch(
    url: Url, headers: Mapping[str, str], env: Mapping[str, str], ca_files: Sequence[Path]
) -> tuple[int, str, str]:
    """Return the status, the Location header and the start of the body. Every failure is an OSError."""
    proxy, login = _proxy(url, env)
    peer = proxy or url
    to_proxy = {"Proxy-Authorization": f"Basic {login}"} if login else {}
    connection: http.client.HTTPConnection
    target = url.path
    if url.scheme == "https":
        context = _context(env, ca_files)
        connection = http.client.HTTPSConnection(peer.host, peer.port, timeout=TIMEOUT, context=context)
        if proxy:
            connection.set_tunnel(url.host, url.port, to_proxy)
    else:
        connection = http.client.HTTPConnection(peer.host, peer.port, timeout=TIMEOUT)
        if proxy:
            target, headers = url.text, {**headers, **to_proxy}
    try:
        connection.request("GET", target, headers={"User-Agent": "capwrap", **headers})
        reply = connection.getresponse()
        return reply.status, reply.getheader("Location", ""), reply.read(MAX_BODY).decode(errors="replace")
    except ssl.SSLCertVerificationError as error:
        raise OSError(f"its certificate is not trusted ({error.verify_message})") from None
    except (http.client.HTTPException, ValueError) as error:
        # The text of these can quote a header.
        raise OSError(f"not a valid HTTP exchange ({type(error).__name__})") from None
    finally:
        connection.close()


def _proxy(url: Url, env: Mapping[str, str]) -> tuple[Url | None, str | None]:
    variable = f"{url.scheme}_proxy"
    proxy = env.get(variable) or env.get(variable.upper())
    exempt = (env.get("no_proxy") or env.get("NO_PROXY", "")).lower().replace(",", " ").split()
    direct = any(
        name in ("*", url.address) or f".{url.host}".endswith(f".{name.lstrip('.')}") for name in exempt
    )
    if not proxy or direct or url.loopback:
        return None, None
    return parse_url(proxy if "://" in proxy else f"http://{proxy}", f"${variable.upper()}")


def _context(env: Mapping[str, str], ca_files: Sequence[Path]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    for path in [env.get("SSL_CERT_FILE", ""), *map(str, ca_files)]:
        if os.path.isfile(path):
            context.load_verify_locations(path)
    return context
