"""The ways in which users save a model, applied to the tiny ones. Needs transformers 5."""

import fnmatch
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import tiny

# Room for the tokenizers' merges and added tokens.
SIZE = replace(tiny.SMALL, vocabulary=512)
# Makes each word of check.py's prompt a token or a few, so that the reply crosses the rotary switch.
CORPUS = ["The harbour opened in 1874, and", "It's 1234567 ships,  isn't it?\n\n"] * 4
END = "<|endoftext|>"


def edit(file: Path, **fields: Any) -> None:
    file.write_text(json.dumps({**json.loads(file.read_text()), **fields}))


def byte_level() -> Tokenizer:
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(CORPUS, trainer)
    return core


def tokenizer_json(folder: Path) -> None:
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_level(), eos_token=END, chat_template=tiny.TEMPLATE)
    tokenizer.save_pretrained(folder)


def vocab_and_merges(folder: Path) -> None:
    """As a slow tokenizer of version 4 is saved, with the template in the config."""
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    if model_type.startswith(("granite", "ministral", "mistral", "phi3")):
        # transformers needs a `tokenizer.json` for these, whatever their class.
        return tokenizer_json(folder)
    byte_level().model.save(str(folder))
    name = "Qwen2Tokenizer" if model_type.startswith("qwen") else "GPT2Tokenizer"
    config = {"tokenizer_class": name, "chat_template": tiny.TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def added_tokens(folder: Path) -> None:
    """Tokens that only the files beside `tokenizer.json` know."""
    tokenizer_json(folder)
    count = byte_level().get_vocab_size()
    added = {
        0: {"content": END, "special": True},
        count: {"content": "<|tool|>", "lstrip": True, "rstrip": True, "special": True},
        count + 1: {"content": "keeper", "single_word": True, "special": False},
    }
    edit(folder / "tokenizer_config.json", added_tokens_decoder=added)


def sentencepiece(add_bos_token: bool) -> Callable[[Path], None]:
    def save(folder: Path) -> None:
        core = Tokenizer(models.BPE(unk_token="<unk>"))
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
        core.train_from_iterator(CORPUS, trainer)
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        tokens = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
        template = "{{ bos_token }}" + tiny.TEMPLATE
        PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **tokens).save_pretrained(folder)
        edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
        AutoTokenizer.from_pretrained(folder, add_bos_token=add_bos_token).save_pretrained(folder)

    return save


def version_4_config(folder: Path, case: str) -> None:
    """`rope_scaling` and `torch_dtype`, and silent wherever the class has a default."""
    (folder / "config.json").write_text(json.dumps({**tiny.all_cases(SIZE)[case], "torch_dtype": "bfloat16"}))


def torch_file(folder: Path, case: str) -> None:
    """Unlike safetensors, it holds a tied table under both names."""
    (folder / "model.safetensors").unlink()
    torch.save(tiny.build(case, SIZE).state_dict(), folder / "pytorch_model.bin")


def own_head(folder: Path, case: str) -> None:
    edit(folder / "config.json", tie_word_embeddings=True)


def idle_keys(folder: Path, case: str) -> None:
    """Some architectures obey one or two of these, and all must ignore the rest."""
    config = json.loads((folder / "config.json").read_text())
    keys = {"sliding_window": 3, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 2.0, "logit_scale": 0.5}
    keys |= {"rope_interleaved": True, "num_local_experts": 8, "time_step_limit": float("inf")}
    (folder / "config.json").write_text(json.dumps(keys | config))


def wrapped(folder: Path, case: str) -> None:
    """A compiled model with a value head, in shards that have lost their index."""
    tensors = {f"_orig_mod.{name}": tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["_orig_mod.v_head.summary.weight"] = torch.ones(1, SIZE.hidden)
    (folder / "model.safetensors").unlink()
    for shard in range(2):
        save_file(dict(list(tensors.items())[shard::2]), folder / f"model-0000{shard + 1}-of-00002.safetensors")


@dataclass(frozen=True)
class Way:
    """Weights and tokenizers are checked apart, so each way varies both."""

    tokenizer: Callable[[Path], None] = tokenizer_json
    dtype: torch.dtype = torch.float32
    shard_size: str = "1GB"
    # None keeps the case's own.
    tied: bool | None = None
    change: Callable[[Path, str], None] | None = None
    transformers_reads_it: bool = True


WAYS = {
    "tied": Way(tied=True),
    "untied-fp16-shards": Way(added_tokens, torch.float16, "60KB", tied=False),
    "version-4-bf16": Way(vocab_and_merges, torch.bfloat16, change=version_4_config),
    "torch": Way(sentencepiece(add_bos_token=True), change=torch_file),
    "own-head": Way(sentencepiece(add_bos_token=False), tied=False, change=own_head),
    "idle-keys": Way(change=idle_keys),
    "wrapped": Way(change=wrapped, transformers_reads_it=False),
}


def names(pattern: str) -> list[str]:
    return fnmatch.filter((f"{case}/{way}" for case in tiny.all_cases(SIZE) for way in WAYS), pattern)


def write(name: str, scratch: Path) -> tuple[Path, Path]:
    """The checkpoint's folder, and the one from which transformers loads the same model."""
    case, way = name.split("/")[0], WAYS[name.split("/")[1]]
    folder = reference = scratch / "model"
    fields = {} if way.tied is None else {"tie_word_embeddings": way.tied}
    tiny.build(case, SIZE, **fields).to(way.dtype).save_pretrained(folder, max_shard_size=way.shard_size)
    way.tokenizer(folder)
    if not way.transformers_reads_it:
        reference = shutil.copytree(folder, scratch / "reference")
    if way.change:
        way.change(folder, case)
    return folder, reference
