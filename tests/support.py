"""Models, texts and measurements that several test files share."""

import random
import time

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ragcache.options import Options
from ragcache.prompt.recognise import Recogniser
from ragcache.prompt.template import LEAD_IN

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

WORDS = [
    *("harbour", "lantern", "copper", "tide", "ledger", "orchard", "signal", "winter", "engine", "market"),
    *("pilot", "granite", "river", "violet", "archive", "kettle", "meadow", "compass", "furnace", "ribbon"),
    *("seven", "north", "quiet", "borrowed", "under", "beside", "carries", "holds"),
]


def word_vectors(texts):
    """An embedder that loads nothing: how often each of `WORDS` occurs."""
    return [[1.0, *(text.lower().count(word) for word in WORDS)] for text in texts]


def passage(seed, words=40):
    rng = random.Random(seed)
    return " ".join(rng.choices(WORDS, k=words)).capitalize() + "."


def save_tiny_model(folder, kind="llama", seed=0, **overrides):
    """A random model with the real SmolLM2 tokenizer. Its weights are large enough for context to matter."""
    transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.15,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
    }
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | overrides)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def run(engine, prompt, stored=(), recipe=None, inspect=None, **options):
    """Starts a generation in which the texts in `stored` are recognised."""
    options = Options.parse({"max_tokens": 4} | options)
    return engine.stream(
        prompt, options, Recogniser(stored), started=time.perf_counter(), recipe=recipe, inspect=inspect
    )


CONTINUATION = [300, 4000, 57, 812]


def logits_and_answer(engine, prompt, stored=(), **options):
    """The logits after the prompt and after each token of `CONTINUATION` but the last."""
    seen = []

    def inspect(decoding):
        seen.append(decoding.forced(CONTINUATION))

    answer = run(engine, prompt, stored, inspect=inspect, **options).answer
    return seen[0].cpu(), answer


def reference_logits(network, tokenizer, messages):
    """What `logits_and_answer` must give, from transformers alone."""
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    with torch.inference_mode():
        return network(torch.tensor([tokens + CONTINUATION[:-1]])).logits[0, -len(CONTINUATION) :]


def behind_lead_in(engine, text):
    """Messages in which `text` stands just where it stood when its KV was stored."""
    lead_in = engine.prompts.tokeniser.tokenizer.decode(engine.prompts.framing.lead_in)
    return [{"role": "user", "content": f"{lead_in[lead_in.index(LEAD_IN[0]) :]}{text}\n\nWhich one?"}]
