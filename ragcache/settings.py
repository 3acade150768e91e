"""Settings: a keyword argument wins over its `RAGCACHE_*` variable, which wins over the default."""

from typing import Literal

from pydantic import ByteSize, Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class EngineSettings(BaseSettings):
    """How the language model runs and where its KV is kept."""

    model_config = SettingsConfigDict(env_prefix="RAGCACHE_", env_ignore_empty=True, extra="forbid", frozen=True)

    model: str | None = None
    """A Hugging Face name or a folder. Left out: the SGLang server's model, or else `DEFAULT_MODEL`."""
    chat_template: str | None = None
    backend: str = "embedded"
    """`embedded`, or the URL of an SGLang server that has the plugin."""
    backend_api_key: SecretStr | None = None
    backend_timeout: float = 300.0
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device_budget: ByteSize = ByteSize(2 * 2**30)
    """GPU memory for stored KV, on the embedded backend."""
    memory_budget: ByteSize = ByteSize(4 * 2**30)
    disk_budget: ByteSize = ByteSize(20 * 2**30)
    kv_codec: Literal["native", "int8"] = "native"
    shared_store: str | None = None
    """An object store or shared folder behind the disk, such as `s3://bucket/kv`."""
    shared_budget: ByteSize = ByteSize(2**40)
    shared_timeout: float | None = Field(default=None, gt=0)
    """Seconds that a prompt waits for the shared store. Left out: as long as prefilling its chunks would take."""


class Settings(EngineSettings):
    """A knowledge base: where its documents are, how they are cut, and which of them get KV."""

    qdrant: str | None = None
    """A server's URL, or another program's local Qdrant folder. Left out: the one remembered, or else local mode."""
    qdrant_api_key: SecretStr | None = None
    collection: str | None = None
    embedder: str | None = None
    """A sentence-transformers name or folder. Left out: the collection's own, or else `DEFAULT_EMBEDDER`."""
    chunk_size: int = Field(default=1000, ge=100, le=16_000)
    """The most characters in a chunk. A chunk is also never longer than what the embedder reads."""
    precompute: Literal["all", "budget", "lazy"] = "budget"
    """Which chunks get KV when they are written: all, those that fit the disk budget, or none until first used."""
    loose_ttl: float = Field(default=7 * 24 * 3600, gt=0)
    """Seconds for which a text from `precompute` is kept while no prompt uses it."""
    follow_grace: float = Field(default=600, ge=0)
    """Seconds for which `follow` keeps the KV of text that has left another program's collection."""
