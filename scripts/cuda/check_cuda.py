"""Checks ortq on an NVIDIA GPU against the processor, and times it beside onnxruntime-genai."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from models import TIMING_ONLY_SETTINGS, Toolchain, write_random_checkpoint
from replies import PROMPTS, ReplyCheck
from steps import Action, Runner, Step, StepSkipped, require
from timing import Timings, create_genai_timer, create_ortq_timer

REPOSITORY = Path(__file__).resolve().parents[2]
TOTAL_TIMEOUT_SECONDS = 580
PREPARATION_TIMEOUT_SECONDS = 360
MAX_KL = 0.003
MAX_EMBEDDING_ERROR = 0.001
MIN_RATIO_TO_FLOAT = 1.2
MIN_RATIO_TO_GENAI = 1.0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, prog="scripts/cuda/check")
    parser.add_argument("--provider", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--decoder", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a checkpoint or a Hub id")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="an embedder, likewise")
    parser.add_argument("--data", default="builtin", help="the text that KL is measured on")
    parser.add_argument("--rounds", type=int, choices=range(1, 21), default=3, metavar="N", help="timings of a model")
    parser.add_argument("--large", action=argparse.BooleanOptionalAction, help="time 1.7B too (default: on a GPU)")
    parser.add_argument("--ortq", type=Path, help="the program (default: built with cargo)")
    parser.add_argument("--tests", type=Path, help="ortq-runtime's `runtime` test program (default: built with cargo)")
    parser.add_argument("--work-directory", type=Path, help="keeps models and logs (default: only logs are kept)")
    return parser.parse_args()


def build_program(*arguments: str) -> Path:
    command = ["cargo", *arguments, "--locked", "--message-format=json-render-diagnostics"]
    output = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True, check=True).stdout
    messages = [json.loads(line) for line in output.splitlines()]
    programs = {message["target"]["name"]: message["executable"] for message in messages if message.get("executable")}
    return Path(programs[arguments[-1]])


def run_tests(step: Step, program: Path, provider: str) -> str:
    flags = ["--ignored", "cuda::", *(["--list"] if provider == "cpu" else [])]
    output = step.run(program, *flags, directory=REPOSITORY / "runtime").stdout
    test_count = len(re.findall(r"cuda::\w+", output))
    require(test_count > 0, f"{program} has no CUDA tests")
    if provider == "cpu":
        raise StepSkipped(f"{test_count} tests need a GPU")
    return f"{test_count} tests"


def make_decoder(step: Step, toolchain: Toolchain, checkpoint: object, name: str, target: str, *settings: str) -> str:
    report = toolchain.quantize_model(step, checkpoint, name, target, list(settings))
    return f"{report['bytes'] / 1e6:.0f} MB, passed its gate at KL {report['kl']:.5f}"


def check_encoder(step: Step, toolchain: Toolchain, checkpoint: str) -> str:
    report = toolchain.quantize_model(step, checkpoint, "encoder", "cuda", [])
    command = [toolchain.ortq, "embed", toolchain.work_directory / "encoder", "--normalize", "--json"]
    command += [f"--prompt={prompt}" for prompt in PROMPTS]
    expected, actual = (
        np.array(step.read_json(*command, f"--provider={provider}")["embeddings"])
        for provider in ["cpu", toolchain.provider]
    )
    error = np.max(1 - np.sum(expected * actual, axis=1))
    detail = f"1 - cosine {report['gate']['encoder']['error']:.6f} from float, {abs(error):.6f} from the processor"
    return require(error <= MAX_EMBEDDING_ERROR, f"{detail} (limit {MAX_EMBEDDING_ERROR})")


def check_kl(step: Step, toolchain: Toolchain, name: str, data: str) -> str:
    models = [toolchain.work_directory / model for model in ["small-float", name]]
    flags = [f"--provider={toolchain.provider}", f"--data={data}", "--no-speed", "--max-new-tokens=0", "--json"]
    output = ["-o", toolchain.work_directory / f"{name}-comparison"]
    result = step.read_json(toolchain.ortq, "compare", *models, *flags, *output)["candidates"][0]
    cached, uncached = (result["decode"][key]["kl"] for key in ["cached", "prompt"])
    detail = (
        f"{result['kl']:.5f} (limit {MAX_KL}); cached steps {cached:.5f}, the same tokens as a prompt {uncached:.5f}"
    )
    return require(result["kl"] <= MAX_KL and cached <= max(MAX_KL, 2 * uncached), detail)


def make_large_checkpoint(step: Step, toolchain: Toolchain) -> str:
    directory = toolchain.work_directory
    return f"{write_random_checkpoint(directory / 'large', directory / 'small-float') / 1e9:.2f}B random parameters"


def time_models(runner: Runner, toolchain: Toolchain, size: str, precisions: list[str], round_count: int) -> None:
    is_gpu = toolchain.provider == "cuda"
    timers = {name: create_ortq_timer(toolchain, f"{size}-{name}") for name in ["cuda", "float"]}
    if size == "small":
        timers["w8a8"] = create_ortq_timer(toolchain, "small-w8a8")
    for precision in precisions:
        timers[f"genai {precision}"] = create_genai_timer(toolchain, f"{size}-genai-{precision}")
    baselines = [f"genai {precisions[0]}"]
    if is_gpu:
        # The builder's default.
        baselines.append("genai fp16, no CUDA graph")
        timers[baselines[-1]] = create_genai_timer(toolchain, f"{size}-genai-fp16", "--cuda-graph=0")
    timings = Timings(timers)
    runner.run_step(f"{size}: timing", 200 if is_gpu else 400, timings.run_rounds, round_count)
    for name in timers:
        runner.run_step(f"{size}: {name}", 1, timings.describe_rates, name)
    for label, others, minimum in [("float", ["float"], MIN_RATIO_TO_FLOAT), ("genai", baselines, MIN_RATIO_TO_GENAI)]:
        arguments = ["cuda", others, minimum if is_gpu else None]
        runner.run_step(f"{size}: cuda against {label}", 1, timings.check_ratio, *arguments)


def run_checks(runner: Runner, toolchain: Toolchain, arguments: argparse.Namespace) -> None:
    is_gpu = toolchain.provider == "cuda"
    decoder, large = arguments.decoder, toolchain.work_directory / "large"
    checkpoints, precisions = {"small": decoder}, ["fp16" if is_gpu else "fp32", "int4"]
    threads = []

    def start_in_background(name: str, action: Action, *action_arguments: object) -> None:
        threads.append(runner.start_step(name, PREPARATION_TIMEOUT_SECONDS, action, *action_arguments))

    runner.run_step("small: export", 60, toolchain.export_model, decoder, "small-float")
    if is_gpu if arguments.large is None else arguments.large:
        checkpoints["large"] = large
        runner.run_step("large: checkpoint", 60, make_large_checkpoint, toolchain)
        start_in_background("large: export", toolchain.export_model, large, "large-float")
        job = [large, "large-cuda", "cuda", *TIMING_ONLY_SETTINGS]
        start_in_background("large: quantize for cuda", make_decoder, toolchain, *job)
    for size, checkpoint in checkpoints.items():
        for precision in precisions:
            build = [checkpoint, f"{size}-genai-{precision}", precision]
            start_in_background(f"{size}: build genai {precision}", toolchain.build_genai_model, *build)
    start_in_background("CUDA tests", run_tests, arguments.tests, toolchain.provider)
    start_in_background("encoder: quantize and embed", check_encoder, toolchain, arguments.encoder)
    start_in_background("small: quantize w8a8", make_decoder, toolchain, decoder, "small-w8a8", "portable")
    job = [decoder, "small-cuda", "cuda"]
    runner.run_step("small: quantize for cuda", PREPARATION_TIMEOUT_SECONDS, make_decoder, toolchain, *job)
    start_in_background("small: KL from float", check_kl, toolchain, "small-cuda", arguments.data)

    replies = ReplyCheck(toolchain.ortq, toolchain.work_directory / "small-cuda", toolchain.provider)
    runner.run_step("small: replies on the processor", 60, replies.record_references)
    runner.run_step("small: cached", 60, replies.check_generated, "--batch-size=1")
    runner.run_step("small: uncached", 120, replies.check_generated, "--batch-size=1", "--no-cache")
    runner.run_step("small: batched", 60, replies.check_generated, f"--batch-size={len(PROMPTS)}")
    runner.run_step("small: served", 60, replies.check_served)

    # Nothing else runs while models are timed.
    for thread in threads:
        thread.join()
    for size in checkpoints:
        time_models(runner, toolchain, size, precisions, arguments.rounds)


def main() -> int:
    arguments = parse_arguments()
    ortq = (arguments.ortq or build_program("build", "--release", "--bin", "ortq")).resolve()
    arguments.tests = (
        arguments.tests or build_program("test", "--workspace", "--no-run", "--test", "runtime")
    ).resolve()
    with tempfile.TemporaryDirectory(prefix="ortq-check-") as scratch_directory:
        work_directory = (arguments.work_directory or Path(scratch_directory)).resolve()
        work_directory.mkdir(parents=True, exist_ok=True)
        log_directory = Path(tempfile.mkdtemp(prefix="ortq-check-logs-", dir=arguments.work_directory))
        started = time.monotonic()
        runner = Runner(started + TOTAL_TIMEOUT_SECONDS, log_directory)
        run_checks(runner, Toolchain(ortq, arguments.provider, work_directory), arguments)
        verdict = "Passed" if runner.has_passed() else "FAILED"
        print(runner.format_table())
        seconds = time.monotonic() - started
        print(f"\n{verdict} on {arguments.provider} in {seconds:.0f} s. Each step's log is in {log_directory}.")
    return 0 if runner.has_passed() else 1


if __name__ == "__main__":
    sys.exit(main())
