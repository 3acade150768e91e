# mypy: ignore-errors
# Triton reads a kernel's annotations as its signature, so these cannot be Python types.
"""Triton programs for attention by position. No length is a compile-time constant, so none compiles twice.

A program serves one KV head. Its tile is TILE consecutive (row, query head) pairs of that head's GROUP, so the group
reads each block of keys once. Logits are in base 2: `scale` includes log2(e).
"""

import triton
import triton.language as tl


@triton.jit
def _tile(queries, positions, tile, rows, head_stride, row_stride, GROUP: tl.constexpr, DIM: tl.constexpr,
          TILE: tl.constexpr):  # fmt: skip
    """A tile's queries, positions, rows and heads, and which exist. The last row stands in for those that do not."""
    pairs = tile * TILE + tl.arange(0, TILE)
    row = tl.minimum(pairs // GROUP, rows - 1).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * GROUP + pairs % GROUP
    loaded = tl.load(queries + (head * head_stride + row * row_stride)[:, None] + tl.arange(0, DIM)[None, :])
    return loaded, tl.load(positions + row).to(tl.int32), row, head, pairs < rows * GROUP


@triton.jit
def _absorb(mixed, peak, total, query, position, keys, values, key_stride, value_stride, start, stop, scale,
            CAUSAL: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    """Adds the keys from `start` to `stop` to a running softmax. Without CAUSAL, every row sees all of them."""
    for first in range(start, stop, BLOCK):
        at = first + tl.arange(0, BLOCK)
        if CAUSAL:  # memory past `stop` may hold anything
            key = tl.load(keys + at[:, None] * key_stride, at[:, None] < stop, 0.0)
            value = tl.load(values + at[:, None] * value_stride, at[:, None] < stop, 0.0)
        else:
            key = tl.load(keys + at[:, None] * key_stride)
            value = tl.load(values + at[:, None] * value_stride)
        logits = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAUSAL:
            logits = tl.where(at[None, :] <= position[:, None], logits, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    return mixed, peak, total


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["positions"])
def attend(queries, keys, values, positions, output, log_totals, rows, scale,
           query_head, query_row, key_head, key_row, value_head, value_row,
           GROUP: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    """Fills `output` [rows, heads, DIM] and `log_totals` [rows, heads]. The grid is (tiles, KV heads)."""
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest first
    query, position, row, head, exists = _tile(queries, positions, tile, rows, query_head, query_row, GROUP, DIM, TILE)
    dims = tl.arange(0, DIM)[None, :]
    keys += tl.program_id(1).to(tl.int64) * key_head + dims
    values += tl.program_id(1).to(tl.int64) * value_head + dims
    seen_by_all, stop = (tl.min(position) + 1) // BLOCK * BLOCK, tl.max(position) + 1

    mixed = tl.zeros((TILE, DIM), tl.float32)
    peak, total = tl.full((TILE,), float("-inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    mixed, peak, total = _absorb(
        mixed, peak, total, query, position, keys, values, key_row, value_row, 0, seen_by_all, scale, False, BLOCK
    )
    mixed, peak, total = _absorb(
        mixed, peak, total, query, position, keys, values, key_row, value_row, seen_by_all, stop, scale, True, BLOCK
    )
    slot = row * tl.num_programs(1) * GROUP + head
    tl.store(output + slot[:, None] * DIM + dims, (mixed / total[:, None]).to(query.dtype), exists[:, None])
    tl.store(log_totals + slot, peak + tl.log2(total), exists)


@triton.jit(do_not_specialize=["rows", "length"], do_not_specialize_on_alignment=["positions"])
def receive(queries, keys, positions, log_totals, received, rows, length, scale,
            query_head, query_row, key_head, key_row,
            GROUP: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    """Fills `received` [KV heads, length] with each key's summed weights. The grid is (blocks, KV heads)."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    keys += tl.program_id(1).to(tl.int64) * key_head + tl.arange(0, DIM)[None, :]
    key = tl.load(keys + at[:, None] * key_row, at[:, None] < length, 0.0)
    total = tl.zeros((BLOCK,), tl.float32)
    for tile in range(0, tl.cdiv(rows * GROUP, TILE)):
        query, position, row, head, exists = _tile(
            queries, positions, tile, rows, query_head, query_row, GROUP, DIM, TILE
        )
        logits = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        weights = tl.exp2(logits - tl.load(log_totals + row * tl.num_programs(1) * GROUP + head)[:, None])
        total += tl.sum(tl.where(exists[:, None] & (at[None, :] <= position[:, None]), weights, 0.0), 0)
    tl.store(received + tl.program_id(1) * length + at, total, at < length)
