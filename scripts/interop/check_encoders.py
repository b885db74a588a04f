"""Compares ortq with sentence-transformers and transformers' pipelines, on tiny encoders in each way of saving them.

    python check_encoders.py ORTQ [GLOB...]

Under transformers 5 it runs the cases of sentence-transformers 6 and of the classification pipelines. Under
transformers 4 it runs those of the question-answering pipeline and of optimum. Only tokenizers are downloaded.
"""

import fnmatch
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

HIDDEN_SIZE = 32
TOLERANCE = 1e-4
DECODER_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZERS = {
    "bert": "google-bert/bert-base-cased",
    "distilbert": "distilbert/distilbert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "modernbert": "FacebookAI/roberta-base",
    "qwen3": DECODER_TOKENIZER,
    "gpt2": "openai-community/gpt2",
}
QUERY = "When does the ferry leave?"
TEXTS = [
    "Maria Lundqvist flew to Tromsø, naïvely.",
    " Tides  turn.\n日本語 ",
    "The ferry leaves at nine or later. " * 25,
]
BIO_LABELS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
PROMPTS = {"query": "Find: ", "document": "Text: "}

pipeline: Any = transformers.pipeline


def run_ortq(command: str, directory: Path, *flags: str) -> Any:
    arguments = [sys.argv[1], command, str(directory), "--json", "--threads=1", *flags]
    process = subprocess.run([*arguments, *(f"-p={text}" for text in TEXTS)], capture_output=True, check=False)
    assert process.returncode == 0, process.stderr.decode()
    return json.loads(process.stdout)


def assert_close(actual: Any, expected: Any) -> None:
    np.testing.assert_allclose(np.array(actual), np.array(expected), rtol=0, atol=TOLERANCE)


def save_checkpoint(directory: Path, model_class: Any, model_type: str, **config_keys: Any) -> str:
    """Saves a two-layer model with seeded random weights, and its family's real tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZERS[model_type], **config_keys.pop("tokenizer_keys", {}))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.model_max_length = config_keys.pop("model_max_length", 128)
    sizes = {"hidden_size": HIDDEN_SIZE, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": len(tokenizer)}
    sizes["hidden_dim" if model_type == "distilbert" else "intermediate_size"] = 2 * HIDDEN_SIZE
    if model_type == "qwen3":
        sizes.update(num_key_value_heads=1, head_dim=16)
    config = AutoConfig.for_model(model_type, pad_token_id=tokenizer.pad_token_id, **sizes, **config_keys)
    torch.manual_seed(0)
    model = model_class.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def check_embedder(directory: Path, model_type: str, pooling: str = "mean", **settings: Any) -> None:
    """`settings` are arguments of the Transformer module, and `truncate_dim`."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    base, truncate_dim = save_checkpoint(directory / "base", AutoModel, model_type), settings.pop("truncate_dim", None)
    modules = [Transformer(base, **settings), Pooling(HIDDEN_SIZE, pooling, include_prompt=False)]
    SentenceTransformer(modules=modules, prompts=PROMPTS, truncate_dim=truncate_dim).save(str(directory / "saved"))
    model = SentenceTransformer(str(directory / "saved"), device="cpu")
    assert_close(run_ortq("embed", directory / "saved")["embeddings"], model.encode(TEXTS))
    for role in PROMPTS:
        actual = run_ortq("embed", directory / "saved", "--prompt-name", role)["embeddings"]
        assert_close(actual, getattr(model, f"encode_{role}")(TEXTS))


def check_reranker(directory: Path, model_type: str, form: str, **config_keys: Any) -> None:
    from sentence_transformers import CrossEncoder
    from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Pooling, Transformer

    model_class = {"modular": AutoModel, "causal": AutoModelForCausalLM}.get(form, AutoModelForSequenceClassification)
    saved = save_checkpoint(directory / "base", model_class, model_type, num_labels=1, **config_keys)
    if form == "modular":
        output = Dense(HIDDEN_SIZE, 1, activation_function=None, module_output_name="scores")
        head = [Dense(HIDDEN_SIZE, HIDDEN_SIZE, use_residual=True), LayerNorm(HIDDEN_SIZE), output]
        model = CrossEncoder(modules=[Transformer(saved), Pooling(HIDDEN_SIZE, "mean"), *head])
    elif form != "checkpoint":
        model = CrossEncoder(saved, max_length=48, prompts=PROMPTS, default_prompt_name="query")
    if form != "checkpoint":
        saved = str(directory / "saved")
        model.save(saved)
    expected = CrossEncoder(saved, device="cpu").predict([(QUERY, text) for text in TEXTS], batch_size=1)
    assert_close(run_ortq("rerank", Path(saved), "--query", QUERY)["scores"], expected)


