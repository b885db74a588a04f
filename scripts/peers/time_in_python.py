"""Prints the prompt and decode rates of one model in stock ONNX Runtime or onnxruntime-genai, after a warm-up."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

# Yields once for each new token.
Generate = Callable[[np.ndarray, int], Iterator[None]]


def empty_past(session: Any) -> dict[str, np.ndarray]:
    pasts = [spec for spec in session.get_inputs() if spec.name.startswith("past")]
    return {spec.name: np.zeros((1, spec.shape[1], 0, spec.shape[3]), np.float32) for spec in pasts}


def token_feeds(ids: np.ndarray, seen: int) -> dict[str, np.ndarray]:
    total = seen + len(ids)
    return {
        "input_ids": ids[None].astype(np.int64),
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(seen, total)[None],
    }


def stock(folder: Path, threads: int) -> Generate:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])

    def generate(ids: np.ndarray, count: int) -> Iterator[None]:
        past, seen = empty_past(session), 0
        for _ in range(count):
            logits, *present = session.run(None, token_feeds(ids, seen) | past)
            past, seen = dict(zip(past, present, strict=True)), seen + len(ids)
            ids = logits[0, -1:].argmax(-1)
            yield

    return generate


def genai(folder: Path, threads: int, cuda_graph: str | None) -> Generate:
    import onnxruntime_genai

    config = onnxruntime_genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    if cuda_graph is not None:
        config.set_provider_option("cuda", "enable_cuda_graph", cuda_graph)
    model = onnxruntime_genai.Model(config)

    def generate(ids: np.ndarray, count: int) -> Iterator[None]:
        settings = onnxruntime_genai.GeneratorParams(model)
        settings.set_search_options(do_sample=False, min_length=len(ids) + count, max_length=len(ids) + count)
        generator = onnxruntime_genai.Generator(model, settings)
        generator.append_tokens(ids.astype(np.int32))
        for _ in range(count):
            generator.generate_next_token()
            yield

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["stock", "genai"])
    parser.add_argument("folder", type=Path)
    for name in ["threads", "prompt_tokens", "new_tokens"]:
        parser.add_argument(name, type=int)
    parser.add_argument("--cuda-graph", choices=["0", "1"], help="for a genai model that was built for CUDA")
    options = parser.parse_args()
    if options.engine == "genai":
        generate = genai(options.folder, options.threads, options.cuda_graph)
    else:
        generate = stock(options.folder, options.threads)
    prompt = np.arange(options.prompt_tokens) + 100
    list(generate(prompt, 1))
    started = time.perf_counter()
    times = [time.perf_counter() for _ in generate(prompt, options.new_tokens + 1)]
    rates = {"prompt": len(prompt) / (times[0] - started), "decode": options.new_tokens / (times[-1] - times[0])}
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
