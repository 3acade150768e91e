"""LangChain, with ragcache's knowledge base as the retriever."""

from tempfile import TemporaryDirectory

from langchain_core.documents import Document
from langchain_pipeline import chain
from sample import PASSAGES, QUESTION, report

from langchain_ragcache import ChatRagCache, RagCacheRetriever
from ragcache import RagCache

with TemporaryDirectory() as folder, RagCache(folder) as rag:
    retriever = RagCacheRetriever(rag=rag, k=6)
    retriever.add_documents([Document(passage) for passage in PASSAGES])

    message = chain(retriever, ChatRagCache(rag=rag, max_tokens=32)).invoke(QUESTION)
    report(message.text, message.response_metadata["ragcache"])
