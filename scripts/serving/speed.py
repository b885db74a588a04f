"""Times `ortq serve` beside llama-server and `ortq bench`, in turns, and prints the medians.

python scripts/serving/speed.py ORTQ MODEL LLAMA_SERVER GGUF [--threads N] [--rounds N]
"""

import argparse
import json
import random
import statistics
import subprocess
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from client import Server, serving

CLIENTS = 8
NEW_TOKENS = 128
WORDS = "the a river town old new man woman ship road king north house light stone green year war song bird".split()


def story(server: Server, seed: int) -> tuple[int, float]:
    """The tokens of one greedy reply to a prompt of about 64 tokens, and how many came a second."""
    prompt = f"Write a long story with these words: {words(seed, 24)}"
    reply = server.chat(prompt, temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    return reply.tokens, (reply.tokens - 1) / (reply.times[-1] - reply.times[0])


def words(seed: int, count: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def measure(server: Server, seed: int) -> dict[str, float]:
    story(server, seed)
    figures = {"one client, tokens/s": statistics.median(story(server, seed + offset)[1] for offset in (1, 2, 3))}
    with ThreadPoolExecutor(CLIENTS) as pool:
        start = time.perf_counter()
        replies = pool.map(lambda offset: story(server, seed + 10 + offset), range(2 * CLIENTS))
        figures["8 clients, tokens/s"] = sum(tokens for tokens, _ in replies) / (time.perf_counter() - start)

    chat = [{"role": "user", "content": f"Sum this up: {words(seed + 4, 1000)}"}]
    first = server.chat(chat, temperature=0, max_tokens=16)
    chat += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Which word came first?"}]
    warm, cold = (server.chat(chat, temperature=0, max_tokens=4, cache_prompt=reuses) for reuses in (True, False))
    figures["second turn, seconds"] = warm.first_token_seconds
    figures["the same cold, seconds"] = cold.first_token_seconds
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["ortq", "model", "llama_server", "gguf"]:
        parser.add_argument(name)
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    threads = ["--threads", given.threads]
    commands = {
        "ortq serve": [given.ortq, "serve", given.model],
        "llama-server": [given.llama_server, "--model", given.gguf, "--parallel", CLIENTS, "-c", 2048 * CLIENTS],
    }
    bench = [
        given.ortq,
        "bench",
        given.model,
        "--json",
        "--rounds=1",
        "--prompt-tokens=64",
        f"--new-tokens={NEW_TOKENS}",
    ]
    figures = defaultdict(list)
    for turn in range(given.rounds):
        timed = json.loads(subprocess.run([*bench, *threads], capture_output=True, check=True).stdout)
        figures["one client, tokens/s", "ortq bench"].append(timed["models"][0]["decode_tokens_per_second"]["median"])
        for name, command in commands.items():
            with serving(*command, *threads) as server:
                for label, figure in measure(server, 100 * turn).items():
                    figures[label, name].append(figure)
    for (label, name), own in sorted(figures.items()):
        print(f"{label:24} {name:14} {statistics.median(own):8.3f}   ({min(own):.3f} to {max(own):.3f})")


if __name__ == "__main__":
    main()
