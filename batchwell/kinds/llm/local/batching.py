"""transformers' continuous batching, driven a step at a time, with our order of rows.

It has the queue, the paged KV cache, the sharing of prefixes, and what to do when the cache is
full. These are not its public names, so only this file uses them, and pyproject.toml bounds its
version. Its manager is not used: that cannot constrain a row, nor serve a live row in mid-step.
"""

import logging
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.generation.continuous_batching import cache as paged
from transformers.generation.continuous_batching import continuous_api as api
from transformers.generation.continuous_batching.requests import RequestState, RequestStatus
from transformers.generation.continuous_batching.scheduler import Scheduler

from batchwell.errors import ModelLoadError
from batchwell.kinds.llm.local import attention
from batchwell.kinds.llm.local.attention import Span
from batchwell.kinds.llm.local.probe import Probe
from batchwell.runtime.device_errors import is_out_of_memory

logger = logging.getLogger("batchwell")

# A job's row starts only if this share of the cache is free, for live rows and for rows to grow.
_MARGIN = 0.1
# While a live row runs, jobs' prompts get this share of a step, which keeps its tokens coming.
_BESIDE_LIVE = 1 / 8


class Sizes(NamedTuple):
    rows: int
    step_tokens: int
    page: int
    """The tokens in a block of the cache. Prefixes are shared in whole blocks."""
    context: int
    cache_tokens: int
    cache_bytes: int
    """The cache has `cache_tokens`, or as many as fit in this."""


class Pass(NamedTuple):
    """A forward pass that has been scheduled."""

    processor: Any
    ids: list[str]
    sampled: list[str]
    """Those of the rows whose prompts are complete, and that so get a token."""


