"""A stock LangChain pipeline. Nothing in it knows of ragcache."""

from langchain_core.embeddings import Embeddings
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from sample import embed


class MiniLM(Embeddings):
    def embed_documents(self, texts):
        return embed(texts)

    def embed_query(self, text):
        return embed([text])[0]


def joined(documents):
    return "\n\n".join(document.page_content for document in documents)


def chain(retriever, model):
    prompt = ChatPromptTemplate.from_template("Answer from this context.\n\n{context}\n\nQuestion: {question}")
    return {"context": retriever | joined, "question": RunnablePassthrough()} | prompt | model
