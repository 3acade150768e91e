"""Which models' KV can be moved to another position, judged from their transformers configuration."""

from typing import Any

ARCHITECTURES = frozenset(
    {"gemma", "granite", "llama", "mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe"}
)
"""Each is compared with transformers in the tests."""

_FIXED_ROPE = ("default", "linear", "llama3", "yarn")


def why_unfusable(config: Any) -> str | None:
    """The reason that no prompt can be fused on this model, if there is one."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if getattr(config, "kv_lora_rank", None):
        return "it uses multi-head latent attention (MLA)"
    if kinds or hasattr(config, "mamba_d_state"):
        return "it is a hybrid model, whose recurrent layers keep no KV"
    if not rope:
        return "it does not use rotary position embedding (RoPE)"
    if config.model_type not in ARCHITECTURES:
        return f"its architecture, {config.model_type}, is not one of {', '.join(sorted(ARCHITECTURES))}"
    if rope.get("rope_type", "default") not in _FIXED_ROPE:
        return f"its RoPE scaling, {rope['rope_type']}, changes with the length of the prompt"
    return None


def layer_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, or None where it attends to everything."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [getattr(config, "sliding_window", None) if kind == "sliding_attention" else None for kind in kinds]


def kv_shape(config: Any) -> tuple[int, int, int]:
    """Layers, KV heads and the size of a head."""
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, config.num_key_value_heads, dim
