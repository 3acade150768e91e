"""A model's files: its configuration and tokenizer at once, its weights only on request."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ragcache.errors import InputError
from ragcache.fusion.support import layer_windows, why_unfusable
from ragcache.prompt.tokens import Tokeniser
from ragcache.store.keys import weights_id

_SMALL_FILES = ["*config.json", "*token*.json", "tokenizer.model", "vocab.json", "merges.txt", "*.jinja"]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


class Checkpoint:
    """`name` is a Hugging Face name or a folder. Raises InputError if it is neither. Never runs a model's own code."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._local = Path(name).is_dir()
        with self.loading():
            self.folder = Path(name if self._local else self._download(_SMALL_FILES))
            self.config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            if self.config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
                raise ValueError(f"{self.config.model_type} is not a causal language model")
            self.tokeniser = Tokeniser(AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False))
        text = self.config.get_text_config()
        self.window: int = getattr(text, "max_position_embeddings", None) or 2048
        self.unfusable = why_unfusable(self.config)
        self.sliding_window = None if self.unfusable else min(filter(None, layer_windows(text)), default=None)

    @cached_property
    def weights_id(self) -> str:
        """Downloads the weights, of the revision that the other files came from."""
        with self.loading():
            if not self._local:
                self._download(_WEIGHT_FILES, self.folder.name)
            return weights_id(self.folder)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        has_own = (self.folder / "generation_config.json").exists()
        generation = GenerationConfig.from_pretrained(self.folder) if has_own else self.config.get_text_config()
        named = getattr(generation, "eos_token_id", None)
        tokens = [*(named if isinstance(named, list) else [named]), self.tokeniser.tokenizer.eos_token_id]
        return frozenset(token for token in tokens if token is not None)

    @contextmanager
    def loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub, its HTTP client, transformers and safetensors share no base class
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise InputError(
                f"Cannot load the model {self.name!r} ({cause}). "
                "Give a Hugging Face name that this machine can reach, or a folder with safetensors weights."
            ) from error

    def _download(self, files: list[str], revision: str | None = None) -> str:
        """Leaves out subfolders' configurations: offline, the hub refuses a cached model that lacks any match."""
        return str(snapshot_download(self.name, revision=revision, allow_patterns=files, ignore_patterns="*/*.json"))
