"""The official client, changed only in its base URL."""

import json

import openai
import pytest
from openai.types.chat import ChatCompletion

from ragcache.errors import BackendError
from tests.connectors.support import script
from tests.knowledge.support import article, paragraph
from tests.server.support import ROOT

QUESTION = [{"role": "user", "content": f"Read this.\n\n{paragraph(3)}\n\n{paragraph(1)}\n\nWhat is it about?"}]
FUSED = {"policy": "block", "prefix_cache": False}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Tessaly"}}</tool_call>'


@pytest.fixture
def api(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def chat(api, messages=QUESTION, **options):
    return api.chat.completions.create(model="gpt-4o", messages=messages, **options)


def test_chat_gives_what_the_library_gives(api, rag):
    expected = rag.chat(QUESTION, max_tokens=6, **FUSED)
    reply = chat(api, max_completion_tokens=6, extra_body={"ragcache": FUSED})
    ChatCompletion.model_validate(reply.to_dict())
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.text, "length")
    assert reply.usage.prompt_tokens_details.cached_tokens == expected.usage.reused_tokens > 40
    assert reply.usage.total_tokens == expected.usage.prompt_tokens + 6
    assert (reply.ragcache["policy"], reply.model) == ("block", rag.model)


def test_stored_chunks_are_reused_with_no_option_at_all(api, rag):
    rag.upsert("long.md", article(*range(10, 40)))
    system = {"role": "developer", "content": [{"type": "text", "text": article(*reversed(range(10, 40)))}]}
    reply = chat(api, [system, {"role": "user", "content": "Which?"}], max_tokens=1)
    assert reply.ragcache["policy"] == "auto"
    assert reply.usage.prompt_tokens_details.cached_tokens > reply.usage.prompt_tokens / 3


def test_a_stream_adds_up_to_the_whole(api):
    options = {"max_tokens": 6, "temperature": 1, "seed": -5, "extra_body": {"ragcache": FUSED}}
    whole = chat(api, **options)
    *chunks, last = chat(api, stream=True, stream_options={"include_usage": True}, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (chunks[0].choices[0].delta.role, last.choices, last.usage) == ("assistant", [], whole.usage)


def test_completions(api, rag):
    prompt = f"Text:\n\n{paragraph(2)}\n\nSummary:"
    expected = rag.complete(prompt, max_tokens=5, **FUSED)
    options = {"model": "any", "max_tokens": 5, "extra_body": {"ragcache": FUSED}}
    reply = api.completions.create(prompt=prompt, **options)
    assert reply.choices[0].text == expected.text
    assert reply.usage.prompt_tokens_details.cached_tokens == expected.usage.reused_tokens > 0
    chunks = api.completions.create(prompt=[prompt], stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text


def test_models(api, rag):
    assert [model.id for model in api.models.list()] == [rag.model] == [api.models.retrieve("org/name").id]


def test_a_tool_is_called_and_its_result_goes_back(api, rag, monkeypatch):
    script(monkeypatch, rag.engine, CALL, "At six. STOP here")
    [choice] = chat(api, tools=TOOLS).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "tide")
    assert json.loads(call.function.arguments) == {"port": "Tessaly"}

    result = {"role": "tool", "tool_call_id": call.id, "content": paragraph(2)}
    history = [{"role": "user", "content": "When?"}, choice.message, result]
    reply = chat(api, history, tools=TOOLS, stop=" STOP", extra_body={"ragcache": FUSED})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("At six.", "stop")
    assert reply.usage.prompt_tokens_details.cached_tokens > 20


@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_streamed_tool_calls(api, rag, monkeypatch, parallel, count):
    script(monkeypatch, rag.engine, CALL + CALL)
    with api.chat.completions.stream(model="x", messages=QUESTION, tools=TOOLS, parallel_tool_calls=parallel) as stream:
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == [{"port": "Tessaly"}] * count


def test_what_cannot_be_honoured_is_refused_by_name(api):
    refused = {"n": 2, "logprobs": True, "response_format": {"type": "json_object"}, "max_tokens": 0, "top_p": 2}
    for name, value in refused.items():
        with pytest.raises(openai.BadRequestError, match=f"Bad {name}"):
            chat(api, **{name: value})
    with pytest.raises(openai.BadRequestError, match="window is 4,096"):
        chat(api, [{"role": "user", "content": "word " * 5000}], stream=True)


def test_a_backend_failure_reaches_the_client(api, rag, monkeypatch):
    def fail(request, cancelled):
        raise BackendError("SGLang is down.")

    monkeypatch.setattr(rag.engine.backend, "generate", fail)
    with pytest.raises(openai.APIStatusError, match="SGLang is down") as raised:
        chat(api)
    assert raised.value.status_code == 502
    with pytest.raises(openai.APIError, match="SGLang is down"):
        list(chat(api, stream=True))


def test_the_manuals_example_runs(url):
    page = (ROOT / "docs/server.md").read_text()
    example, names = page.partition("```python\n")[2].partition("```")[0], {}
    exec(example.replace("http://127.0.0.1:8000", url), names)
    assert names["reply"].ragcache["fresh_tokens"] == names["reply"].usage.prompt_tokens
