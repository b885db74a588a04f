"""Records what transformers and sentence-transformers make of the tiny encoders, for the runtime's tests.

    cargo run -p ortq-testing --example write_encoders DIRECTORY
    python scripts/encoder_fixtures.py DIRECTORY

Needs: pip install torch transformers sentence-transformers

transformers 5 has no question-answering pipeline. Run the script again under transformers 4.57 to record those models.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer

FIXTURE = Path(__file__).parents[1] / "runtime/tests/fixtures/encoders.jsonl"
QUERY = "Which Ferry leaves first?"
# Two are of like length and share a padded batch. The last is over every limit but the decoder's.
TEXTS = ["The Ferry leaves at 9.", "Café au lait, s'il vous plaît", "Tides turn twice a day; boats wait. " * 6]
LIMIT = 160

CONFIG, TOKENIZER = "config.json", "tokenizer_config.json"
TRANSFORMER, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
BIO_LABELS = {"id2label": {"0": "O", "1": "B-PER", "2": "I-PER"}, "label2id": None}
LENGTHS = {TRANSFORMER: {"max_seq_length": 20, "query_length": 9, "document_length": 40}}
PROMPT = {"prompts": {"query": "Find it."}, "default_prompt_name": "query"}
PARTS_TEMPLATE = (
    "{{ task }}{{ mode }}{% for message in messages %}[{{ message.role }}]{{ message.content[0].text }}{% endfor %}END"
)
Case = dict[str, Any]


def build_message_config(output: str = "last_hidden_state", content_format: str = "flat", **keys: Any) -> Case:
    method = {"method": "forward", "method_output_name": output}
    feature = "token_embeddings" if output == "last_hidden_state" else "causal_logits"
    modalities = {"text": method, "message": {**method, "format": content_format}}
    return {"modality_config": modalities, "module_output_name": feature, **keys}


def build_case(model: str, name: str, files: Case, **arguments: Any) -> Case:
    """`files` holds the keys to set in each file of the checkpoint."""
    return {"model": model, "case": name, "files": files, **arguments}


def build_template_kwargs(**arguments: Any) -> Case:
    return {"chat_template": arguments}


SETTING_CASES = [
    build_case("bert-mean", "truncate_dim", {MODEL: {"truncate_dim": 5}}),
    build_case("bert-mean", "tokenizer_args", {TRANSFORMER: {"tokenizer_args": {"do_lower_case": False}}}),
    build_case(
        "bert-mean",
        "processor_kwargs",
        {TRANSFORMER: {"max_seq_length": 30, "processor_kwargs": {"model_max_length": 12, "truncation_side": "left"}}},
    ),
    build_case(
        "bert-mean",
        "processing_kwargs",
        {TRANSFORMER: {"max_seq_length": 10, "processing_kwargs": {"text": {"max_length": 24}}}},
    ),
    build_case("bert-mean", "max_len", {TOKENIZER: {"max_len": 14}}),
    build_case("bert-mean", "query_length", LENGTHS, prompt_name="query"),
    build_case("bert-mean", "document_length", LENGTHS, prompt_name="document"),
    build_case("bert-mean", "no role", LENGTHS),
    build_case("modernbert-mean", "sliding_window", {CONFIG: {"sliding_window": 3}}),
    build_case("qwen3-lasttoken", "message", {TRANSFORMER: build_message_config(), MODEL: PROMPT}),
    build_case(
        "qwen3-lasttoken",
        "message suffix",
        {
            TRANSFORMER: build_message_config(
                max_seq_length=48, processing_kwargs=build_template_kwargs(add_generation_prompt=True)
            )
        },
    ),
    build_case(
        "qwen3-lasttoken",
        "message parts and variables",
        {
            TRANSFORMER: build_message_config(
                content_format="structured",
                processing_kwargs=build_template_kwargs(mode="fast", restore_suffix=False, max_length=50),
            ),
            TOKENIZER: {"chat_template": PARTS_TEMPLATE},
            MODEL: PROMPT,
        },
        prompt_name="query",
    ),
    build_case("qwen3-logitscore", "message pair", {TRANSFORMER: build_message_config("logits")}),
    build_case("qwen3-reranker", "no template", {TOKENIZER: {"chat_template": None}}),
    build_case("bert-reranker", "no token types", {TOKENIZER: {"model_input_names": ["input_ids", "attention_mask"]}}),
    build_case("bert-reranker", "DistilBERT's class", {TOKENIZER: {"tokenizer_class": "DistilBertTokenizer"}}),
    build_case("xlm-roberta-reranker", "BERT's class", {TOKENIZER: {"tokenizer_class": "BertTokenizer"}}),
    build_case("bert-reranker", "regression", {CONFIG: {"problem_type": "regression"}}, classifies=True),
    build_case("bert-classifier", "regression", {CONFIG: {"problem_type": "regression"}}, classifies=True),
    *(
        build_case("roberta-tagger", strategy, {CONFIG: BIO_LABELS}, aggregation=strategy)
        for strategy in ["simple", "first", "average", "max"]
    ),
]


def embed_texts(directory: Path, prompt_name: str | None) -> Any:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(directory), device="cpu")
    return getattr(model, f"encode_{prompt_name}" if prompt_name else "encode")(TEXTS)


def rerank_texts(directory: Path) -> Any:
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(directory), device="cpu").predict([(QUERY, text) for text in TEXTS])[:, None]


def compute_probabilities(directory: Path, loader: Any, texts: list[str]) -> Any:
    model, loading = loader.from_pretrained(directory, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"], loading
    is_short = model.config.model_type in ("roberta", "mpnet", "modernbert")
    limit = LIMIT if is_short else model.config.max_position_embeddings
    tokenizer = AutoTokenizer.from_pretrained(directory)
    feeds = tokenizer(
        texts, padding=True, truncation=True, max_length=limit, return_tensors="pt", return_special_tokens_mask=True
    )
    is_text = feeds.pop("special_tokens_mask") == 0
    with torch.no_grad():
        probabilities = model(**feeds).logits.softmax(-1)
    return (probabilities[is_text] if probabilities.ndim == 3 else probabilities).numpy()


def create_pipeline(task: str, directory: Path, **arguments: Any) -> Any:
    factory: Any = transformers.pipeline
    pipeline = factory(task, str(directory), device="cpu", **arguments)
    limit = min(pipeline.tokenizer.model_max_length, pipeline.model.config.max_position_embeddings)
    pipeline.tokenizer.model_max_length = limit
    return pipeline


def describe_spans(results: list[dict[str, Any]]) -> list[list[float]]:
    return [[result["start"], result["end"], result["score"]] for result in results]


def compute_expected(directory: Path, case: Case) -> Any:
    if case.get("classifies"):
        pipeline = create_pipeline("text-classification", directory)
        label_ids = {label: index for index, label in pipeline.model.config.id2label.items()}
        results = pipeline(TEXTS, top_k=None, truncation=True)
        return [[item["score"] for item in sorted(row, key=lambda item: label_ids[item["label"]])] for row in results]
    if strategy := case.get("aggregation"):
        results = create_pipeline("token-classification", directory, aggregation_strategy=strategy)(TEXTS)
        return describe_spans([entity for entities in results for entity in entities])
    match case["model"].rsplit("-", 1)[1]:
        case "reranker" | "modularreranker" | "logitscore":
            return rerank_texts(directory)
        case "classifier":
            return compute_probabilities(directory, AutoModelForSequenceClassification, TEXTS)
        case "tagger":
            return compute_probabilities(directory, AutoModelForTokenClassification, TEXTS[:1])
        case "answerer":
            pipeline = create_pipeline("question-answering", directory)
            return describe_spans([pipeline(question=QUERY, context=text) for text in TEXTS])
        case _:
            return embed_texts(directory, case.get("prompt_name"))


def record_case(root_directory: Path, case: Case) -> Case:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = shutil.copytree(root_directory / case["model"], Path(temporary_directory, "model"))
        for name, keys in case.get("files", {}).items():
            path = directory / name
            path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **keys}))
        return {**case, "expected": np.round(np.array(compute_expected(directory, case), np.float64), 7).tolist()}


def main() -> None:
    root_directory = Path(sys.argv[1])
    has_answer_pipeline = transformers.__version__.startswith("4.")

    def is_recordable(case: Case) -> bool:
        return bool(case["model"].endswith("answerer") == has_answer_pipeline)

    cases = [{"model": directory.name} for directory in sorted(root_directory.iterdir())] + SETTING_CASES
    records = [record for record in map(json.loads, FIXTURE.read_text().splitlines()[1:]) if not is_recordable(record)]
    records += [record_case(root_directory, case) for case in cases if is_recordable(case)]
    records.sort(key=lambda record: (record["model"], record.get("case", "")))
    lines = [json.dumps(record, separators=(",", ":")) for record in [{"query": QUERY, "texts": TEXTS}, *records]]
    FIXTURE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
