"""Sends the costliest requests that fit the default limits, and measures the server meanwhile. Linux only.

python scripts/serving/limits.py ORTQ MODEL [ENCODER...] [--seconds N] [--only NAME]

Fails if the server exits, if its peak resident memory exceeds that of the idle server by 1 GB, or if /health takes
over a second. Each scenario runs until it is answered or for N seconds, and then hangs up.
"""

import argparse
import json
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from client import CHAT, Server, serving

COMPLETIONS = "/v1/completions"
MAX_EXTRA_BYTES = 10**9
MAX_HEALTH_SECONDS = 1.0
BODY_BYTES = 2 << 20
JSON_VALUES = BODY_BYTES // 16
CONTEXT_TOKENS = 8192


@dataclass
class Scenario:
    body: dict[str, Any]
    route: str = CHAT
    client_count: int = 1
    reads_response: bool = True


def build_chat(content: str = "Hello", /, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}], **fields}


def build_schema_chat(schema: dict[str, Any], **fields: Any) -> dict[str, Any]:
    return build_chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}}, **fields)


def build_generation_scenarios() -> dict[str, Scenario]:
    logprobs = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    echo = {"echo": True, "logprobs": 20, "max_tokens": 1}
    return {
        "logprobs_over_limit": Scenario(build_chat(n=72, max_tokens=1300, **logprobs)),
        "logprobs_at_limit": Scenario(build_chat(n=72, max_tokens=450, **logprobs)),
        "logprobs_unread_stream": Scenario(build_chat(n=72, stream=True, **logprobs), reads_response=False),
        "echo_logprobs": Scenario({"prompt": "a " * 1500, "n": 72, **echo}, COMPLETIONS),
        "kv_72_short_prompts": Scenario(build_chat("a " * 600, n=72, ignore_eos=True)),
        "kv_72_half_contexts": Scenario(build_chat("a " * 3300, n=72, max_tokens=300, ignore_eos=True)),
        "kv_72_growing_contexts": Scenario(build_chat("a " * 6900, n=72, ignore_eos=True)),
        "kv_72_full_contexts": Scenario(build_chat("a " * (CONTEXT_TOKENS - 100), n=72, max_tokens=8)),
        "kv_mixed_lengths": Scenario({"prompt": ["a"] * 7 + ["b " * 6000], "max_tokens": 2000}, COMPLETIONS),
        "logit_bias": Scenario(build_chat(n=72, max_tokens=2, logit_bias=dict.fromkeys(range(49_000), 1))),
    }


def build_grammar_scenarios() -> dict[str, Scenario]:
    def build_properties(count: int, schema: dict[str, Any]) -> dict[str, Any]:
        return {f"a{index}": schema for index in range(count)}

    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": build_properties(500, {})}}}
    mentions = {"mode": "required", "tools": [{"function": {"name": "f"}}] * 10_000}
    large = {"properties": build_properties(1000, {"type": "null"})}
    branches = {"anyOf": [{"type": "object"}] * 200}
    short = {"n": 72, "max_tokens": 8}
    scenarios = {
        "allowed_tools": Scenario(build_chat(tools=[tool], tool_choice={"allowed_tools": mentions}, max_tokens=8)),
        "regex_automaton": Scenario(build_chat(regex="[a-z ]*[aeiou][a-z ]{60}!", n=8, max_tokens=600)),
        "schema_intersection": Scenario(build_schema_chat({"allOf": [large, branches, branches]}, **short)),
        "schema_properties": Scenario(build_schema_chat({"properties": build_properties(4500, {})}, **short)),
    }
    for name, pattern in {
        "optional_over_limit": r"\w?" * 4000,
        "optional_at_limit": r"\w?" * 480,
        "case_folding_over_limit": r"(?i:[\s\S])" * 1100,
        "case_folding_at_limit": r"(?i:[\s\S])" * 250,
        "classes_over_limit": r"\W" * 20_000,
        "classes_at_limit": r"\W" * 1900,
        "nested_repetition": "(" * 30 + "a" + "{2})" * 30,
        "optional_alternatives": "(a{1,2}|b{1,2})+" * 4000,
    }.items():
        scenarios[f"regex_{name}"] = Scenario(build_chat(regex=pattern, n=8, max_tokens=8), client_count=4)
    return scenarios


