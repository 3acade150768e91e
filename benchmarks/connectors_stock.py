"""A stock pipeline of each framework, timed with its usual local Hugging Face LLM and then with ours.

    pip install -c constraints.txt langchain-huggingface llama-index-llms-huggingface
    python -m benchmarks.connectors_stock DATA [--framework langchain] [--questions 3] [--kb DIR] [--model M]

DATA holds `wiki/*.md` and `wiki-questions.jsonl`. The pipelines retrieve 10 chunks from the opening of one article,
and only the LLM differs: same weights, dtype and device, greedy decoding. Times run from the call on the pipeline, so
they include retrieval. `--kb` keeps the KV between runs, and supplies its calibration to `auto`. Replies are cut at
16 tokens and printed, not scored: `ragcache bench` measures quality.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline
from llama_index.core import VectorStoreIndex
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.schema import TextNode
from llama_index.llms.huggingface import HuggingFaceLLM
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from langchain_ragcache import ChatRagCache
from llama_index_ragcache import RagCacheLLM
from ragcache import RagCache
from ragcache.backends.embedded.hardware import choose_hardware

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import langchain_pipeline
import llama_index_pipeline

K, CHUNKS, ANSWER_TOKENS = 10, 14, 16
OURS = {"auto": {}, "qcfuse 0.15": {"policy": "qcfuse", "ratio": 0.15}}


def langchain(chunks, network, tokenizer):
    """Returns the pipeline as a function of an LLM and a question, the stock LLM, and our LLM's class."""
    retriever = InMemoryVectorStore.from_texts(chunks, langchain_pipeline.MiniLM()).as_retriever(search_kwargs={"k": K})
    options = {"max_new_tokens": ANSWER_TOKENS, "do_sample": False, "return_full_text": False}
    local = HuggingFacePipeline(pipeline=pipeline("text-generation", network, tokenizer=tokenizer, **options))
    stock = ChatHuggingFace(llm=local, tokenizer=tokenizer)
    return lambda llm, question: langchain_pipeline.chain(retriever, llm).invoke(question).text, stock, ChatRagCache


def llama_index(chunks, network, tokenizer):
    index = VectorStoreIndex([TextNode(text=text) for text in chunks], embed_model=llama_index_pipeline.MiniLM())
    stock = HuggingFaceLLM(
        model=network,
        tokenizer=tokenizer,
        context_window=network.config.max_position_embeddings,
        max_new_tokens=ANSWER_TOKENS,
        is_chat_model=True,
        generate_kwargs={"do_sample": False},
    )
    return lambda llm, question: str(index.as_query_engine(llm, similarity_top_k=K).query(question)), stock, RagCacheLLM


FRAMEWORKS = {"langchain": langchain, "llama_index": llama_index}


def workload(data, count):
    """The first test article's opening chunks, and questions whose answer's words occur in them."""
    rows = map(json.loads, (data / "wiki-questions.jsonl").read_text(encoding="utf-8").splitlines())
    tests = [row for row in rows if row["split"] == "test"]
    article = tests[0]["document"]
    text = (data / "wiki" / Path(article).name).read_text(encoding="utf-8")
    chunks = SentenceSplitter(chunk_size=230, chunk_overlap=0).split_text(text)[:CHUNKS]
    own = [row for row in tests if row["document"] == article]
    answered = [row for row in own if len(row["answers"][0]) > 8 and row["answers"][0] in " ".join(chunks)]
    return chunks, answered[:: len(answered) // count][:count]


class Clock:
    """Notes when either model gives its first token, and the length of its prompt."""

    def __init__(self, rag, network):
        self.firsts, self._start = [], rag.stream_chat
        rag.stream_chat = self._stream_chat
        network.register_forward_hook(self._forward, with_kwargs=True)

    def _forward(self, network, arguments, keywords, output):
        self.firsts.append((time.perf_counter(), keywords["input_ids"].shape[1]))

    def _stream_chat(self, *arguments, **options):
        started, stream = time.perf_counter(), self._start(*arguments, **options)
        self.firsts.append((started + stream.answer.usage.ttft_ms / 1000, stream.answer.usage.prompt_tokens))
        return stream

    def measure(self, ask, llm, row):
        """Prompt tokens, and seconds to the first token and to the last."""
        self.firsts.clear()
        started = time.perf_counter()
        reply = ask(llm, row["question"])
        ended, (first, tokens) = time.perf_counter(), self.firsts[0]
        print(f"{row['question']} {row['answers'][0]!r}: {reply!r}", file=sys.stderr)
        return tokens, first - started, ended - started


def compare(rag, frameworks, chunks, rows):
    rag.precompute(chunks)
    device, dtype = choose_hardware(rag.settings)
    network = AutoModelForCausalLM.from_pretrained(rag.model, dtype=dtype).to(device)
    tokenizer, clock = AutoTokenizer.from_pretrained(rag.model), Clock(rag, network)
    print("| Pipeline | LLM | Prompt tokens | First token, s | Sooner | Whole reply, s | Sooner |")
    print("|---" * 7 + "|")
    for framework in frameworks:
        ask, stock, ours = FRAMEWORKS[framework](chunks, network, tokenizer)
        llms = {"stock": stock} | {name: ours(rag=rag, max_tokens=ANSWER_TOKENS, **more) for name, more in OURS.items()}
        means = {}
        for name, llm in llms.items():
            llm.invoke("Hello.") if framework == "langchain" else llm.complete("Hello.")
            runs = [clock.measure(ask, llm, row) for row in rows]
            tokens, first, whole = means[name] = [statistics.mean(column) for column in zip(*runs, strict=True)]
            print(
                f"| {framework} | {name} | {tokens:,.0f} | {first:.2f} | {means['stock'][1] / first:.1f}x "
                f"| {whole:.2f} | {means['stock'][2] / whole:.1f}x |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--framework", choices=FRAMEWORKS, action="append")
    parser.add_argument("--questions", type=int, default=3)
    parser.add_argument("--kb")
    parser.add_argument("--model")
    given = parser.parse_args()
    with TemporaryDirectory() as folder, RagCache(given.kb or folder, model=given.model) as rag:
        compare(rag, given.framework or FRAMEWORKS, *workload(given.data, given.questions))


if __name__ == "__main__":
    main()
