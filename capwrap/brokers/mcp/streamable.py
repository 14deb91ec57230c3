"""A server that is a URL: the client's side of Streamable HTTP, in both protocol styles.

Each message is one POST, on a thread of its own, since its reply may be a stream that lasts. They leave in
the order in which they were sent. In the `initialize` style there is also a session, a standing GET for what
the server says unasked, and resumption of a stream that breaks off.
"""

import http.client
import json
import queue
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from capwrap.authority.errors import CapwrapError
from capwrap.brokers.mcp import messages, mirror
from capwrap.brokers.mcp.address import parse_url
from capwrap.brokers.mcp.contract import MAX_BACKLOG, MAX_IN_FLIGHT, MAX_MESSAGE, Json, Link, Listener
from capwrap.brokers.mcp.endpoint import Endpoint, Tether, dial_directly
from capwrap.brokers.mcp.pipes import LineTooLong
from capwrap.brokers.mcp.sse import EventStream

_FAILURES = (OSError, http.client.HTTPException, LineTooLong, CapwrapError, ValueError)
_EVENTS = "text/event-stream"
_RECONNECTIONS = 3  # in a row that fail, before a stream is given up
_PARTING_SECONDS = 2.0
_HINTS = {401: "; check its credential"} | dict.fromkeys((301, 302, 307, 308), "; redirects are not followed")


class HttpServer:
    def __init__(
        self,
        url: str,
        header: Callable[[], tuple[bytes, bytes] | None] | None = None,
        scrub: Callable[[bytes], bytes] | None = None,
        tls: Callable[[], ssl.SSLContext] = ssl.create_default_context,
        dial: Callable[[str, int], socket.socket] = dial_directly,
        mapped: str | None = None,
    ) -> None:
        """`header` gives the credential, and `scrub` takes its echoes out of a message. Raises ValueError.

        `mapped` is where `dial` really leads, if not to the URL's host.
        """
        self.address = parse_url(url)
        if header:
            self.address.check_private(mapped)
        self.header, self.scrub, self.tls, self.dial = header, scrub, tls, dial

    def open(self, listener: Listener) -> Link:
        return _HttpLink(self, listener)


@dataclass(eq=False)
class _Post:
    message: Json
    body: bytes
    tag: object
    turn: threading.Event  # set once the message before has left
    gone: threading.Event = field(default_factory=threading.Event)
    tether: Tether = field(default_factory=Tether)

    @property
    def is_request(self) -> bool:
        return "method" in self.message and "id" in self.message


