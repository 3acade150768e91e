"""Fuses just before SGLang's own prefill, which then sees an ordinary prefix hit."""

import copy
import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from sglang.srt.managers.req_types import FINISH_ABORT
from torch import Tensor

from ragcache.fusion.context import Context, usable_pieces
from ragcache.fusion.fuse import Repair, fuse
from ragcache.fusion.placement import Piece
from ragcache.fusion.plan import Reuse
from ragcache.sglang_plugin.adapter import PoolCache
from ragcache.sglang_plugin.service import JOB, Job, Service
from ragcache.sglang_plugin.wire import FIELD

logger = logging.getLogger(__name__)


class Forward:
    """No failure leaves `prepare`: an exception there would stop the scheduler."""

    def __init__(self, service: Service) -> None:
        self._service, self._model = service, service.model
        self._unreported: list[tuple[Job, Repair]] = []

    @torch.no_grad()
    def prepare(self, batch: Any) -> Any:
        """The batch that SGLang's forward pass is to run."""
        skipped = [0] * len(batch.reqs)
        for index, request in enumerate(batch.reqs):
            job = (request.sampling_params.custom_params or {}).get(JOB)
            if isinstance(job, Job):
                start = batch.prefix_lens[index]
                skipped[index] = self._advance(request, job, start, start + batch.extend_lens[index])
                if request.customized_info is None or FIELD not in request.customized_info:
                    request.customized_info = {**(request.customized_info or {}), FIELD: [job.reply]}
        return _without_leading_rows(batch, skipped) if any(skipped) else batch

    def report(self) -> None:
        """Reads the repairs back from the device. SGLang's own pass has been queued, so the device does not idle."""
        while self._unreported:
            job, repair = self._unreported.pop()
            job.reply["reuse"]["recomputed"] = repair.chosen.tolist()
            if job.spec and job.spec.scores and repair.scores is not None:
                job.reply["scores"] = repair.scores.tolist()

    def _advance(self, request: Any, job: Job, start: int, stop: int) -> int:
        """Handles the prefill round over `start`..`stop`, and returns how many of its leading rows are done."""
        spec = job.spec
        if spec is None:
            return 0
        if spec.operation != "generate" or not spec.prefix_cache:
            request.skip_radix_cache_insert = True
        if spec.operation == "encode":
            job.spec = None
            self._attempt(job, lambda: self._service.encode(spec))
        if spec.operation != "generate":
            return 0
        job.reply.setdefault("reuse", asdict(Reuse(start)))
        if spec.plan is None or start > spec.plan.spans[-1].end:
            return 0

        # Chunked prefill allocates the slots round by round. A retracted request begins again from its first.
        job.prefix = max(job.prefix, request.kv.cache_protected_len) if job.resume_at == start else start
        job.resume_at, tokens = None, list(request.origin_input_ids)
        pieces, missing = usable_pieces(tokens, spec.plan.spans, job.entries, job.prefix)
        job.reply["reuse"]["missing"] = missing
        if not pieces or stop <= pieces[0].start:
            return 0
        request.skip_radix_cache_insert = True  # before any approximate KV is written
        if stop <= pieces[-1].end:
            # Not all slots exist yet. The round must run one row; its KV is written again by the round that fuses.
            job.resume_at = stop
            return stop - start - 1
        if self._attempt(job, lambda: self._fuse(request, job, tokens, pieces)):
            return pieces[-1].end - start
        if job.prefix < start and not self._attempt(job, lambda: self._catch_up(request, tokens, job.prefix, start)):
            request.request_discard(FINISH_ABORT(f"ragcache could not prefill the prompt: {job.reply['error']}", 500))
        return 0

    def _fuse(self, request: Any, job: Job, tokens: list[int], pieces: list[Piece]) -> None:
        assert job.spec and job.spec.plan
        cache = PoolCache(self._model, request, pieces[-1].end)
        context = Context(self._model, cache, tokens, job.prefix, pieces, job.spec.plan.recipe.drift)
        repair = fuse(context, job.spec.plan, output=False)
        if not request.retracted_stain:
            request.cached_tokens += len(context.placed) - len(repair.chosen)
            job.reply["reuse"]["placed"] = [(piece.start, piece.end) for piece in pieces]
            self._unreported.append((job, repair))

    def _catch_up(self, request: Any, tokens: list[int], prefix: int, start: int) -> None:
        """Computes, exactly, the rounds that were skipped for a fusion that then failed."""
        context = Context(self._model, PoolCache(self._model, request, start), tokens[:start], prefix)
        context.compute(start, output=False)

    def _attempt(self, job: Job, work: Callable[[], None]) -> bool:
        """Whether `work` succeeded on every rank. One that went its own way would hang the others."""
        failure = None
        try:
            work()
        except Exception as error:
            logger.exception("ragcache: falling back to an exact prefill")
            failure = repr(error)
        failures = [cause for cause in self._model.poll_ranks(failure) if cause]
        if failures:
            job.fail(failures[0])
        return not failures


def _without_leading_rows(batch: Any, skipped: list[int]) -> Any:
    """The batch as if each request had found that many more tokens in the prefix cache."""

    def rest(rows: Tensor) -> Tensor:
        return torch.cat([part[count:] for part, count in zip(rows.split(batch.extend_lens), skipped, strict=True)])

    def shifted(lengths: list[int], sign: int) -> list[int]:
        return [max(0, length + sign * count) for length, count in zip(lengths, skipped, strict=True)]

    shorter = copy.copy(batch)
    shorter.input_ids, shorter.out_cache_loc = rest(batch.input_ids), rest(batch.out_cache_loc)
    shorter.prefill_input_ids_cpu = None
    shorter.prefix_lens, shorter.extend_lens = shifted(batch.prefix_lens, 1), shifted(batch.extend_lens, -1)
    shorter.extend_num_tokens = sum(shorter.extend_lens)
    if batch.extend_logprob_start_lens is not None:
        shorter.extend_logprob_start_lens = shifted(batch.extend_logprob_start_lens, -1)
    return shorter
