import json

import pytest

from ragcache import InputError
from ragcache.options import Options
from tests.connectors.support import TOOL_TEMPLATE, prompt_of, script
from tests.support import SMALL_MODEL, passage, run


def tool(name, **properties):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    parameters |= {"required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


TOOLS = [tool("weather", city="string", days="integer"), tool("clock")]
ASKING = [{"role": "user", "content": "What is the weather in Oslo?"}]
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'


def template(call):
    """A chat template that writes each call `f` as `call`."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


HERMES = template("<tool_call>\n{{ f | tojson }}\n</tool_call>")
MISTRAL = template("[TOOL_CALLS] [{{ f | tojson }}]")
LLAMA = template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')


@pytest.fixture
def reply(make_engine, monkeypatch):
    def reply(said, chat_template=TOOL_TEMPLATE, messages=ASKING, **options):
        engine = make_engine(chat_template=chat_template)
        script(monkeypatch, engine, said)
        stream = run(engine, messages, **{"tools": TOOLS, "max_tokens": 200} | options)
        pieces = list(stream)
        assert "".join(pieces) == stream.answer.text
        return stream.answer

    return reply


def calls(answer):
    return [(call.name, call.arguments) for call in answer.tool_calls]


@pytest.mark.parametrize(
    ("chat_template", "said"),
    [
        (TOOL_TEMPLATE, f"<tool_call>[{OSLO}]</tool_call>"),
        (HERMES, f"<tool_call>\n{OSLO}\n</tool_call>\n"),
        (MISTRAL, f"[TOOL_CALLS] [{OSLO}]"),
        (LLAMA, OSLO.replace("arguments", "parameters")),
    ],
    ids=["smollm2", "hermes", "mistral", "llama"],
)
def test_a_call_is_read_in_the_templates_syntax_and_none_of_it_is_streamed(reply, chat_template, said):
    answer = reply(said, chat_template)
    assert (answer.text, calls(answer), answer.finish_reason) == ("", [("weather", {"city": "Oslo"})], "tool_calls")


def test_a_tokenizers_own_response_template_is_used_even_where_control_tokens_mark_the_call(make_engine, monkeypatch):
    written = "<repo_name>{{ f.name }}:{% for k, v in f.arguments.items() %}{{ k }}={{ v }}\n{% endfor %}<file_sep>"
    engine = make_engine(chat_template=template(written))
    syntax = {"open_pattern": r"<repo_name>(?P<name>\w+):", "close": "<file_sep>", "content": "kv-lines"}
    syntax |= {"content_args": {"kv_sep": "="}, "transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
    engine.prompts.tokeniser.tokenizer.response_template = {"fields": {"tool_calls": syntax}}
    script(monkeypatch, engine, "Wait<|im_start|>.<repo_name>weather:city=Oslo\ndays=3\n<file_sep>")
    answer = run(engine, ASKING, tools=TOOLS, max_tokens=50).answer
    assert (answer.text, calls(answer)) == ("Wait.", [("weather", {"city": "Oslo", "days": 3})])


def test_text_around_several_calls_is_kept(reply):
    answer = reply(f'Let me see.\n<tool_call>{OSLO}</tool_call>\n<tool_call>{{"name": "clock"}}</tool_call> Done.')
    assert answer.text == "Let me see. Done."
    assert calls(answer) == [("weather", {"city": "Oslo"}), ("clock", {})]
    assert len({call.id for call in answer.tool_calls}) == 2


@pytest.mark.parametrize("chat_template", [TOOL_TEMPLATE, LLAMA], ids=["smollm2", "llama"])
def test_a_reply_without_a_call_streams_unchanged(make_engine, monkeypatch, chat_template):
    said = ' It is 3 < 4 degrees, {"name": "cold"} <tool_ca'
    engine = make_engine(chat_template=chat_template)
    script(monkeypatch, engine, said)
    stream = run(engine, ASKING, tools=TOOLS, max_tokens=50)
    pieces = list(stream)
    assert "".join(pieces) == said
    assert len(pieces) > 5
    assert (stream.answer.tool_calls, stream.answer.finish_reason) == ([], "stop")


@pytest.mark.parametrize("body", ['{"name": weather}', '{"arguments": {}}', '{"name": "a", "arguments": 3}', "7"])
def test_a_malformed_call_comes_back_as_text(reply, body):
    said = f"Look: <tool_call>{body}</tool_call> there"
    answer = reply(said)
    assert (answer.text, answer.tool_calls, answer.finish_reason) == (said, [], "stop")


def test_a_call_cut_short_is_not_a_call(reply):
    answer = reply(f"<tool_call>[{OSLO}]</tool_call>", max_tokens=14)
    assert (answer.tool_calls, answer.finish_reason) == ([], "length")
    assert answer.text.startswith("<tool_call>")


@pytest.mark.parametrize(
    ("choice", "opening"),
    [
        ("required", '<tool_call>[{"name": "'),
        ("weather", '<tool_call>[{"name": "weather", "arguments": {"city": "'),
        (
            {"type": "function", "function": {"name": "weather"}},
            '<tool_call>[{"name": "weather", "arguments": {"city": "',
        ),
    ],
)
def test_tool_choice_begins_the_call_for_the_model(reply, choice, opening):
    answer = reply(f"<tool_call>[{OSLO}]</tool_call>".removeprefix(opening), tool_choice=choice)
    assert prompt_of(answer).endswith(f"<|im_start|>assistant\n{opening}")
    assert (answer.text, calls(answer)) == ("", [("weather", {"city": "Oslo"})])


@pytest.mark.parametrize(
    ("parameters", "said", "arguments"),
    [
        ({"properties": {}}, "", {}),
        ({"properties": {"zone": {}}}, ' {"zone": 1}}]</tool_call>', {"zone": 1}),
        ({"properties": {"zone": {}}, "required": ["zone"]}, " 1}}]</tool_call>", {"zone": 1}),
    ],
    ids=["no parameters", "none required", "not a string"],
)
def test_a_demanded_call_is_written_only_as_far_as_its_schema_dictates(reply, parameters, said, arguments):
    answer = reply(said, tools=[{"name": "clock", "parameters": parameters}], tool_choice="required")
    assert (answer.text, calls(answer)) == ("", [("clock", arguments)])


def test_tool_choice_none_hides_the_tools(reply):
    assert "clock" not in prompt_of(reply("Cold.", tool_choice="none"))


def test_a_real_model_fills_in_a_demanded_call(make_engine):
    engine = make_engine(model=SMALL_MODEL, chat_template=TOOL_TEMPLATE)
    answer = run(engine, ASKING, tools=[tool("weather", city="string")], tool_choice="required", max_tokens=24).answer
    assert [(name, arguments["city"]) for name, arguments in calls(answer)] == [("weather", "Oslo")]


def test_a_chunk_in_a_tool_message_is_reused_and_openai_arguments_are_decoded(make_engine):
    engine, chunk = make_engine(chat_template=TOOL_TEMPLATE), passage(1)
    engine.compute([chunk])
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": "Oslo"})}}
    history = [
        *ASKING,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": chunk},
    ]
    answer = run(engine, history, [chunk], tools=TOOLS, policy="block").answer
    assert OSLO in prompt_of(answer)
    assert [segment.text for segment in answer.prompt if segment.origin == "reused"] == [chunk]


@pytest.mark.parametrize(
    ("chat_template", "prompt", "message"),
    [
        (None, ASKING, "ignores tools"),
        (template("call {{ f.name }}"), ASKING, "cannot be read back"),
        (TOOL_TEMPLATE, "A raw prompt", "Use `chat`"),
        (TOOL_TEMPLATE, [{"role": "assistant", "tool_calls": [{"name": "clock"}]}], "each of tool_calls"),
    ],
    ids=["no tools", "unknown syntax", "raw prompt", "bad history"],
)
def test_tools_that_cannot_work_are_refused_at_once(make_engine, chat_template, prompt, message):
    with pytest.raises(InputError, match=message):
        run(make_engine(chat_template=chat_template), prompt, tools=TOOLS)


@pytest.mark.parametrize(
    "options", [{"tools": [{"type": "function"}]}, {"tool_choice": "required"}, {"tools": TOOLS, "tool_choice": "moon"}]
)
def test_bad_tool_options_are_refused(options):
    with pytest.raises(InputError, match="Bad tool"):
        Options.parse(options)


def test_a_json_answer_that_opens_with_a_name_is_not_a_call(reply):
    said = '{"name": "Marram", "cars": 0}'
    answer = reply(said, LLAMA)
    assert (answer.text, answer.tool_calls) == (said, [])