def build_body_scenarios() -> dict[str, Scenario]:
    objects = [{"a": 0}] * (JSON_VALUES // 6 - 20)
    call = {"function": {"name": "f", "arguments": json.dumps({"a": objects})}}
    messages = [{"role": "user", "content": "a" * 50}] * (CONTEXT_TOKENS - 1)
    return {
        "body_text": Scenario(build_chat("a " * (BODY_BYTES // 2 - 100)), client_count=200),
        "body_special_tokens": Scenario(build_chat("<|im_end|>" * 60_000), client_count=8),
        "body_long_tokens": Scenario(build_chat(("-" * 64 + " ") * 8000, max_tokens=1), client_count=8),
        "body_values": Scenario(build_chat(chat_template_kwargs={"a": objects}, max_tokens=1), client_count=16),
        "body_arguments": Scenario({"messages": [{"role": "assistant", "tool_calls": [call]}]}, client_count=16),
        "body_messages": Scenario({"messages": messages}, client_count=16),
        "body_prompts": Scenario({"prompt": ["1," * 300_000] * 3}, COMPLETIONS, client_count=4),
    }


def build_encoder_scenarios(tasks: set[str]) -> dict[str, Scenario]:
    long_texts, short_texts = ["a " * 65_000] * 15, ["a"] * 2048
    scenarios = {}
    if "embed" in tasks:
        scenarios["embed_long"] = Scenario({"input": long_texts, "truncate": True}, "/v1/embeddings", 8)
        scenarios["embed_many_unread"] = Scenario({"input": short_texts}, "/v1/embeddings", 32, reads_response=False)
    if "rerank" in tasks:
        body = {"query": long_texts[0], "documents": short_texts, "truncate": True}
        scenarios["rerank_long_query"] = Scenario(body, "/v1/rerank", 4)
    return scenarios


def send_request(server: Server, scenario: Scenario, body: bytes, seconds: float) -> str:
    """Returns the response's status, or why there is none."""
    header = f"POST {scenario.route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.port), timeout=seconds) as connection:
        try:
            connection.sendall(f"{header}\r\n\r\n".encode())
            connection.sendall(body)
            if not scenario.reads_response:
                time.sleep(seconds)
                return "unread"
            with connection.makefile("rb") as response:
                return response.read()[9:12].decode() or "closed"
        except TimeoutError:
            return "hung up"
        except ConnectionError:
            return "closed"


def read_memory_bytes(server: Server, key: str) -> int:
    return int(Path(f"/proc/{server.pid}/status").read_text().split(f"{key}:")[1].split()[0]) << 10


def wait_until_serving(server: Server) -> None:
    """Waits until an ordinary request is answered. After a hang-up, the queue stays full until the next step."""
    deadline = time.monotonic() + 60
    while (status := server.call("POST", CHAT, json.dumps(build_chat(max_tokens=1)))[0]) != 200:
        if status != 503 or time.monotonic() > deadline:
            raise RuntimeError(f"an ordinary request got {status}")
        time.sleep(0.1)


def run_scenario(server: Server, scenario: Scenario, seconds: float) -> tuple[Counter[str], int, float]:
    """Returns the statuses, the peak resident bytes and the worst latency of /health."""
    body = json.dumps(scenario.body, separators=(",", ":")).encode()
    # Resets the kernel's record of the peak.
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")
    worst_latency = 0.0
    with ThreadPoolExecutor(scenario.client_count) as pool:
        clients = [pool.submit(send_request, server, scenario, body, seconds) for _ in range(scenario.client_count)]
        while not all(client.done() for client in clients):
            start = time.perf_counter()
            if server.call("GET", "/health")[0] != 200:
                raise RuntimeError("/health failed")
            worst_latency = max(worst_latency, time.perf_counter() - start)
            time.sleep(0.05)
    wait_until_serving(server)
    return Counter(client.result() for client in clients), read_memory_bytes(server, "VmHWM"), worst_latency


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ortq")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--only", action="append", help="run the scenarios whose names start with this")
    arguments = parser.parse_args()
    with serving(arguments.ortq, "serve", *arguments.models) as server:
        server.chat("Hello", max_tokens=1)
        idle_bytes = read_memory_bytes(server, "VmRSS")
        print(f"idle: {idle_bytes / 1e6:.0f} MB resident")
        tasks = {model["task"] for model in json.loads(server.call("GET", "/v1/models")[1])["data"]}
        # Generation runs between the others, so that each also meets the memory that the other kind retains.
        scenarios = build_grammar_scenarios() | build_generation_scenarios() | build_body_scenarios()
        extra_bytes, worst_latency = 0, 0.0
        for name, scenario in (scenarios | build_encoder_scenarios(tasks)).items():
            if not name.startswith(tuple(arguments.only or [""])):
                continue
            start = time.perf_counter()
            statuses, peak_bytes, latency = run_scenario(server, scenario, arguments.seconds)
            extra_bytes, worst_latency = max(extra_bytes, peak_bytes - idle_bytes), max(worst_latency, latency)
            figures = f"{(peak_bytes - idle_bytes) / 1e6:+5.0f} MB  /health {latency:.3f} s"
            print(f"{name:32}{figures}  {time.perf_counter() - start:5.1f} s  {dict(statuses)}", flush=True)
    print(f"peak: {extra_bytes / 1e6:.0f} MB over idle; worst /health: {worst_latency:.3f} s")
    sys.exit(extra_bytes > MAX_EXTRA_BYTES or worst_latency > MAX_HEALTH_SECONDS)


if __name__ == "__main__":
    main()