class Batcher:
    context: int
    """The most tokens that a row's prompt and answer may have."""
    _kv: Tensor

    @torch.inference_mode()
    def __init__(self, model: Any, sizes: Sizes) -> None:
        self._model = model
        try:
            config = model.config.get_text_config()
            # As in transformers' own cache, the config says which layers have a window. It raises
            # for layers that keep a state, or whose attention is of another kind.
            sliding = paged.group_layers_by_attn_type(config).get("sliding_attention", ())
            window = getattr(config, "sliding_window", None) or 0
            self._windows = dict.fromkeys(sliding, window)
            probe = Probe(model, sizes.page, self._windows)
            model.set_attn_implementation(attention.NAME)
            self._build(sizes)
            probe.require_same(self._forward)
            # If the forward pass ignores the window, `generate` applies it to an answer but not to
            # its prompt. Only a row that fits in the window then has one right answer.
            if 0 < window < self.context and not probe.has_same_windows(self._forward):
                self.context = window
            self._kv[:3].zero_()
        except Exception as error:
            if isinstance(error, ModelLoadError) or is_out_of_memory(error):
                raise
            raise ModelLoadError(
                f"Continuous batching in process cannot run {type(model).__name__} ({error}). "
                'Run it with engine = "vllm" or "llama.cpp", or use kind = "generate".'
            ) from error

    def _build(self, sizes: Sizes) -> None:
        model = self._model
        shapes = attention.shapes(model)
        _, heads, _, size = shapes[0][0][0]
        token_bytes = 2 * len(shapes) * heads * size * model.dtype.itemsize
        blocks = min(sizes.cache_tokens, sizes.cache_bytes // token_bytes) // sizes.page
        if blocks < 2:
            raise ModelLoadError("Its weights leave too little memory for a KV cache.")
        self.context = min(sizes.context, blocks * sizes.page)
        if self.context < sizes.context:
            logger.warning(
                "The KV cache holds %s tokens, so that is the context, and not the model's %s.",
                f"{self.context:,}",
                f"{sizes.context:,}",
            )
        options = transformers.ContinuousBatchingConfig(
            page_size=sizes.page,
            num_blocks=blocks,
            max_batch_tokens=sizes.step_tokens,
            max_requests_per_batch=min(sizes.rows, sizes.step_tokens),
            max_blocks_per_request=self.context // sizes.page + 1,
            use_async_batching=False,
            use_cuda_graph=False,
            seed=0,
        )
        # To the cache every layer has full attention, as it shares no prefix of a sliding one.
        layers = transformers.PreTrainedConfig(num_hidden_layers=len(shapes))
        self._cache = paged.PagedAttentionCache(layers, options, model.device, shapes, model.dtype)
        (self._blocks,) = self._cache.cache_allocators.values()
        self._kv = self._blocks.cache_tensor.view(-1, len(shapes), 2, sizes.page, heads, size)
        self._scheduler = _LiveFirst(self._cache, options.max_requests_per_batch)
        # Each has its own inputs, so a pass for live rows can run in the middle of another.
        self._usual, self._express = (
            api.ContinuousBatchProcessor(
                cache=self._cache,
                config=layers,
                generation_config=transformers.GenerationConfig(),
                continuous_batching_config=options,
                logit_processor=api.ContinuousBatchingLogitsProcessorList(
                    transformers.LogitsProcessorList()
                ),
                input_queue=None,
                cancel_queue=None,
                output_router=api.OutputRouter(),
                background_thread_status=api.BackgroundThreadStatus(),
                model_device=model.device,
                model_dtype=model.dtype,
                scheduler=self._scheduler,
                distributed_helper=api.DistributedHelper(None, None),
            )
            for _ in range(2)
        )

    def add(self, id: str, tokens: list[int], is_live: bool) -> None:
        """The row runs until it is removed."""
        self._scheduler.add_waiting_request(RequestState(id, tokens, max_new_tokens=None))
        if is_live:
            self._scheduler.live.add(id)

    def remove(self, id: str) -> None:
        self._scheduler.set_request_cancellation(id)
        self._scheduler.clear_cancelled_requests()
        self._scheduler.live.discard(id)
        self._scheduler.block_new_requests = False  # Set when the cache was full.

    def extend(self, id: str, tokens: list[int]) -> None:
        """Add tokens after the one that was sampled. One pass then reads them all."""
        state = self._scheduler.active_requests[id]
        state.generated_tokens += tokens
        state.remaining_prefill_tokens = state.tokens_to_process + tokens
        state.status = RequestStatus.PREFILLING

    def wipe(self) -> None:
        """Forget every row, and all that the cache holds."""
        self._scheduler.reset()
        self._scheduler.live.clear()
        self._cache.reset()
        self._kv.zero_()

    def schedule(self, only: list[str] | None = None) -> Pass | None:
        """With `only`, a pass for these new rows, which may run while another is under way."""
        self._scheduler.only = only
        processor = self._usual if only is None else self._express
        if not processor.prepare_next_batch():
            return None
        parts = processor.inputs_and_outputs.requests_in_batch
        sampled = [part.state.request_id for part in parts if part.has_new_token]
        return Pass(processor, [part.state.request_id for part in parts], sampled)

    def run(self, scheduled: Pass, **options: Any) -> Tensor:
        """The logits of the rows that are sampled. `options` are those of `attention.Step`."""
        inputs, table = scheduled.processor.inputs_and_outputs, self._blocks.block_table
        spans = [
            Span(part.state.position_offset - part.query_length, part.query_length, table[id])
            for id, part in zip(scheduled.ids, inputs.requests_in_batch, strict=True)
        ]
        count, sampled = inputs.num_q_tokens, len(scheduled.sampled)
        ids, places = inputs.input_ids[:count], inputs.position_ids[:count]
        last = inputs.logits_indices[: max(sampled, 1)]
        return self._forward(ids, places, last, spans, windows=self._windows, **options)[:sampled]

    def _forward(
        self, ids: Tensor, places: Tensor, last: Tensor, spans: list[Span], **options: Any
    ) -> Tensor:
        found = self._model(
            input_ids=ids[None].long(),
            position_ids=places[None].long(),
            use_cache=False,
            logits_to_keep=last.long(),
            step=attention.Step(self._kv, spans, **options),
        )
        return found.logits[0].float()

    def commit(self, scheduled: Pass, tokens: list[int]) -> None:
        scheduled.processor.inputs_and_outputs.output_ids[0, : len(tokens)] = torch.tensor(tokens)
        scheduled.processor.update_batch()


class _LiveFirst(Scheduler):
    """Rows that are answering come first, then live rows' prompts, then jobs' prompts."""

    def __init__(self, cache: Any, rows: int) -> None:
        super().__init__(cache, safety_margin=0, max_requests_per_batch=rows)
        self.live: set[str] = set()
        self.only: list[str] | None = None
        (self._blocks,) = cache.cache_allocators.values()

    def schedule_batch(self, token_budget: int, cache_budget: int) -> tuple[Any, bool, int, int]:
        # Evict first. transformers raises if room appears after a row has failed to get some.
        if self.cache.compute_free_capacity() < _MARGIN:
            self.cache.evict_cached_blocks()
        if self.only is None:
            rows = [*self.active_requests.values()]
            rows += [] if self.block_new_requests and rows else self._get_waiting_candidates()
            rows.sort(key=lambda row: (not row.generated_tokens, row.request_id not in self.live))
            if self.live:
                first = [row for row in rows if row.generated_tokens or row.request_id in self.live]
                needed = sum(len(row.remaining_prefill_tokens) or 1 for row in first)
                token_budget = min(token_budget, needed + math.ceil(token_budget * _BESIDE_LIVE))
        else:
            rows = [self.waiting_requests[id] for id in self.only]
        started: set[str] = set()
        parts, is_full, _, tokens, _ = self._process_candidates(
            self._ready(rows), token_budget, sys.maxsize, started
        )
        self._cleanup_waiting_queue(started)
        if self.only is not None:  # Making room would take blocks from the pass under way.
            self.starved_requests: list[Any] = []
        elif is_full and not parts:
            parts = None
        # With a block table, the processor does not list the place of every key that is read.
        return parts, True, tokens, 0

    def _ready(self, rows: list[Any]) -> Iterator[Any]:
        """A new row waits while another computes the blocks that it needs next, and shares them."""
        page, coming = self._blocks.tokens_per_page, set()
        for row in rows:
            if not row.generated_tokens:
                is_new, prompt = row.status == RequestStatus.PENDING, row.initial_tokens
                if is_new and not self._has_room(row):
                    continue
                known = self._blocks.match_prefix_blocks(prompt) if is_new else ()
                end = (max(len(known), row.position_offset // page) + 2) * page
                if is_new and len(prompt) > end and tuple(prompt[:end]) in coming:
                    continue
                coming.add(tuple(prompt[:end]))
            yield row

    def _has_room(self, row: Any) -> bool:
        is_first = row.request_id in self.live or not self.active_requests
        return is_first or self.cache.compute_free_capacity() >= _MARGIN
