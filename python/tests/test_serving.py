"""OpenAI's own client against the wheel's `ortq serve`."""

import json
import subprocess
from typing import Literal

import openai
import pydantic
import pytest

from conftest import COMMAND, command


class Weather(pydantic.BaseModel):
    sky: Literal["clear", "grey"]
    rain: bool


@pytest.fixture(scope="module")
def client(quantized, models):
    arguments = [COMMAND, "serve", quantized, models / "embedder", "--port", "0", "--api-key", "key"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        url = server.stdout.readline().split()[-1]
        yield openai.OpenAI(base_url=url, api_key="key", http_client=openai.DefaultHttpxClient(trust_env=False))
        server.terminate()
    assert server.returncode == 0


def ask(**more):
    return {"model": "any", "messages": [{"role": "user", "content": "Why?"}], "temperature": 0, **more}


def test_chat_whole_and_streamed(client, quantized):
    expected = command("generate", quantized, "-p", "Why?", "--greedy", "--max-new-tokens", 20)["text"]
    assert client.chat.completions.create(**ask(max_tokens=20)).choices[0].message.content == expected
    chunks = client.chat.completions.create(**ask(max_tokens=20, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


def test_parse_and_a_tool_round_trip(client):
    assert isinstance(client.chat.completions.parse(**ask(response_format=Weather)).choices[0].message.parsed, Weather)
    request = ask(tools=[openai.pydantic_function_tool(Weather)], parallel_tool_calls=False)
    with client.chat.completions.stream(**request, tool_choice="required") as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert call.function.parsed_arguments == Weather(**json.loads(call.function.arguments))
    request["messages"] += [message, {"role": "tool", "tool_call_id": call.id, "content": "noted"}]
    assert client.chat.completions.create(**request, max_tokens=4).usage.completion_tokens == 4


def test_embeddings_models_and_errors(client, models):
    expected = command("embed", models / "embedder", "-p", "a cat")["embeddings"][0]
    assert client.embeddings.create(model="any", input=["a cat"]).data[0].embedding == pytest.approx(expected, abs=1e-5)
    assert [model.id for model in client.models.list()] == ["tiny", "embedder"]
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(**ask(extra_body={"mirostat": 2}))
    assert refused.value.param == "mirostat"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()
