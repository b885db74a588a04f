"""Tiny seeded models of every supported architecture, built by transformers itself."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GPT2TokenizerFast, modeling_utils

# Sequences must be longer than both, so that windows and rotary switches come into play.
WINDOW = 5
ROTARY_SWITCH = 12
CONTEXT = 2048

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@dataclass(frozen=True)
class Size:
    hidden: int
    heads: int
    head_size: int
    mlp: int
    vocabulary: int


FIXTURE = Size(hidden=16, heads=2, head_size=16, mlp=24, vocabulary=32)
SMALL = Size(hidden=64, heads=4, head_size=16, mlp=128, vocabulary=257)
# Queries, keys and values are too wide to be rotated packed, as in most real models.
WIDE = Size(hidden=64, heads=10, head_size=64, mlp=128, vocabulary=257)


def cases(size: Size) -> dict[str, dict[str, Any]]:
    """Each case's config, by name."""
    common = {"vocab_size": size.vocabulary, "pad_token_id": 0}
    common |= {"bos_token_id": size.vocabulary - 1, "eos_token_id": size.vocabulary - 1}
    layers = {"num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
    gated = {
        **common,
        **layers,
        "hidden_size": size.hidden,
        "intermediate_size": size.mlp,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.heads // 2,
        "head_dim": size.head_size,
    }
    positions = 32 if size == FIXTURE else CONTEXT
    heads = min(size.heads, 4)
    gpt2 = {**common, "n_embd": size.hidden, "n_head": heads, "n_layer": 2}
    gpt2 |= {"n_inner": size.mlp, "n_positions": positions}
    opt = {**common, **layers, "hidden_size": size.hidden, "num_attention_heads": heads}
    opt |= {"ffn_dim": size.mlp, "max_position_embeddings": positions}
    # Phi-3's config checks the factors against hidden / heads, whatever head_dim says.
    phi3 = {**gated, "hidden_size": size.heads * size.head_size}
    original = {"original_max_position_embeddings": ROTARY_SWITCH}
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    llama3 |= {"original_max_position_embeddings": 64}
    local = {"sliding_window": WINDOW, "query_pre_attn_scalar": 7}

    def longrope(share: float) -> dict[str, Any]:
        pairs = range(int(size.head_size * share) // 2)
        short, long = ([1.1 + step * pair for pair in pairs] for step in (0.1, 2.0))
        scaling = {"type": "longrope", "short_factor": short, "long_factor": long}
        return {**original, "rope_scaling": scaling, "partial_rotary_factor": share}

    described: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
        "llama": ("llama", gated, {"tie_word_embeddings": True}),
        "llama-biased": ("llama", gated, {"attention_bias": True, "mlp_bias": True}),
        "llama3": ("llama", gated, {"rope_theta": 500.0, "rope_scaling": llama3}),
        "mistral": ("mistral", gated, {"sliding_window": WINDOW}),
        "qwen2": (
            "qwen2",
            gated,
            {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
        ),
        "qwen2-yarn": (
            "qwen2",
            gated,
            {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}},
        ),
        "qwen3": ("qwen3", gated, {"tie_word_embeddings": True}),
        "gemma": ("gemma", gated, {}),
        "gemma2": (
            "gemma2",
            gated,
            {**local, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
        ),
        "gemma3": (
            "gemma3_text",
            gated,
            {
                **local,
                "sliding_window_pattern": 2,
                "rope_local_base_freq": 100.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
        "phi3": ("phi3", phi3, {"sliding_window": WINDOW}),
        "phi3-longrope": ("phi3", phi3, longrope(0.75)),
        "gpt2": ("gpt2", gpt2, {}),
        "gpt2-by-depth": (
            "gpt2",
            gpt2,
            {
                "scale_attn_by_inverse_layer_idx": True,
                "activation_function": "gelu",
                "tie_word_embeddings": False,
            },
        ),
        "opt": ("opt", opt, {}),
        "opt-norm-after": (
            "opt",
            opt,
            {"do_layer_norm_before": False, "word_embed_proj_dim": size.hidden // 2},
        ),
        "opt-bare": ("opt", opt, {"enable_bias": False, "layer_norm_elementwise_affine": False}),
    }
    return {name: {"model_type": kind, **base, **own} for name, (kind, base, own) in described.items()}


def recent_cases(size: Size) -> dict[str, dict[str, Any]]:
    """The same for the architectures that need transformers 5, with odd sizes and each option on in some case."""
    gated = {key: value for key, value in cases(size)["qwen3"].items() if key != "model_type"}
    # PyTorch's kernel for experts needs their inputs to be multiples of 4 wide.
    expert = size.mlp // 2 + 8
    gated |= {"hidden_size": size.hidden + 4, "intermediate_size": size.mlp + 3, "tie_word_embeddings": False}
    three = {**gated, "num_hidden_layers": 3, "tie_word_embeddings": True}
    granite = {**gated, "attention_bias": True, "rms_norm_eps": 0.01}
    granite |= {
        "embedding_multiplier": 3,
        "residual_multiplier": 0.3,
        "attention_multiplier": 0.4,
        "logits_scaling": 0.7,
    }
    experts = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": expert}
    hybrid = {**granite, "layer_types": ["attention"] * 2, "shared_intermediate_size": size.mlp - 1, "mamba_n_heads": 2}
    yarn = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5}
    yarn |= {"original_max_position_embeddings": 6, "llama_4_scaling_beta": 0.3}
    ministral = {**gated, "rope_parameters": yarn, "sliding_window": WINDOW}
    qwen_moe = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": expert}
    lfm2 = {**three, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 7}
    qwen = {**three, "layer_types": ["linear_attention", "full_attention", "linear_attention"], "attention_bias": True}
    qwen |= {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 7,
        "linear_value_head_dim": 5,
    }
    gemma = {**three, "sliding_window": WINDOW, "global_head_dim": size.head_size + 8, "final_logit_softcapping": 3.0}
    gemma |= {"vocab_size_per_layer_input": size.vocabulary, "hidden_size_per_layer_input": 9}
    shared = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    shared |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    gemma_moe = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 12}
    gemma_moe |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True}
    described: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
        "granite": ("granite", granite, {"mlp_bias": True}),
        "granite-moe": ("granitemoe", granite, {**experts, "tie_word_embeddings": True}),
        "granite-moe-shared": ("granitemoeshared", granite, {**experts, "shared_intermediate_size": 13}),
        "granite4": ("granitemoehybrid", hybrid, {"num_local_experts": 0, "position_embedding_type": "rope"}),
        "granite4-moe-nope": ("granitemoehybrid", hybrid, {**experts, "position_embedding_type": "nope"}),
        "smollm3": (
            "smollm3",
            {**three, "attention_bias": True, "mlp_bias": True},
            {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
        ),
        "ministral3": ("ministral3", ministral, {}),
        "qwen3-moe": ("qwen3_moe", three, {**qwen_moe, "norm_topk_prob": True, "mlp_only_layers": [1]}),
        "qwen3-moe-sparse": (
            "qwen3_moe",
            {**gated, **qwen_moe, "attention_bias": True},
            {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": WINDOW},
        ),
        "lfm2": ("lfm2", lfm2, {"conv_bias": True, "conv_L_cache": 4, "block_ffn_dim_multiplier": 1.3}),
        "qwen3.5": ("qwen3_5_text", qwen, {}),
        "gemma4": ("gemma4_text", gemma, shared),
        "gemma4-moe": ("gemma4_text", gemma, {**gemma_moe, "num_hidden_layers": 2, "hidden_size_per_layer_input": 0}),
    }
    return {name: {"model_type": kind, **base, **own} for name, (kind, base, own) in described.items()}


def all_cases(size: Size) -> dict[str, dict[str, Any]]:
    return cases(size) | recent_cases(size)


def build(case: str, size: Size = SMALL, **fields: Any) -> Any:
    """The model, with weights that are exact in both 16-bit types and all move the logits."""
    config = AutoConfig.for_model(**all_cases(size)[case] | fields)
    # transformers 4 cannot initialize norms that have no weights. Version 5 can, and must.
    with getattr(modeling_utils, "no_init_weights", nullcontext)():
        # Only eager attention applies Gemma 2's soft cap.
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.tie_weights()
    randomize(model)
    return model


def randomize(model: Any) -> None:
    random = torch.Generator().manual_seed(0)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, parameter in [*model.named_parameters(), *scalars]:
        noise = torch.randn(parameter.shape, generator=random)
        if parameter.ndim > 1:
            values = noise / (parameter.shape[-1] if parameter.ndim == 3 else parameter[0].numel()) ** 0.5
        elif name.endswith(".bias"):
            values = 0.2 * noise
        elif name.endswith(("A_log", "dt_bias")):
            # A delta net's usual start forgets within a token, which would hide its state.
            values = noise - 1
        else:
            values = parameter.data + 0.2 * noise
        parameter.data = values.half().bfloat16().float()


def save(model: Any, folder: Path, **options: Any) -> Path:
    """Writes the checkpoint with a byte-level tokenizer that fits the SMALL and WIDE sizes."""
    model.save_pretrained(folder, **options)
    return save_tokenizer(folder)


def save_tokenizer(folder: Path) -> Path:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = GPT2TokenizerFast(tokenizer_object=tokenizer, pad_token="<|endoftext|>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder)
    return folder


def tokens(count: int, vocabulary: int, seed: int = 1) -> list[int]:
    random = torch.Generator().manual_seed(seed)
    return [int(token) for token in torch.randint(1, vocabulary - 1, (count,), generator=random)]


@torch.no_grad()
def logits(model: Any, ids: list[int], prompt: int) -> torch.Tensor:
    """Every position's logits: `prompt` tokens in one pass, then the rest as cached steps."""
    rows, cache = [], None
    for chunk in [ids[:prompt], *([token] for token in ids[prompt:])]:
        output = model(torch.tensor([chunk]), past_key_values=cache, use_cache=True)
        rows.append(output.logits[0])
        cache = output.past_key_values
    return torch.cat(rows)
