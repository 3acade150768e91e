"""Ties a knowledge base to one model, and to every backend that holds KV for it."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ragcache.engine import Engine
from ragcache.errors import InputError, RagCacheError
from ragcache.knowledge.folder import Folder, storage_errors
from ragcache.settings import Settings

log = logging.getLogger(__name__)


class Binding:
    """Thread-safe. `tenant` is the collection's, where it has one."""

    def __init__(self, folder: Folder, settings: Settings, tenant: str | None, *, switch_model: bool) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._recorded = False
        known = folder.manifest
        model = settings.model or (None if switch_model else known.model)
        shared = settings.shared_store or known.shared_store
        self._settings = settings.model_copy(update={"model": model, "shared_store": shared})
        self.engine = Engine(folder.path, tenant or known.tenant, self._settings)
        # Asking the engine for its model's name loads the tokenizer, which listing and erasing never need.
        other_model = known.model not in (None, self._settings.model) and self.engine.model != known.model
        if other_model and not switch_model:
            raise InputError(
                f"{folder.path} was built for {known.model}, not {settings.model}: leave the model out, or add "
                "--switch-model (switch_model=True) to keep the documents and compute their KV again."
            )
        if other_model or (known.model and tenant not in (None, known.tenant)):
            self.engine.verify()
            for backend in known.backends:
                with self._earlier(backend) as engine:
                    engine.drop(list(engine.held()))
            folder.save(known.model_copy(update={"model": self.engine.model, "tenant": tenant or known.tenant}))
        folder.manifest = folder.manifest.model_copy(update={"tenant": tenant or known.tenant})

    def record(self) -> None:
        """Call before writing anything: checks the model and has the folder remember it."""
        with self._lock:
            if not self._recorded:
                known = self._folder.manifest
                if known.model is None:
                    self.engine.verify()
                model = known.model or self.engine.model
                backends = tuple(dict.fromkeys((*known.backends, self._settings.backend)))
                used = {"model": model, "backends": backends, "shared_store": self._settings.shared_store}
                self._folder.save(known.model_copy(update=used))
                self._recorded = True

    def drop(self, spans: list[str]) -> None:
        """Erase KV on this backend and on those used before."""
        for backend in self._folder.manifest.backends:
            if backend != self._settings.backend:
                with self._earlier(backend) as engine:
                    engine.drop(spans)
        with storage_errors(self._folder.path):
            self.engine.drop(spans)

    def held(self) -> dict[str, int]:
        with storage_errors(self._folder.path):
            return self.engine.held()

    @contextmanager
    def _earlier(self, backend: str) -> Iterator[Engine]:
        """An engine as the manifest describes it. Its backend may be gone for good, so a failure is only logged."""
        known = self._folder.manifest
        # A key given beside one server's URL is not sent to another. Given without a URL, it is for the earlier ones.
        key = self._settings.backend_api_key if self._settings.backend in (backend, "embedded") else None
        settings = self._settings.model_copy(update={"model": known.model, "backend": backend, "backend_api_key": key})
        try:
            with closing(Engine(self._folder.path, known.tenant, settings)) as engine:
                yield engine
        except RagCacheError as error:
            advice = f"`ragcache follow --once --backend {backend}` erases it"
            log.warning("KV on a backend that this knowledge base used before was not erased: %s %s.", error, advice)
