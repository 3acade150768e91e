"""Reads each arriving request's spec, and keeps the request from the scheduler until its disk work is done."""

from collections.abc import Sequence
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


class _Outcome(NamedTuple):
    error: str | None
    keys: set[Any]
    epoch: int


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
            if isinstance(request.extra_key, str) and request.extra_key.startswith(wire.MARK):
                return self._begin(scheduler, request)
        elif type(request).__name__.startswith(("UpdateWeightFrom", "UpdateWeightsFrom", "PluginWeightUpdate")):
            self._weights_changed = True
        return False

    def _begin(self, scheduler: Any, request: Any) -> bool:
        service, text, request.extra_key = self._service, request.extra_key.removeprefix(wire.MARK), None
        job = Job(None, {"fingerprint": service.info["fingerprint"], "worker": service.worker})
        sampling = request.sampling_params
        sampling.custom_params = {**(sampling.custom_params or {}), JOB: job}
        request.cache_salt = f"ragcache {request.rid}"
        try:
            spec = wire.parse(text, len(request.input_ids or ()), service.limits)
            self._check(request, spec)
            work = service.begin(spec)
        except Exception as error:
            job.fail(error)
            return False
        job.spec = spec
        if spec.operation == "info":
            window = min(service.model.window, scheduler.max_req_input_len)
            job.reply |= {"window": window, "batch_tokens": service.limits.batch_tokens}
        self._held.append(_Held(request, job, work, []))
        return True

    def _check(self, request: Any, spec: wire.Spec) -> None:
        if self._weights_changed and (spec.plan or spec.chunks):
            raise ValueError("the server's weights have been replaced; restart it to use stored KV again")
        if spec.plan is None:
            return
        extras = "input_embeds", "mm_inputs", "session_params", "positional_embed_overrides"
        if used := [name for name in extras if getattr(request, name) is not None]:
            raise ValueError(f"a request with {used[0]} cannot be fused")
        wants_context = request.return_logprob and 0 <= request.logprob_start_len < spec.plan.spans[-1].end
        if wants_context or request.return_hidden_states or request.token_indices_to_pool is not None:
            raise ValueError("reused tokens have no log-probabilities or hidden states")

    def _release(self) -> list[Any]:
        """A request goes when all ranks are ready for it, with only the entries that all of them could load."""
        outcomes = zip(*self._service.model.poll_ranks([self._outcome(held) for held in self._held]), strict=True)
        released, waiting = [], []
        for held, ranks in zip(self._held, outcomes, strict=True):
            if None in ranks:
                waiting.append(held)
                continue
            self._finish(held, ranks)
            released += [held.request, *held.aborts]
        self._held = waiting
        return released

    def _finish(self, held: _Held, ranks: Sequence[_Outcome]) -> None:
        job, spec = held.job, held.job.spec
        assert spec
        if errors := [rank.error for rank in ranks if rank.error]:
            job.fail(errors[0])
        elif spec.operation != "generate":
            job.reply["result"] = held.work.result()
        else:
            job.entries = {key: held.work.result()[key] for key in set.intersection(*(rank.keys for rank in ranks))}
            if spec.prefix_cache:  # ranks hear of other workers' erasures at different times, and must use one salt
                held.request.cache_salt = f"ragcache {spec.tenant} {ranks[0].epoch}"

    def _outcome(self, held: _Held) -> _Outcome | None:
        """None while the work runs."""
        assert held.job.spec
        if not held.work.done():
            return None
        if error := held.work.exception():
            return _Outcome(repr(error), set(), 0)
        keys = set(held.work.result()) if held.job.spec.operation == "generate" else set()
        return _Outcome(None, keys, self._service.store.epoch(held.job.spec.tenant))
