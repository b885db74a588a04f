"""Record how transformers tokenizes and renders, for the tests of ortq-folder.

tokenizer_fixtures.py tokenizers expressions chats          the small fixtures (seconds)
tokenizer_fixtures.py chats --templates DIR --output DIR    every template under DIR
"""

import argparse
import io
import json
import tempfile
from datetime import date
from pathlib import Path
from typing import Any

import jinja2
import sentencepiece
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

FIXTURES = Path(__file__).resolve().parent.parent / "folder/tests/fixtures"

Record = dict[str, Any]

TEXTS = [
    "In 2024 it'S  1500.\n\n",
    " cafe\u0301 it",
    "it<s>it </s> it<|endoftext|>",
    "it <tool> it<tool>it <x> <y>",
]
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>"]


def trained(spell: Any) -> Tokenizer:
    """Its merges cross the ends of words, so that any change in the splitting shows in the ids."""
    core = Tokenizer(models.BPE())
    trainer: Any = trainers.BpeTrainer
    texts = [spell(text) for text in [*TEXTS, "caf\u00e9"]]
    core.train_from_iterator(texts, trainer(vocab_size=90, special_tokens=SPECIAL, max_token_length=4))
    return core


def sentencepiece_model(**settings: Any) -> list[int]:
    """The bytes of a `tokenizer.model`."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["In 2024 it is  1500.", "caf\u00e9 it it", "it  tool in 1500 tools, so 2024"] * 4),
        model_writer=file,
        hard_vocab_limit=False,
        character_coverage=1.0,
        user_defined_symbols=["<tool>", "s."],
        control_symbols=["<x>"],
        minloglevel=2,
        **settings,
    )
    return list(file.getvalue())


def sentencepiece_models() -> Record:
    as_llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    as_llama |= {"remove_extra_whitespaces": False, "split_by_whitespace": False, "vocab_size": 310}
    with tempfile.NamedTemporaryFile("w", suffix=".tsv") as rules:
        # One rule, e with a combining acute accent, since the usual table takes 240 kB.
        rules.write("65 301\tE9\n")
        rules.flush()
        unigram = bytes(sentencepiece_model(model_type="unigram", vocab_size=40, normalization_rule_tsv=rules.name))
        unigram = unigram.replace(rules.name.encode(), b"-" * len(rules.name))
    no_space = sentencepiece_model(
        model_type="bpe", vocab_size=50, add_dummy_prefix=False, normalization_rule_name="identity"
    )
    return {"bpe model": sentencepiece_model(**as_llama), "unigram model": list(unigram), "plain model": no_space}


def shared_files() -> Record:
    """The files that many cases have, by the names that the cases give for them."""
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    byte_level = trained(lambda text: spelling.pre_tokenize_str(text)[0][0])
    byte_level.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    byte_level.decoder = decoders.ByteLevel()
    pieces = trained(lambda text: "▁" + text.replace(" ", "▁"))
    pieces.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    pieces.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    files = {"bytes": json.loads(byte_level.to_str()), "pieces": json.loads(pieces.to_str())}
    for name, core in [("bytes", byte_level), ("pieces", pieces)]:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        core.add_tokens(["<y>"])
        files[f"{name} with BOS"] = json.loads(core.to_str())
    model = files["bytes"]["model"]
    merges = "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in model["merges"])
    return {**files, "vocab": model["vocab"], "merges": merges, **sentencepiece_models()}


def folder(saved: str | None, kind: str | None, model_type: str = "llama", **config: Any) -> Record:
    files: Record = {"tokenizer.json": saved} if saved else {"vocab.json": "vocab", "merges.txt": "merges"}
    config = {"tokenizer_class": kind, **config} if kind else config
    return {**files, "config.json": {"model_type": model_type}, "tokenizer_config.json": config}


def sentencepiece_folders() -> list[Record]:
    def of(model: str, kind: str | None, model_type: str = "llama", **config: Any) -> Record:
        files = folder(model, kind, model_type, **config)
        return {"tokenizer.model": files.pop("tokenizer.json"), **files}

    generic, llama = "PreTrainedTokenizerFast", "LlamaTokenizer"
    cases = [of("bpe model", kind, add_bos_token=True) for kind in [llama, "GemmaTokenizer", generic, None]]
    cases += [
        of("bpe model", "CodeLlamaTokenizer"),
        of("bpe model", None, "gemma2"),
        of("bpe model", llama, legacy=True),
    ]
    cases += [of("bpe model", llama, "mistral", legacy=legacy, add_bos_token=True) for legacy in [False, True]]
    cases += [of(model, kind) for model in ["unigram model", "plain model"] for kind in [llama, generic]]
    for model_type in ["llama", "phi3"]:
        listed = {"2": {"content": "</s>", "rstrip": True, "special": True}, "310": {"content": "<|endoftext|>"}}
        cases += [
            of("bpe model", llama, model_type, added_tokens_decoder=listed),
            of("bpe model", llama, model_type, added_tokens_decoder={"4": {"content": "<y>", "special": True}}),
            of("bpe model", llama, model_type, additional_special_tokens=["<y>"]),
            {**of("bpe model", llama, model_type), "added_tokens.json": {"<y>": 310}},
        ]
    return cases


def folders() -> list[Record]:
    generic, llama = "PreTrainedTokenizerFast", "LlamaTokenizer"
    byte_classes = ["GPT2Tokenizer", "GPTNeoXTokenizerFast", "Qwen2Tokenizer", "CodeGenTokenizer"]
    ends: Record = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True, "add_eos_token": True}
    cases = [folder(saved, kind) for kind in byte_classes for saved in [None, "bytes with BOS"]]
    cases += [folder("bytes", "Qwen3_5Tokenizer"), folder("bytes", generic, "qwen3_5")]
    for saved in [None, "bytes"]:
        cases += [folder(saved, None, model_type) for model_type in ["gpt2", "opt", "qwen2", "qwen3", "llama"]]
        cases += [folder(saved, "GPT2Tokenizer", model_type) for model_type in ["qwen2", "qwen3", "phi3"]]
        cases += [folder(saved, kind, add_prefix_space=True) for kind in ["GPT2Tokenizer", "Qwen2Tokenizer", generic]]
        cases += [folder(saved, "GPT2Tokenizer", **ends), folder(saved, "GPT2Tokenizer", split_special_tokens=True)]
    cases += [folder("bytes with BOS", "LlamaTokenizerFast", model_type) for model_type in ["llama", "qwen2"]]
    for kind in [llama, "CodeLlamaTokenizer", "GemmaTokenizer", generic]:
        cases += [folder("pieces", kind, **ends), folder("pieces with BOS", kind, add_bos_token=False)]
    cases += [folder("pieces", llama, legacy=True), folder("pieces", llama, add_prefix_space=False)]
    cases += [folder("pieces", llama, model_type) for model_type in ["mistral", "phi3"]]
    cases += [folder("pieces", None, "gemma2"), folder("pieces", llama, unk_token=None, bos_token=None)]
    cases += [{**folder(None, None), "config.json": {"model_type": "llama", "tokenizer_class": "Qwen2Tokenizer"}}]

    stripping = {"content": "<tool>", "lstrip": True, "rstrip": True}
    for saved, kind in [(None, "Qwen2Tokenizer"), ("pieces with BOS", llama), ("pieces with BOS", generic)]:
        added = {"added_tokens.json": {"<x>": 201, "<tool>": 200}}
        listed = {"200": {"content": "<tool>", "single_word": True}, "2": {"content": "</s>", "rstrip": True}}
        cases += [
            {**folder(saved, kind), **added},
            {**folder(saved, kind, additional_special_tokens=["<x>"], extra_special_tokens={}), **added},
            {**folder(saved, kind, eos_token="</s>", added_tokens_decoder=listed), **added},
            {**folder(saved, kind, pad_token="<x>"), "special_tokens_map.json": {"pad_token": stripping}},
            {**folder(saved, kind), "special_tokens_map.json": {"additional_special_tokens": ["<x>", "<tool>"]}},
            folder(saved, kind, extra_special_tokens=["<x>"], mask_token={"__type": "AddedToken", **stripping}),
            {**folder(saved, kind, pad_token={"__type": "AddedToken", **stripping}), **added},
            folder(saved, kind, extra_special_tokens=[{"__type": "AddedToken", "content": "<x>"}]),
            folder(saved, kind, extra_special_tokens={"call_token": "<tool>"}, image_token="<x>"),
        ]
    return cases + sentencepiece_folders()


def tokenized(files: Record, shared: Record) -> Record:
    with tempfile.TemporaryDirectory() as path:
        for name, entry in files.items():
            content = shared[entry] if isinstance(entry, str) else entry
            text = content if isinstance(content, str) else json.dumps(content)
            Path(path, name).write_bytes(bytes(content) if isinstance(content, list) else text.encode())
        try:
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(path)
        except ValueError:
            return {"files": files, "ids": None}
    ids = [tokenizer.encode(text) for text in TEXTS]
    return {"files": files, "ids": ids, "decoded": tokenizer.decode(ids[1] + ids[2] + ids[3], skip_special_tokens=True)}


def tokenizers(_: Path) -> list[Record]:
    shared = shared_files()
    return [{"texts": TEXTS, "shared": shared}, *(tokenized(files, shared) for files in folders())]


def rendered(config: Record, conversation: Record) -> str | None:
    keys = ["chat_template", "bos_token", "eos_token", "pad_token", "unk_token"]
    tokenizer: Any = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), **{key: config.get(key) for key in keys}
    )
    try:
        text: str = tokenizer.apply_chat_template(
            conversation["messages"],
            tools=conversation.get("tools"),
            add_generation_prompt=conversation.get("add_generation_prompt", True),
            tokenize=False,
            **conversation.get("variables", {}),
        )
    except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError):
        return None
    for form in ["%d %B %Y", "%d %b %Y"]:
        text = text.replace(date.today().strftime(form), f"<today {form}>")
    return text


def expressions(_: Path) -> list[Record]:
    """Renders again the template of each line, so a new case is a line with only a `template`."""
    lines = (FIXTURES / "expressions.jsonl").read_text(encoding="utf-8").splitlines()
    conversation = {"messages": [{"role": "user", "content": " é, b  c,\td "}]}
    templates = [json.loads(line)["template"] for line in lines]
    return [{"template": text, "text": rendered({"chat_template": text}, conversation)} for text in templates]


def chats(root: Path) -> list[Record]:
    conversations = json.loads((FIXTURES / "conversations.json").read_text(encoding="utf-8"))
    records = []
    for path in sorted([*root.rglob("*.jinja"), *root.rglob("tokenizer_config.json")]):
        text = path.read_text(encoding="utf-8")
        alone = {"chat_template": text, "bos_token": "<s>", "eos_token": "</s>"}
        config = alone if path.suffix == ".jinja" else json.loads(text)
        for name, conversation in conversations.items() if "chat_template" in config else []:
            template = path.relative_to(root).as_posix()
            records.append({"template": template, "conversation": name, "text": rendered(config, conversation)})
    return records


def main() -> None:
    makers = {"tokenizers": tokenizers, "expressions": expressions, "chats": chats}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fixtures", nargs="+", choices=makers)
    parser.add_argument("--templates", type=Path, default=FIXTURES / "templates")
    parser.add_argument("--output", type=Path, default=FIXTURES)
    arguments = parser.parse_args()
    for name in arguments.fixtures:
        lines = [json.dumps(record, ensure_ascii=False) + "\n" for record in makers[name](arguments.templates)]
        (arguments.output / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