def check_classifier(directory: Path, model_type: str, **config_keys: Any) -> None:
    saved = save_checkpoint(directory, AutoModelForSequenceClassification, model_type, **config_keys)
    results = pipeline("text-classification", saved, device="cpu")(TEXTS, top_k=None, truncation=True)
    expected = [[item["score"] for item in sorted(row, key=lambda item: item["label"])] for row in results]
    key = "values" if config_keys.get("problem_type") == "regression" else "probabilities"
    assert_close(run_ortq("classify", directory)[key], expected)


def check_entities(directory: Path, model_type: str, **config_keys: Any) -> None:
    saved = save_checkpoint(directory, AutoModelForTokenClassification, model_type, id2label=BIO_LABELS, **config_keys)
    tagger = pipeline("token-classification", saved, device="cpu")
    for strategy in ["simple", "first", "average", "max"]:
        output = run_ortq("classify", directory, "--aggregation", strategy)["entities"]
        for actual, expected in zip(output, tagger(TEXTS, aggregation_strategy=strategy), strict=True):
            spans = [(entity["label"], entity["start"], entity["end"]) for entity in actual]
            expected_spans = [(entity["entity_group"], entity["start"], entity["end"]) for entity in expected]
            assert spans == expected_spans, f"{strategy}: {spans}, expected {expected_spans}"
            assert_close([entity["score"] for entity in actual], [entity["score"] for entity in expected])


def check_answers(directory: Path, model_type: str, exports: bool = False, **config_keys: Any) -> None:
    saved = save_checkpoint(directory / "base", AutoModelForQuestionAnswering, model_type, **config_keys)
    answerer = pipeline("question-answering", saved, device="cpu")
    expected = [answerer(question=QUERY, context=text) for text in TEXTS]
    if exports:
        from optimum.onnxruntime import ORTModelForQuestionAnswering

        ORTModelForQuestionAnswering.from_pretrained(saved, export=True).save_pretrained(directory / "onnx")
        answerer.tokenizer.save_pretrained(directory / "onnx")
    output = run_ortq("answer", directory / ("onnx" if exports else "base"), "--question", QUERY)
    expected_spans = [[answer["start"], answer["end"]] for answer in expected]
    assert output["spans"] == expected_spans, f"{output['spans']}, expected {expected_spans}"
    assert_close(output["scores"], [answer["score"] for answer in expected])


def list_cases() -> Iterator["partial[None]"]:
    encoders = ["bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert"]
    if transformers.__version__.startswith("4."):
        yield from (partial(check_answers, model_type=family) for family in encoders)
        # Without special tokens, the pipeline masks the context in every window but the first.
        yield partial(check_answers, model_type="qwen3", model_max_length=384)
        yield from (partial(check_answers, model_type=family, exports=True) for family in ["bert", "roberta"])
        return
    for family in [*encoders, "qwen3", "gpt2"]:
        yield partial(check_embedder, model_type=family)
        yield partial(check_reranker, model_type=family, form="checkpoint")
        yield partial(check_classifier, model_type=family, num_labels=3)
        yield partial(check_entities, model_type=family)
    embedder_settings: list[dict[str, Any]] = [
        {"truncate_dim": 8, "do_lower_case": True},
        {"max_seq_length": 16, "query_length": 10, "document_length": 40},
        {"processing_kwargs": {"text": {"max_length": 20}, "chat_template": {"add_generation_prompt": True}}},
        {"processor_kwargs": {"model_max_length": 24, "truncation_side": "left"}},
    ]
    for settings in embedder_settings:
        yield partial(check_embedder, model_type="bert", pooling="cls", **settings)
        yield partial(check_embedder, model_type="qwen3", pooling="lasttoken", **settings)
    for family, form in [("bert", "saved"), ("qwen3", "saved"), ("bert", "modular"), ("qwen3", "modular")]:
        yield partial(check_reranker, model_type=family, form=form)
    yield partial(check_reranker, model_type="qwen3", form="causal")
    without_types = {"model_input_names": ["input_ids", "attention_mask"]}
    yield partial(check_reranker, model_type="bert", form="checkpoint", tokenizer_keys=without_types)
    for problem_type, label_count in [("regression", 1), ("regression", 3), ("multi_label_classification", 3)]:
        yield partial(check_classifier, model_type="bert", problem_type=problem_type, num_labels=label_count)
    yield partial(check_entities, model_type="roberta", tokenizer_keys={"add_prefix_space": True})


def main() -> int:
    torch.set_num_threads(1)
    failure_count = 0
    for case in list_cases():
        name = " ".join([case.func.__name__, *(f"{key}={value}" for key, value in case.keywords.items())])
        if not any(fnmatch.fnmatch(name, pattern) for pattern in sys.argv[2:] or ["*"]):
            continue
        with tempfile.TemporaryDirectory() as directory:
            try:
                case(Path(directory))
                print(f"ok   {name}", flush=True)
            except AssertionError as error:
                failure_count += 1
                print(f"FAIL {name}: {str(error)[:600]}", flush=True)
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
