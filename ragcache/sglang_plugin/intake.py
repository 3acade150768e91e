"""Reads each arriving request's spec, and keeps the request from the scheduler until its disk work is done."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

from sglang.srt.managers.io_struct import AbortReq, TokenizedGenerateReqInput

from ragcache.sglang_plugin import wire
from ragcache.sglang_plugin.service import JOB, Job, Service

IDLE_WAIT_SECONDS = 0.01


class _Held(NamedTuple):
    request: Any
    job: Job
    work: Future[Any]
    aborts: list[Any]


class Intake:
    """Every tensor-parallel rank gets the same requests in the same step, and releases them in the same step."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._held: list[_Held] = []
        self._weights_changed = False

    def admit(self, scheduler: Any, arrived: list[Any]) -> list[Any]:
        """The inputs that the scheduler is to handle now."""
        admitted = [request for request in arrived if not self._hold(scheduler, request)]
        return self._release() + admitted if self._held else admitted

    def wait_briefly(self) -> bool:
        """Lets an idle scheduler yield to the disk threads. False if they have nothing for it."""
        if self._held:
            wait([held.work for held in self._held], IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        return bool(self._held)

    def _hold(self, scheduler: Any, request: Any) -> bool:
        if isinstance(request, AbortReq):
            for held in self._held:
                if request.matches(held.request.rid):
                    held.aborts.append(AbortReq(rid=held.request.rid))
        elif isinstance(request, TokenizedGenerateReqInput):
            if wire.FIELD in (request.sampling_params.custom_params or ()):
                return self._begin(scheduler, request)
        elif type(request).__name__.startswith(("UpdateWeightFrom", "UpdateWeightsFrom", "PluginWeightUpdate")):
            self._weights_changed = True
        return False

    def _begin(self, scheduler: Any, request: Any) -> bool:
        service, params = self._service, request.sampling_params.custom_params
        job = params[JOB] = Job(None, {"fingerprint": service.info["fingerprint"]})
        try:
            spec = wire.parse(params.pop(wire.FIELD), len(request.input_ids or ()), service.limits)
            request.cache_salt = service.salt(spec.tenant) if spec.prefix_cache else f"ragcache {request.rid}"
            self._check(request, spec)
            work = service.begin(spec)
        except Exception as error:
            job.fail(error)
            return False
        job.spec = spec
        if spec.operation == "info":
            window = min(service.model.window, scheduler.max_req_input_len)
            job.reply |= {"window": window, "batch_tokens": service.limits.batch_tokens}
        if work:
            self._held.append(_Held(request, job, work, []))
        return bool(work)

    def _check(self, request: Any, spec: wire.Spec) -> None:
        if self._weights_changed and (spec.plan or spec.chunks):
            raise ValueError("the server's weights have been replaced; restart it to use stored KV again")
        if spec.plan is None:
            return
        extras = "lora_id", "input_embeds", "mm_inputs", "session_params", "positional_embed_overrides"
        if used := [name for name in extras if getattr(request, name) is not None]:
            raise ValueError(f"a request with {used[0]} cannot be fused")
        wants_context = request.return_logprob and 0 <= request.logprob_start_len < spec.plan.spans[-1].end
        if wants_context or request.return_hidden_states or request.token_indices_to_pool is not None:
            raise ValueError("reused tokens have no log-probabilities or hidden states")

    def _release(self) -> list[Any]:
        """A request goes when all ranks are ready for it, with only the entries that all of them could load."""
        outcomes = zip(*self._service.model.poll_ranks([_outcome(held) for held in self._held]), strict=True)
        released, waiting = [], []
        for held, ranks in zip(self._held, outcomes, strict=True):
            if None in ranks:
                waiting.append(held)
                continue
            if errors := [outcome for outcome in ranks if isinstance(outcome, str)]:
                held.job.fail(errors[0])
            elif _loads(held):
                held.job.entries = {key: held.work.result()[key] for key in set.intersection(*ranks)}
            else:
                held.job.reply["result"] = held.work.result()
            released += [held.request, *held.aborts]
        self._held = waiting
        return released


def _outcome(held: _Held) -> set[Any] | str | None:
    """None while the work runs; then its error, or the keys that it loaded."""
    if not held.work.done():
        return None
    if error := held.work.exception():
        return repr(error)
    return set(held.work.result()) if _loads(held) else set()


def _loads(held: _Held) -> bool:
    return held.job.spec is not None and held.job.spec.operation == "generate"
