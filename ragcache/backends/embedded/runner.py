"""Runs requests on the model, one at a time."""

import threading
from collections.abc import Generator, Sequence

import torch

from ragcache.backends.base import Request
from ragcache.backends.embedded.decoding import Decoding, StockDecoding, Workspace, WorkspaceDecoding
from ragcache.backends.embedded.hardware import tune_linear_layers
from ragcache.backends.embedded.model import TransformersModel, load_network
from ragcache.backends.embedded.prefixes import PrefixCache
from ragcache.backends.embedded.sampling import Sampler
from ragcache.checkpoint import Checkpoint
from ragcache.fusion.context import Context, usable_pieces
from ragcache.fusion.encode import Encoder, seconds_per_token
from ragcache.fusion.fuse import fuse
from ragcache.fusion.plan import Framing, Recipe, Reuse
from ragcache.fusion.support import kv_shape, layer_windows
from ragcache.prompt.template import LEAD_IN
from ragcache.store.entry import DamagedEntryError, Entry
from ragcache.store.tiers import Store

CAPACITY_STEP = 1024
SAMPLE_TOKENS = 96
INSPECTED_TOKENS = 32
"""Room for the tokens that a measurement adds."""


class Runner:
    """All methods belong to the model's thread."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, store: Store, prefixes: PrefixCache
    ) -> None:
        self._checkpoint, self._store, self._prefixes = checkpoint, store, prefixes
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        self._network = load_network(checkpoint, device, dtype)
        self._workspace: Workspace | None = None
        self._encoder: Encoder | None = None
        if not checkpoint.unfusable:
            tune_linear_layers(self._network, dtype)
            sample = checkpoint.tokeniser.plain("\n\n".join(LEAD_IN)).ids[:SAMPLE_TOKENS]
            self.model = TransformersModel(self._network, sample)
            if store.settings.shared_store:
                store.seconds_per_token = seconds_per_token(self.model)

    @torch.inference_mode()
    def warm_up(self, recipe: Recipe | None) -> None:
        if recipe and recipe.int8 and not self._checkpoint.unfusable and self.model.has_int8:
            self.model.cancelled = threading.Event()
            _ = self.model.int8

    @torch.inference_mode()
    def encode(self, framing: Framing, chunks: Sequence[Sequence[int]]) -> list[Entry]:
        self.model.cancelled = threading.Event()
        if self._encoder is None or self._encoder.framing != framing:
            self._encoder = Encoder(self.model, framing)
        return [entry.on_host() for entry in self._encoder.encode(chunks)]

    @torch.inference_mode()
    def generate(self, request: Request, cancelled: threading.Event) -> Generator[Reuse | int, None, None]:
        tokens, options, epoch = list(request.tokens), request.options, self._prefixes.epoch
        decoding: Decoding
        if self._checkpoint.unfusable or len(tokens) > (self._checkpoint.sliding_window or len(tokens)):
            workspace, decoding, reuse = None, StockDecoding(self._network, tokens), Reuse()
        else:
            self.model.cancelled = cancelled
            workspace = self._reserve(len(tokens) + options.max_tokens + INSPECTED_TOKENS)
            decoding, reuse = self._prefill(request, workspace)
        sample, logits = Sampler(options, self._network.device), decoding.first
        try:
            yield reuse
            for remaining in reversed(range(options.max_tokens)):
                token = sample(logits)
                yield token
                if not remaining or token in self._checkpoint.end_tokens:
                    break
                logits = decoding.step(token)
                tokens.append(token)
        finally:
            if workspace and options.prefix_cache:
                exact = reuse.placed[0][0] if reuse.placed else len(tokens)
                self._prefixes.add(tokens[:exact], workspace.kv, epoch)
            if request.inspect:
                request.inspect(decoding)

    @torch.inference_mode()
    def wipe(self) -> None:
        """Erases what earlier requests left in the buffer."""
        if self._workspace:
            self._workspace.kv.zero_()

    def _prefill(self, request: Request, workspace: Workspace) -> tuple[Decoding, Reuse]:
        tokens, plan = request.tokens, request.plan
        exact = self._prefixes.longest(tokens[:-1]) if request.options.prefix_cache else None
        prefix = 0 if exact is None else exact.shape[3]
        if exact is not None:
            workspace.kv[:, :, :, :prefix] = exact
        spans = plan.spans if plan else ()
        keys = [span.key for span in spans]
        sources = self._store.open(keys, plan.stored_tokens, plan.recipe.first_layers) if plan else {}
        while True:
            pieces, missing = usable_pieces(tokens, spans, sources, prefix)
            context = Context(self.model, workspace, tokens, prefix, pieces, plan.recipe.drift if plan else None)
            try:
                if plan and pieces:
                    chosen, _, hidden = fuse(context, plan, output=True)
                else:
                    chosen, hidden = context.placed, context.compute(len(tokens), output=True)
                break
            except DamagedEntryError as error:  # found half-way through the layers: start again without it
                self._store.discard(error.key)
                del sources[error.key]
                for key, source in list(sources.items()):  # a restart costs a pass, so there is only one
                    try:
                        source.whole()
                    except DamagedEntryError:
                        del sources[key]
        assert hidden is not None
        decoding = WorkspaceDecoding(self.model, workspace, len(tokens), hidden, layer_windows(self._checkpoint.config))
        # Only now, with all work for the first token queued, is the device waited for.
        return decoding, Reuse(prefix, [(piece.start, piece.end) for piece in pieces], chosen.tolist(), missing)

    def _reserve(self, length: int) -> Workspace:
        """The buffer is kept between requests: touching fresh memory costs as much as placing the KV."""
        workspace = self._workspace
        if workspace is None or workspace.kv.shape[3] < length:
            workspace = self._workspace = None
            layers, heads, dim = kv_shape(self._checkpoint.config)
            shape = (layers, 2, heads, length + -length % CAPACITY_STEP, dim)
            kv = torch.empty(shape, dtype=self.model.dtype, device=self.model.device)
            workspace = self._workspace = Workspace(kv)
        return workspace
