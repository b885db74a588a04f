"""The kinds of LoRA adapter that PEFT writes, on the tiny models."""

from dataclasses import dataclass
from typing import Any

import peft
import torch

TIED, UNTIED, GPT2 = "llama", "llama-biased", "gpt2"


@dataclass(frozen=True)
class Case:
    # A case of `tiny.py`.
    base: str
    settings: dict[str, Any]
    added_tokens: int = 0
    safetensors: bool = True
    # PEFT's merge adds a tied matrix's change to both of its uses, which is not what was trained.
    merges_as_trained: bool = True


def list_cases() -> dict[str, Case]:
    every = {"target_modules": "all-linear"}
    one = {"target_modules": ["v_proj"]}
    ends = ["embed_tokens", "lm_head"]
    patterns = {
        "rank_pattern": {"q_proj": 3, r"layers\.1\..*_proj": 1},
        "alpha_pattern": {"^model.layers.0.mlp.up_proj": 9},
    }
    tokens_by_module = {**one, "trainable_token_indices": {"embed_tokens": [4], "lm_head": [7, 2]}}
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    return {
        "plain": Case(TIED, every),
        "torch-file": Case(TIED, one, safetensors=False),
        "stabilized-patterns": Case(TIED, {**every, **patterns, "use_rslora": True}),
        "dora": Case(UNTIED, {"target_modules": ["q_proj", "down_proj", *ends], "use_dora": True}),
        "biases": Case(UNTIED, {**one, "bias": "all", "lora_bias": True}),
        "mica": Case(UNTIED, {"target_modules": ["v_proj", "embed_tokens"], "init_lora_weights": "mica"}),
        "nora": Case(TIED, {**one, "init_lora_weights": "nora"}),
        "saved-norms": Case(TIED, {**one, "modules_to_save": ["norm"]}),
        "saved-head": Case(TIED, {**one, "modules_to_save": ["lm_head"]}),
        "saved-table-grown": Case(TIED, {**one, "modules_to_save": ["embed_tokens"]}, added_tokens=3),
        "saved-and-tied": Case(TIED, {**one, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        "grown": Case(TIED, one, added_tokens=3),
        "grown-untied": Case(UNTIED, {"target_modules": ends}, added_tokens=3),
        "trained-tokens": Case(TIED, {**one, "trainable_token_indices": [33, 4]}, added_tokens=3),
        "trained-tokens-by-module": Case(UNTIED, tokens_by_module),
        "trained-tokens-by-module-tied": Case(TIED, tokens_by_module, merges_as_trained=False),
        "trained-tokens-and-head": Case(
            TIED, {"target_modules": ["lm_head"], "trainable_token_indices": [9, 4]}, merges_as_trained=False
        ),
        "tied-table": Case(TIED, {"target_modules": ["embed_tokens"]}, added_tokens=3, merges_as_trained=False),
        "tied-head": Case(TIED, {"target_modules": ["lm_head"]}, merges_as_trained=False),
        "tied-both": Case(
            TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, merges_as_trained=False
        ),
        "gpt2": Case(GPT2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        "gpt2-dora": Case(GPT2, {"target_modules": ["c_proj", "c_fc"], "use_dora": True}),
        "parameters": Case(
            TIED, {**one, "target_parameters": ["up_proj.weight"], "alpha_pattern": {"up_proj.weight": 9}}
        ),
        "experts-qwen": Case("qwen3-moe", every),
        "experts-qwen-inputs": Case("qwen3-moe", {**one, "target_parameters": stacks[:1], "use_rslora": True}),
        "experts-granite": Case("granite-moe", {**one, "target_parameters": [*stacks, "router.weight"]}),
        "experts-gemma-outputs": Case("gemma4-moe", {"target_modules": [], "target_parameters": stacks[1:]}),
    }


def build_config(case: Case) -> Any:
    return peft.LoraConfig(r=2, lora_alpha=5, **case.settings)


def resize_vocabulary(model: Any, case: Case) -> Any:
    torch.manual_seed(0)
    if case.added_tokens:
        model.resize_token_embeddings(model.config.vocab_size + case.added_tokens, mean_resizing=False)
    return model


@torch.no_grad()
def perturb_trainable_parameters(model: Any) -> Any:
    """Replaces training: a new adapter does not change the logits."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def build_adapter(model: Any, case: Case) -> Any:
    return perturb_trainable_parameters(peft.get_peft_model(resize_vocabulary(model, case), build_config(case)))
