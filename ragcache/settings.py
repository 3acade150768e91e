"""Settings: a keyword argument wins over its `RAGCACHE_*` variable, which wins over the default."""

from typing import Literal

from pydantic import ByteSize, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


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
    memory_budget: ByteSize = ByteSize(4 * 2**30)
    disk_budget: ByteSize = ByteSize(20 * 2**30)
