"""Changing and reading documents. An id is only ever a name: no route opens a path that a request gave."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import APIRouter, Query, UploadFile
from pydantic import BaseModel, Field

from ragcache.errors import InputError
from ragcache.knowledge.records import Changes, Document, DocumentInfo, Followed, Progress
from ragcache.knowledge.validation import clean_document
from ragcache.remote.connection import NotFoundError
from ragcache_app.demo import DOCUMENTS
from ragcache_app.server.editing import edited
from ragcache_app.server.events import STREAMS, ProgressResponse
from ragcache_app.server.limits import MAX_DOCUMENTS_BODY, MAX_UPLOAD_BODY
from ragcache_app.server.state import Rag
from ragcache_ingest import FolderSync, SyncReport, read_file

router = APIRouter(prefix="/v1", tags=["Documents"], max_body_size=MAX_DOCUMENTS_BODY)

Id = Annotated[str, Query(alias="id", description="The document's id.")]


class Write(BaseModel, extra="forbid"):
    stream: bool = Field(False, description="Send `{done, total}` as KV is computed, then `{result}`.")

    def run(self, write: Callable[[Progress | None], Any]) -> Any:
        return ProgressResponse(write) if self.stream else write(None)


class Upsert(Write):
    documents: list[Document] = Field(examples=[[{"document_id": "notes/tides.md", "text": "High water is at six."}]])


class Sync(Write):
    documents: list[Document] = []
    remove: list[str] = []
    dry_run: bool = False


class Edit(BaseModel, extra="forbid"):
    text: str
    metadata: dict[str, Any] | None = Field(None, description="Left out, it stays as it is.")


class Remove(BaseModel, extra="forbid"):
    document_ids: list[str]


class Pin(Remove):
    days: float | None = Field(None, description="Left out: for good. 0 undoes a pin.")


class Texts(BaseModel, extra="forbid"):
    texts: list[str]


class Precompute(Texts):
    wait: bool = True


@dataclass(frozen=True)
class Removed:
    removed: int


@router.get("/documents")
def list_documents(rag: Rag, limit: int = 100, after: str | None = None) -> list[DocumentInfo]:
    """A page of the documents, by id. For the next page, pass the last id as `after`."""
    return rag.documents(limit, after)


@router.post("/documents", response_model=Changes, responses=STREAMS)
def upsert_documents(body: Upsert, rag: Rag) -> Any:
    """Add or replace documents. It returns once their KV is stored."""
    documents = list(map(clean_document, body.documents))  # so that none is stored if one is refused
    return body.run(lambda progress: rag.upsert_many(documents, progress=progress))


@router.post("/files", max_body_size=MAX_UPLOAD_BODY)
def upload_file(file: UploadFile, rag: Rag, document_id: Annotated[str | None, Query(alias="id")] = None) -> Changes:
    """Add or replace a document from a PDF, Office, HTML, CSV, JSON or text file. Its id defaults to its name."""
    name = file.filename or ""
    try:
        document = read_file(name, file.file.read())
    except InputError as error:
        raise InputError(f"{name:.200}: {error}") from error
    return rag.upsert_many([replace(document, document_id=document_id or name)])


@router.get("/document")
def get_document(document_id: Id, rag: Rag) -> Document:
    if (found := rag.document(document_id)) is None:
        raise NotFoundError(f"There is no document {document_id:.200}.")
    return found


@router.put("/document")
def put_document(document_id: Id, body: Edit, rag: Rag) -> Changes:
    """Set a document's text. Only the chunks that changed are computed again."""
    document = edited(rag.document(document_id) or Document(document_id, "", sections=[]), body.text)
    return rag.upsert_many([document if body.metadata is None else replace(document, metadata=body.metadata)])


@router.delete("/document")
def delete_document(document_id: Id, rag: Rag) -> Removed:
    """Erase a document, and the KV that nothing else refers to."""
    return Removed(rag.remove(get_document(document_id, rag).document_id))


@router.post("/remove")
def remove_documents(body: Remove, rag: Rag) -> Removed:
    """Erase many documents. It counts those that existed."""
    return Removed(rag.remove(*body.document_ids))


@router.post("/sync", response_model=Changes, responses=STREAMS)
def sync(body: Sync, rag: Rag) -> Any:
    """Upsert some documents, remove others, then compute the KV that any document lacks."""
    return body.run(lambda progress: rag.sync(body.documents, body.remove, dry_run=body.dry_run, progress=progress))


@router.get("/origins")
def origins(rag: Rag) -> dict[str, dict[str, str]]:
    """For each synced folder, its documents' fingerprints by id."""
    return rag.origins()


@router.post("/follow", response_model=Followed, responses=STREAMS)
def follow(body: Write, rag: Rag) -> Any:
    """Catch up once with what other programs did to the Qdrant collection."""
    return body.run(lambda progress: rag.follow(progress=progress))


@router.post("/precompute")
def precompute(body: Precompute, rag: Rag) -> Changes:
    """Store KV for passages that recur in prompts but are no documents."""
    return rag.precompute(body.texts, body.wait)


@router.post("/forget")
def forget(body: Texts, rag: Rag) -> Removed:
    """Undo `precompute`."""
    return Removed(rag.forget(body.texts))


@router.post("/pin")
def pin(body: Pin, rag: Rag) -> dict[str, int]:
    """Keep the KV of documents from being evicted."""
    return {"pinned": rag.pin(*body.document_ids, days=body.days)}


@router.post("/expect")
def expect(body: Texts, rag: Rag) -> None:
    """Announce the prompts of a batch, so that a chunk which several of them lack is computed only once."""
    rag.expect(body.texts)


@router.post("/demo")
def load_demo(rag: Rag) -> SyncReport:
    """Add the sample documents, under `demo/`."""
    return FolderSync(rag, [DOCUMENTS], name="demo").run()
