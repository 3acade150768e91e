"""Makes a fusion fail half-way, as running out of device memory would, when its prompt holds a chosen token."""

import os


def register():
    if token := os.environ.get("RAGCACHE_TEST_FAILING_TOKEN"):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        def place(original, context, layer):
            if layer == 1 and int(token) in context.tokens:
                raise MemoryError("out of device memory")
            return original(context, layer)

        HookRegistry.register("ragcache.fusion.context.Context.place", place, HookType.AROUND)
