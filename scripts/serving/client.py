"""A server on a port of its own, and a client that costs the machine little."""

import http.client
import json
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

CHAT = "/v1/chat/completions"


@dataclass
class Streamed:
    sent: float
    times: list[float] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def first_token_seconds(self) -> float:
        return self.times[0] - self.sent

    @property
    def tokens(self) -> int:
        return self.usage["completion_tokens"]


@dataclass
class Server:
    port: int
    pid: int

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)

    def call(self, method: str, route: str, body: str | bytes | None = None) -> tuple[int, bytes]:
        with closing(self.connect()) as connection:
            connection.request(method, route, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()

    def chat(self, messages: str | list[dict[str, str]], leave_after: int = -1, **more: Any) -> Streamed:
        """Streams a reply. With `leave_after`, hangs up after so many pieces of it."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}, **more}
        with closing(self.connect()) as connection:
            reply = Streamed(time.perf_counter())
            connection.request("POST", CHAT, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"{response.status}: {response.read()!r}")
            while len(reply.times) != leave_after and (line := response.readline()):
                chunk = json.loads(line[6:]) if line.startswith(b"data: {") else {"choices": []}
                reply.usage = chunk.get("usage") or reply.usage
                for choice in chunk["choices"]:
                    reply.finish_reason = choice["finish_reason"]
                    if text := choice["delta"].get("content"):
                        reply.times.append(time.perf_counter())
                        reply.text += text
            return reply


@contextmanager
def serving(*command: object, timeout: float = threading.TIMEOUT_MAX) -> Iterator[Server]:
    """Kills the server if it still runs after `timeout` seconds."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--port", str(port)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        watchdog = threading.Timer(timeout, process.kill)
        watchdog.start()
        try:
            server = Server(port, process.pid)
            while not _is_healthy(server):
                if process.poll() is not None:
                    raise RuntimeError(f"{arguments} ended with {process.returncode}")
                time.sleep(0.1)
            yield server
        finally:
            watchdog.cancel()
            process.terminate()


def _is_healthy(server: Server) -> bool:
    try:
        return server.call("GET", "/health")[0] == 200
    except ConnectionError:
        return False
