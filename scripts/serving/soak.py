"""32 clients that chat, hang up and send nonsense. Each reply must be what its request gets alone. Linux only.

python scripts/serving/soak.py ORTQ MODEL [MINUTES]
"""

import json
import random
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from client import CHAT, Server, serving

CLIENTS = 32
REQUESTS = 48
MALFORMED = [
    b'{"messages": [{"role": "user", "content": "cut o',
    b'{"messages": "a"}',
    b"\xff\xfe\x00",
    b"[" * 9999,
    b'{"messages": [{"role": "user", "content": "a"}], "regex": "(("}',
    json.dumps({"messages": [{"role": "user", "content": "a " * 20_000}]}).encode(),
]


def request(number: int) -> dict[str, Any]:
    """Each has a text of its own, after one of three system prompts."""
    system = {"role": "system", "content": f"You are helper {number % 3}. " + "Answer briefly. " * 10 * (number % 3)}
    user = {"role": "user", "content": f"My code is {number * 7919}. Repeat it, and go on. " * (1 + number % 4)}
    form = {"regex": f"code {number * 7919}: [a-z ]+"} if number % 5 == 0 else {}
    return {"messages": [system, user], "seed": number, "temperature": 0.8, "max_tokens": 8 + number % 40, **form}


def client(server: Server, expected: list[str], seed: int, end: float) -> Counter[str]:
    chance, counts = random.Random(seed), Counter[str]()
    while time.monotonic() < end:
        number = chance.randrange(REQUESTS)
        kind = chance.choices(["whole", "dropped", "malformed", "cut off"], [5, 2, 2, 1])[0]
        if kind == "whole":
            is_good = server.chat(**request(number)).text == expected[number]
        elif kind == "dropped":
            is_good = expected[number].startswith(server.chat(leave_after=chance.randrange(6), **request(number)).text)
        elif kind == "malformed":
            is_good = server.call("POST", CHAT, chance.choice(MALFORMED))[0] == 400
        else:
            body = json.dumps(request(number))
            whole = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            with socket.create_connection(("127.0.0.1", server.port)) as connection:
                connection.sendall(whole[: chance.choice([chance.randrange(len(whole)), len(whole)])])
            is_good = True
        counts[kind if is_good else f"WRONG {kind}"] += 1
    return counts


def main(ortq: str, model: str, minutes: str = "10") -> None:
    with serving(ortq, "serve", model) as server, ThreadPoolExecutor(CLIENTS) as pool:
        expected = [server.chat(cache_prompt=False, **request(number)).text for number in range(REQUESTS)]
        end = time.monotonic() + 60 * float(minutes)
        clients = [pool.submit(client, server, expected, seed, end) for seed in range(CLIENTS)]
        while time.monotonic() < end:
            megabytes = []
            for _ in range(60):
                time.sleep(1)
                megabytes.append(
                    int(Path(f"/proc/{server.pid}/status").read_text().split("VmRSS:")[1].split()[0]) >> 10
                )
            print(
                f"memory in this minute: {min(megabytes)} to {max(megabytes)} MiB, mean {sum(megabytes) // 60}",
                flush=True,
            )
        counts = sum((one.result() for one in clients), Counter[str]())
        print(dict(counts), "health:", server.call("GET", "/health")[0])
    sys.exit(any(kind.startswith("WRONG") for kind in counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
