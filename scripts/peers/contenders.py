"""Makes each tool's form of one checkpoint, and times it in a process of its own."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROMPT_TOKENS = 256
NEW_TOKENS = 64
LONG_TOKENS = 4096
FEW_NODES = ["transforms.rotate=true", "transforms.centre=false", "activations.two_term_share=0"]
VARIANTS = {
    "": [],
    "int8-cache": ["kv_cache=int8"],
    "x86-vnni": ["target=x86-vnni"],
    "few-nodes": ["target=x86-vnni", *FEW_NODES],
}
HERE = Path(__file__).parent
TOOLS = Path(os.environ["ORTQ_PEERS"])


@dataclass
class Timing:
    prompt: float
    decode: float
    peak_bytes: float | None = None


@dataclass(eq=False)
class Contender:
    name: str
    weights: list[Path]
    time: Callable[[], Timing]

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.weights)


def output_of(*command: object) -> Any:
    done = subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(done.stdout)


def make(product: Path, *command: object, packages: Path | None = None) -> None:
    if not product.exists():
        environment = {**os.environ, "PYTHONPATH": str(packages or "")}
        subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr, env=environment)


@dataclass
class Field:
    ortq: Path
    checkpoint: Path
    work: Path
    threads: int

    def model(self, preset: str, variant: str = "") -> Path:
        folder = self.work / "-".join(filter(None, [preset, variant]))
        arguments = ["export"] if preset == "float" else ["quantize", "--preset", preset]
        settings = [f"--set={setting}" for setting in VARIANTS[variant]]
        make(folder, self.ortq, *arguments, *settings, self.checkpoint, "-o", folder)
        return folder

    def bench(self, folder: Path, *flags: str, kernel: str = "") -> Any:
        program = ["env", f"ORTQ_KERNEL={kernel}", self.ortq] if kernel else [self.ortq]
        common = ["--json", f"--threads={self.threads}", f"--new-tokens={NEW_TOKENS}", "--uncached-tokens=0"]
        return output_of(*program, "bench", folder, *common, *flags)

    def timed(self, name: str, folder: Path, *flags: str, kernel: str = "", tokens: int = PROMPT_TOKENS) -> Contender:
        def time() -> Timing:
            timed = self.bench(folder, "--rounds=1", f"--prompt-tokens={tokens}", *flags, kernel=kernel)["models"][0]
            keys = ["prompt_tokens_per_second", "decode_tokens_per_second", "peak_memory_bytes"]
            return Timing(*(timed[key]["median"] for key in keys))

        return Contender(name, list(folder.glob("onnx/*")), time)

    def ours(self, preset: str, stock_kernels: bool = False, kernel: str = "") -> Contender:
        name = f"ortq `{preset}`" + ", stock kernels" * stock_kernels + f", kernel `{kernel}`" * bool(kernel)
        return self.timed(name, self.model(preset), *["--stock-kernels"] * stock_kernels, kernel=kernel)

    def ours_signed(self, few_nodes: bool) -> Contender:
        name = f"ortq `w8a8` for `x86-vnni`{' with few nodes' * few_nodes}, stock kernels"
        return self.timed(name, self.model("w8a8", "few-nodes" if few_nodes else "x86-vnni"), "--stock-kernels")

    def ours_at_length(self, int8_cache: bool) -> Contender:
        name = f"ortq `w8a8`, {'int8' if int8_cache else 'float'} cache"
        return self.timed(name, self.model("w8a8", "int8-cache" * int8_cache), tokens=LONG_TOKENS)

    def gguf(self, kind: str) -> Path:
        half, file = self.work / "f16.gguf", self.work / f"{kind}.gguf"
        convert = TOOLS / "llama.cpp/convert_hf_to_gguf.py"
        make(half, sys.executable, convert, self.checkpoint, "--outtype", "f16", "--outfile", half)
        make(file, TOOLS / "build/bin/llama-quantize", half, file, kind)
        return file

    def llama_rate(self, file: Path, *flags: object, build: str = "build") -> float:
        program = ["env", f"LD_LIBRARY_PATH={TOOLS / build / 'bin'}", TOOLS / "build/bin/llama-bench"]
        common = ["-m", file, "-t", self.threads, "-r", 1, "-o", "json"]
        return float(output_of(*program, *common, *flags)[0]["avg_ts"])

    def llama_cpp(self, kind: str, avx2_alone: bool = False) -> Contender:
        file, build = self.gguf(kind), "build" + "-avx2" * avx2_alone

        def time() -> Timing:
            prompt = self.llama_rate(file, "-p", PROMPT_TOKENS, "-n", 0, build=build)
            return Timing(prompt, self.llama_rate(file, "-p", 0, "-n", NEW_TOKENS, "-d", PROMPT_TOKENS, build=build))

        return Contender(f"llama.cpp {kind}" + ", AVX2 alone" * avx2_alone, [file], time)

    def llama_cpp_at_length(self, cache: str, flash_attention: str) -> Contender:
        file = self.gguf("Q8_0")
        flags = ["-ctk", cache, "-ctv", cache, "-fa", flash_attention, "-p", 0, "-n", NEW_TOKENS, "-d", LONG_TOKENS]
        name = f"llama.cpp Q8_0, {cache} cache, flash attention {flash_attention}"
        return Contender(name, [file], lambda: Timing(math.nan, self.llama_rate(file, *flags)))

    def genai(self, precision: str) -> Contender:
        folder = self.work / f"genai-{precision}"
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", precision]
        places = ["-i", self.checkpoint, "-o", folder, "-c", self.work / "genai-cache"]
        make(folder / "tokenizer.json", *builder, *places, packages=TOOLS / "builder")
        return self.in_python(f"onnxruntime-genai {precision}", "genai", folder)

    def optimum_export(self) -> Path:
        folder = self.work / "optimum"
        export = [Path(sys.executable).with_name("optimum-cli"), "export", "onnx", "-m", self.checkpoint]
        make(folder / "model.onnx", *export, "--task", "text-generation-with-past", folder)
        return folder

    def in_python(self, name: str, engine: str, folder: Path) -> Contender:
        command = [sys.executable, HERE / "time_in_python.py", engine, folder, self.threads, PROMPT_TOKENS, NEW_TOKENS]
        return Contender(name, list(folder.glob("model.onnx*")), lambda: Timing(**output_of(*command)))
