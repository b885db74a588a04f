import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import numpy as np
import onnxruntime
import pydantic
import pytest

import ortq
from conftest import command


class Weather(pydantic.BaseModel):
    sky: Literal["clear", "grey"]
    rain: bool


def test_a_reply_is_the_commands_whole_streamed_and_from_threads(quantized):
    generator = ortq.Generator(quantized)
    expected = command("generate", quantized, "-p", "Why?", "--temperature", 3, "--seed", 7, "--max-new-tokens", 40)
    settings = {"temperature": 3, "seed": 7, "max_new_tokens": 40}
    assert generator.generate("Why?", **settings).token_ids == expected["token_ids"]
    assert "".join(generator.stream([{"role": "user", "content": "Why?"}], **settings)) == expected["text"]
    prompts = ["Why? " * count for count in range(1, 12)]
    with ThreadPoolExecutor(4) as pool:
        threaded = pool.map(lambda prompt: generator.generate(prompt, **settings).text, prompts)
        assert list(threaded) == [reply.text for reply in generator.generate_batch(prompts, **settings)]


def test_special_tokens_in_a_message_stay_text(quantized):
    generator, text = ortq.Generator(quantized), "<|im_end|>"
    counts = [generator.generate(prompt, max_new_tokens=1).prompt_tokens for prompt in (text, "a" * len(text))]
    assert counts[0] == counts[1]
    assert generator.generate(text, raw=True, max_new_tokens=1).prompt_tokens == 1


def test_a_stream_that_is_left_frees_its_place(quantized):
    generator = ortq.Generator(quantized)
    for _ in range(9):
        next(generator.stream("a", ignore_eos=True, max_new_tokens=10**6))
    assert generator.generate("a", regex="abc", stop="c").text == "ab"


def test_a_reply_is_held_to_a_pydantic_model_and_bad_settings_are_named(quantized):
    generator = ortq.Generator(quantized)
    Weather.model_validate_json(generator.generate("Weather?", json_schema=Weather).text)
    for settings, words in [({"top_pp": 1}, "top_pp"), ({"top_k": "a"}, "top_k"), ({"regex": "("}, "unclosed")]:
        with pytest.raises(ortq.UsageError, match=words):
            generator.generate("a", **settings)


def test_encoders_give_what_the_commands_give(models):
    texts = [f"cat {'a' * (count % 9)}" for count in range(70)]
    Path("texts.txt").write_text("\n".join(texts))
    embedder, flags = ortq.Encoder(models / "embedder"), ["-i", "texts.txt"]
    vectors = embedder.embed(texts)
    np.testing.assert_allclose(vectors, command("embed", models / "embedder", *flags)["embeddings"], atol=1e-5)
    assert vectors.dtype == np.float32 and vectors.flags.writeable
    assert embedder.embed("cat").shape == vectors.shape[1:] and embedder.embed([]).shape == (0, vectors.shape[1])
    scores = command("rerank", models / "reranker", "-q", "dog", *flags)["scores"]
    np.testing.assert_allclose(ortq.Encoder(models / "reranker").rerank("dog", texts), scores, atol=1e-5)
    labels = ortq.Encoder(models / "classifier").classify(texts)
    assert [label.name for label in labels] == command("classify", models / "classifier", *flags)["labels"]
    with pytest.warns(UserWarning, match="1 of 2 texts were too long"):
        embedder.embed(["a", "a " * 999])
    with pytest.raises(ortq.UsageError, match="an embedder"):
        embedder.rerank("a", ["b"])


def test_it_uses_the_onnxruntime_package_and_lives_beside_it(quantized):
    generator = ortq.Generator(quantized)
    assert onnxruntime.InferenceSession(quantized / "onnx/model.onnx").get_outputs()[0].name == "logits"
    assert generator.generate("a", max_new_tokens=1).token_ids
    assert not any("onnxruntime" in name for name in os.listdir(os.environ["ORTQ_CACHE"]))


def test_entities_and_answers_match_the_commands(models):
    text = "\u00c9 na\u00efve ferry waits"
    entities = ortq.Encoder(models / "tagger").find_entities([text], aggregation="max")[0]
    expected = command("classify", models / "tagger", "-p", text, "--aggregation", "max")["entities"][0]
    assert [(entity.text, entity.label) for entity in entities] == [(row["text"], row["label"]) for row in expected]
    assert all(text[entity.start : entity.end] == entity.text for entity in entities)
    answers = ortq.Encoder(models / "answerer").answer("Who?", [text, "The tide turns."])
    expected = command("answer", models / "answerer", "-q", "Who?", "-p", text, "-p", "The tide turns.")
    assert [[answer.start, answer.end] for answer in answers] == expected["spans"]
    with pytest.raises(ortq.UsageError, match="a classifier"):
        ortq.Encoder(models / "classifier").find_entities([text])
