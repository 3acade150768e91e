"""LangChain, with a Qdrant collection that you already have. Only the model changes. Needs langchain-qdrant."""

from tempfile import TemporaryDirectory

from langchain_pipeline import MiniLM, chain
from langchain_qdrant import QdrantVectorStore
from sample import PASSAGES, QUESTION, report

from langchain_ragcache import ChatRagCache
from ragcache import RagCache

store = QdrantVectorStore.from_texts(PASSAGES, MiniLM(), location=":memory:", collection_name="handbook")

with TemporaryDirectory() as folder, RagCache(folder, qdrant=store.client, collection="handbook") as rag:
    rag.follow()  # again whenever the collection has changed

    retriever = store.as_retriever(search_kwargs={"k": 6})
    message = chain(retriever, ChatRagCache(rag=rag, max_tokens=32)).invoke(QUESTION)
    report(message.text, message.response_metadata["ragcache"])
