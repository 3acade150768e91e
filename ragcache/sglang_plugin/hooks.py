"""The plugin's entry point: where it attaches to SGLang. Nothing happens without `--radix-cache-backend ragcache`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ragcache.sglang_plugin.forward import Forward
    from ragcache.sglang_plugin.intake import Intake

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_WORKER = "sglang.srt.managers.tp_worker.TpModelWorker"

_intake: "Intake | None" = None
_forward: "Forward | None" = None


def register() -> None:
    """Called by SGLang in each of its processes."""
    from sglang.srt.mem_cache.registry import register_radix_cache_backend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"{_SCHEDULER}.process_input_requests", _around_input, HookType.AROUND)
    HookRegistry.register(f"{_SCHEDULER}.maybe_sleep_on_idle", _around_sleep, HookType.AROUND)
    HookRegistry.register(f"{_WORKER}.forward_batch_generation", _around_forward, HookType.AROUND)
    register_radix_cache_backend("ragcache", _start)


def _start(context: Any) -> Any:
    """Returns the stock radix cache. SGLang only logs an error in a plugin, but one raised here stops the server."""
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.registry import default_radix_cache_factory

    from ragcache.sglang_plugin.forward import Forward
    from ragcache.sglang_plugin.intake import Intake
    from ragcache.sglang_plugin.startup import start_service

    global _intake, _forward
    hooked = Scheduler.process_input_requests, Scheduler.maybe_sleep_on_idle, context.tp_worker.forward_batch_generation
    if not all(hasattr(method, "__wrapped__") for method in hooked):
        raise RuntimeError("ragcache: SGLang did not apply the plugin's hooks; its log says why.")
    service = start_service(context)
    _intake, _forward = Intake(service), Forward(service)
    return default_radix_cache_factory(context)


def _around_input(original: Callable[..., Any], scheduler: Any, recv_reqs: list[Any]) -> Any:
    return original(scheduler, _intake.admit(scheduler, recv_reqs) if _intake else recv_reqs)


def _around_sleep(original: Callable[..., Any], scheduler: Any) -> None:
    if not (_intake and _intake.wait_briefly()):
        original(scheduler)


def _around_forward(original: Callable[..., Any], worker: Any, batch: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not (_forward and batch is not None and batch.forward_mode.is_extend()):
        return original(worker, batch, *args, **kwargs)
    result = original(worker, _forward.prepare(batch), *args, **kwargs)
    _forward.report()
    return result