class _HttpLink:
    needs_list = True

    def __init__(self, server: HttpServer, listener: Listener) -> None:
        self._server, self._listener = server, listener
        self._endpoint = Endpoint(server.address, server.dial, server.tls)
        self._session: dict[str, str] = {}  # the headers that `initialize` settled
        self._mirrored: dict[str, mirror.Mirrored] = {}
        self._changed = threading.Condition()
        self._posts: set[_Post] = set()
        self._work: queue.SimpleQueue[_Post | None] = queue.SimpleQueue()
        self._workers = 0
        self._turn = threading.Event()
        self._turn.set()
        self._standing, self._is_listening = Tether(), False

    def send(self, message: Json, line: bytes, tag: object = None) -> None:
        if message.get("method") == "notifications/cancelled" and not self._session:
            return  # without a handshake, closing the request's stream is what cancels it
        with self._changed:
            if self._standing.is_cut.is_set():
                return
            post = _Post(message, line, tag, self._turn)
            self._turn = post.gone
            self._posts.add(post)
            self._work.put(post)
            if self._workers < min(len(self._posts), 3 * MAX_IN_FLIGHT):
                self._workers += 1
                threading.Thread(target=self._work_on, name="mcp-post", daemon=True).start()

    def withdraw(self, tag: object) -> None:
        with self._changed:
            for post in self._posts:
                if post.tag is tag:
                    post.tether.cut()

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(self._has_room)

    def _has_room(self) -> bool:
        unsent = [len(post.body) for post in self._posts if not post.gone.is_set()]
        return self._standing.is_cut.is_set() or (len(unsent) < MAX_IN_FLIGHT and sum(unsent) <= MAX_BACKLOG)

    def stop(self) -> None:
        with self._changed:
            self._standing.cut()
            for post in self._posts:
                post.tether.cut()
            self._changed.notify_all()

    def close(self) -> None:
        for _ in range(self._workers):
            self._work.put(None)
        if "Mcp-Session-Id" in self._session:
            tether = Tether()
            parting = threading.Thread(target=self._end_session, args=(tether,), daemon=True)
            parting.start()
            parting.join(_PARTING_SECONDS)
            tether.cut()
        self._endpoint.close()

    def _end_session(self, tether: Tether) -> None:
        with suppress(*_FAILURES), self._endpoint.request("DELETE", self._headers({}), None, tether):
            pass

    def _headers(self, message: Json) -> dict[str, str]:
        headers = {"Accept": f"application/json, {_EVENTS}"}
        if message:
            headers["Content-Type"] = "application/json"
        if "method" in message and (version := messages.version_of(message)):
            headers |= mirror.headers(message, version, self._mirrored)
        elif message.get("method") != "initialize":
            headers |= self._session
        if credential := self._server.header and self._server.header():
            headers[credential[0].decode("latin-1")] = credential[1].decode("latin-1")
        return headers

    def _work_on(self) -> None:
        while post := self._work.get():
            post.turn.wait()
            reason = "its reply held no answer"
            try:
                reason = self._post(post) or reason
            except _FAILURES as error:
                reason = _describe(error)
            finally:
                self._pass_turn(post)
                with self._changed:
                    self._posts.remove(post)
                if post.is_request:
                    self._listener.unanswered(post.message["id"], reason)

    def _pass_turn(self, post: _Post) -> None:
        with self._changed:
            post.gone.set()
            self._changed.notify_all()

    def _post(self, post: _Post) -> str | None:
        """Carry one message and its reply. Returns what the server had against it."""
        if post.tether.is_cut.is_set():
            return None
        method, headers, events = post.message.get("method"), self._headers(post.message), EventStream()
        # A notification must have been taken before the next message leaves; a request need only have left.
        sent = (lambda: self._pass_turn(post)) if post.is_request else lambda: None
        with self._endpoint.request("POST", headers, post.body, post.tether, sent) as response:
            if response.status == 404 and "Mcp-Session-Id" in headers:
                self._listener.server_gone("it has ended the session")
            if response.status >= 300:
                return self._take_rejection(post, response)
            if method == "initialize":
                session = response.getheader("Mcp-Session-Id")
                self._session = {"Mcp-Session-Id": session} if session else {}
            if post.is_request and response.headers.get_content_type() == _EVENTS:
                self._read_events(response, events, post)
            elif (body := _read_whole(response)) and post.is_request:
                self._deliver(body, post)
        if method == "notifications/initialized" and not self._is_listening:
            self._is_listening = True
            threading.Thread(target=self._follow, args=(EventStream(), None), daemon=True).start()
        elif events.last_id and self._session:
            self._follow(events, post)
        return None

    def _take_rejection(self, post: _Post, response: http.client.HTTPResponse) -> str:
        """Pass on a JSON-RPC error, by which clients tell the two styles apart. It often lacks its id."""
        with suppress(messages.BadMessage):
            answer = messages.parse(_read_whole(response))
            if post.is_request and "error" in answer:
                self._deliver(messages.encode(answer | {"id": post.message["id"]}).rstrip(), None)
        return f"it answered HTTP {response.status}{_HINTS.get(response.status, '')}"

    def _read_events(
        self, response: http.client.HTTPResponse, events: EventStream, post: _Post | None
    ) -> None:
        is_resumed = bool(events.last_id)
        events.restart()
        with suppress(http.client.IncompleteRead, ConnectionResetError):  # which is resumed like any end
            while chunk := response.read1(256 * 1024):
                for data in events.feed(chunk):
                    self._deliver(data, post)
                if is_resumed and post and not self._listener.awaits(post.message["id"]):
                    return  # servers end a POST's stream after the answer, but not always a GET's

    def _follow(self, events: EventStream, post: _Post | None) -> None:
        """Resume a request's stream until it is answered, or else keep the standing stream open."""
        tether, failures = post.tether if post else self._standing, 0
        pause = events.retry_seconds if post else 0
        while failures < _RECONNECTIONS and (not post or self._listener.awaits(post.message["id"])):
            if tether.is_cut.wait(pause):
                return
            resume = {"Last-Event-ID": events.last_id.decode("latin-1")} if events.last_id else {}
            failures += 1
            with suppress(*_FAILURES):
                headers = self._headers({}) | resume | {"Accept": _EVENTS}
                with self._endpoint.request("GET", headers, None, tether) as response:
                    if response.status != 200 or response.headers.get_content_type() != _EVENTS:
                        return
                    self._read_events(response, events, post)
                    failures = 0
            pause = max(events.retry_seconds, 0.05)

    def _deliver(self, data: bytes, post: _Post | None) -> None:
        if scrub := self._server.scrub:
            data = _scrubbed(data, scrub)
        if post and post.message["method"] in ("initialize", "tools/list"):
            with suppress(messages.BadMessage):
                self._learn(messages.member(messages.parse(data), "result"), post)
        self._listener.from_server(data)

    def _learn(self, result: Json, post: _Post) -> None:
        if post.message["method"] == "initialize" and isinstance(
            version := result.get("protocolVersion"), str
        ):
            self._session = self._session | {"MCP-Protocol-Version": mirror.header_value(version)}
        for tool in result["tools"] if isinstance(result.get("tools"), list) else ():
            if isinstance(tool, dict) and isinstance(tool.get("name"), str):
                schema = messages.member(tool, "inputSchema")
                self._mirrored[tool["name"]] = list(mirror.mirrored_arguments(schema))


def _read_whole(response: http.client.HTTPResponse) -> bytes:
    body = response.read(MAX_MESSAGE + 1)
    if len(body) > MAX_MESSAGE:
        raise LineTooLong
    return body.strip()


def _scrubbed(data: bytes, scrub: Callable[[bytes], bytes]) -> bytes:
    """Encoders escape `/`, `+` or `=` at will, which would hide an echo from a search of the bytes."""
    data = scrub(data)
    if b"\\/" in data or b"\\u00" in data:
        with suppress(ValueError, RecursionError):
            plain = json.dumps(json.loads(data)).encode()
            if (clean := scrub(plain)) != plain:
                return clean
    return data


def _describe(error: Exception) -> str:
    """http.client's errors can quote a header or the reply, either of which may hold the credential."""
    if isinstance(error, OSError | LineTooLong | CapwrapError):
        return f"the exchange with it broke down: {error}"
    return f"the exchange with it broke down ({type(error).__name__})"
