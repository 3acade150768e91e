"""The stock parts of a LlamaIndex pipeline, and a way to see its LLM's last response."""

from llama_index.core import Settings
from llama_index.core.callbacks import CallbackManager, LlamaDebugHandler
from llama_index.core.embeddings import BaseEmbedding
from sample import embed

_debug = LlamaDebugHandler(print_trace_on_end=False)
Settings.callback_manager = CallbackManager([_debug])


class MiniLM(BaseEmbedding):
    def _get_text_embedding(self, text):
        return embed([text])[0]

    def _get_query_embedding(self, query):
        return embed([query])[0]

    async def _aget_query_embedding(self, query):
        return embed([query])[0]


def last_usage():
    """A query engine returns only the LLM's text, so the rest is read from a callback."""
    _, end = _debug.get_llm_inputs_outputs()[-1]
    return end.payload["response"].additional_kwargs["ragcache"]
