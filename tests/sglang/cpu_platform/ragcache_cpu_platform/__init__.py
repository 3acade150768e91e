import os


def platform():
    """An installed platform wins over CUDA, so this one must be asked for by name."""
    return "ragcache_cpu_platform.plain.PlainCpu" if os.environ.get("SGLANG_PLATFORM") == "plain_cpu" else None
