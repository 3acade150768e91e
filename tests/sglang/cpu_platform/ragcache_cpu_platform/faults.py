"""Makes a fusion fail half-way, as running out of device memory would, when its prompt holds a chosen token."""

import os


def register():
    if token := os.environ.get("RAGCACHE_TEST_FAILING_TOKEN"):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        def compute(original, context, end, repaired=None, **options):
            if repaired is not None and int(token) in context.tokens:  # the probe has placed some layers
                raise MemoryError("out of device memory")
            return original(context, end, repaired, **options)

        HookRegistry.register("ragcache.fusion.context.Context.compute", compute, HookType.AROUND)
