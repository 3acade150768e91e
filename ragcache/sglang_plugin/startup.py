"""Checks that this server can fuse, and sets the plugin up. Raises, and so stops the server, if it cannot."""

import os
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import ByteSize, TypeAdapter  # SGLang depends on it

from ragcache.fusion.encode import seconds_per_token
from ragcache.fusion.support import layer_windows, why_unfusable
from ragcache.sglang_plugin.adapter import SGLangModel
from ragcache.sglang_plugin.service import Service
from ragcache.sglang_plugin.wire import SGLANG_VERSION
from ragcache.store.keys import fingerprint, setup_id, weights_id
from ragcache.store.tiers import StoreSettings, open_store

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")

REFUSED_OPTIONS = {
    "speculative_algorithm": "speculative decoding",
    "dllm_algorithm": "diffusion decoding",
    "enable_prefill_cp": "context parallelism",
    "enable_layernorm_sp": "sequence parallelism",
    "enable_attn_tp_input_scattered": "scattered attention inputs",
    "enable_two_batch_overlap": "two-batch overlap",
    "enable_hierarchical_cache": "HiCache",
    "enable_hisparse": "sparse attention",
    "enable_lmcache": "LMCache",
    "enable_flexkv": "FlexKV",
    "enable_unified_cache_external_linker": "an external cache linker",
    "enable_unified_memory": "a unified memory pool",
    "enable_session_radix_cache": "sessions",
    "enable_streaming_session": "sessions",
    "enable_torch_compile": "torch.compile",
    "enable_lora": "LoRA",  # our passes would run under the previous batch's adapter
    "lora_paths": "LoRA",
    "is_embedding": "embedding mode",
}
REFUSED_ABOVE_ONE = {
    "pp_size": "pipeline parallelism",
    "dp_size": "data parallelism within one server",
    "attn_dp_size": "data-parallel attention",
    "attn_cp_size": "context parallelism",
    "dcp_size": "context parallelism",
    "nnodes": "several nodes",
}


def start_service(context: Any) -> Service:
    arguments, config = context.server_args, context.model_config.hf_config
    if refused := list(unsupported(arguments, config, context.tp_size)):
        raise RuntimeError(f"ragcache does not support {'; '.join(refused)}.")
    if not (directory := os.environ.get("RAGCACHE_KV_DIR")):
        raise RuntimeError("ragcache: set RAGCACHE_KV_DIR to the folder in which this server keeps KV.")
    model, folder = SGLangModel(context), _checkpoint_folder(arguments)
    settings = _store_settings(context)
    names = "json_model_override_args", "quantization", "kv_cache_dtype", "load_format"
    overrides = [settings.kv_codec, *(str(getattr(arguments, name)) for name in names)]
    weights = weights_id(folder)
    info = {
        "model": _model_name(arguments.model_path),
        "setup": setup_id(folder),
        "weights": weights,
        "fingerprint": fingerprint(folder, weights, model.dtype, *overrides),
        "number_bytes": model.dtype.itemsize,
        "shared": bool(settings.shared_store),
    }
    store = open_store(Path(directory, "entries"), settings)  # a folder that we make is private, and holds nothing else
    if settings.shared_store:
        store.seconds_per_token = seconds_per_token(model)
    if model.device.type == "cuda":  # SGLang has planned the GPU's memory, so none is taken unasked
        store.attach(model.device, _size("RAGCACHE_DEVICE_BUDGET", "0"))
    return Service(model, store, info | {"kernels": model.kernels.name})


def unsupported(arguments: Any, config: Any, tp_size: int) -> Iterator[str]:
    """Names each thing about this server that the plugin cannot work with."""
    if (found := version("sglang").partition("+")[0]) != SGLANG_VERSION:
        yield f"SGLang {found} (it uses the internals of {SGLANG_VERSION})"
        return
    in_use = [name for name in REFUSED_OPTIONS if getattr(arguments, name)]
    in_use += [name for name in REFUSED_ABOVE_ONE if (getattr(arguments, name) or 1) > 1]
    for name in in_use:
        yield f"{(REFUSED_OPTIONS | REFUSED_ABOVE_ONE)[name]} (--{name.replace('_', '-')})"
    if arguments.disaggregation_mode != "null":
        yield "disaggregation (--disaggregation-mode)"
    if "fp4" in arguments.kv_cache_dtype:
        yield "FP4 KV (--kv-cache-dtype)"
    if reason := why_unfusable(config):
        yield f"the model {arguments.model_path}: {reason}"
    elif config.model_type not in ARCHITECTURES:
        yield f"the architecture {config.model_type} on SGLang (only {', '.join(ARCHITECTURES)})"
    elif any(layer_windows(config)):
        yield f"the model {arguments.model_path}: it has a sliding window"
    elif tp_size > config.num_key_value_heads:
        yield "more tensor-parallel ranks than KV heads (--tp-size)"


def _checkpoint_folder(arguments: Any) -> Path:
    if Path(arguments.model_path).is_dir():
        return Path(arguments.model_path)
    from huggingface_hub import snapshot_download
    from sglang.srt.model_loader.weight_utils import download_weights_from_hf

    # The snapshot that SGLang loaded, which need not be the hub's newest, nor lie in --download-dir.
    loaded = Path(
        download_weights_from_hf(arguments.model_path, arguments.download_dir, ["*.safetensors"], arguments.revision)
    )
    options: dict[str, Any] = {"revision": loaded.name, "cache_dir": loaded.parents[2]}
    return Path(snapshot_download(arguments.model_path, allow_patterns=["config.json", "tokenizer.json"], **options))


def _model_name(path: str) -> str:
    """A snapshot in the hub's cache goes by its model's name, which a client on another machine can load."""
    snapshot = re.search(r"models--([^/]+)/snapshots/", path)
    return snapshot[1].replace("--", "/") if snapshot else path


def _store_settings(context: Any) -> StoreSettings:
    given = {
        name: os.environ.get(f"RAGCACHE_{name.upper()}") for name in ("kv_codec", "shared_store", "shared_timeout")
    }
    return TypeAdapter(StoreSettings).validate_python(
        {name: value for name, value in given.items() if value}
        | {
            "memory_budget": _size("RAGCACHE_MEMORY_BUDGET", "8GiB") // context.tp_size,  # each rank holds a copy
            "disk_budget": _size("RAGCACHE_DISK_BUDGET", "100GiB"),
            "shared_budget": _size("RAGCACHE_SHARED_BUDGET", "1TiB"),
            "rank": context.tp_rank,
        }
    )


def _size(variable: str, default: str) -> int:
    return TypeAdapter(ByteSize).validate_python(os.environ.get(variable) or default)
