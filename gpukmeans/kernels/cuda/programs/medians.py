# mypy: ignore-errors
"""Weighted medians by radix selection, most significant digit first. Counts are integers, so they commute.

There is one selection for each side (the lower and the upper median), cluster and column. Its `base` is the
least value of `key >> shift` that starts with the digits found so far.
"""

import triton
import triton.language as tl

from gpukmeans.kernels.cuda.programs.exact import get_tile_offsets, to_float64

DIGIT_BITS, RADIX = tl.constexpr(4), tl.constexpr(16)


@triton.jit
def _encode_keys(values, KEY_TYPE: tl.constexpr):
    """Signed integers in the order of `values`: the bits of the magnitude, negated for negative values."""
    floats = values.to(tl.float32) if KEY_TYPE.is_int32() else to_float64(values)
    bits = floats.to(KEY_TYPE, bitcast=True)
    magnitudes = tl.abs(floats).to(KEY_TYPE, bitcast=True)
    return tl.where(bits < 0, -magnitudes, magnitudes)


@triton.jit
def _decode_keys(keys):
    magnitudes = tl.abs(keys).to(tl.float32 if keys.dtype.is_int32() else tl.float64, bitcast=True)
    return tl.where(keys < 0, -magnitudes.to(tl.float64), magnitudes.to(tl.float64))


@triton.jit
def count_digits_kernel(
    shift, x_ptr, weights_ptr, order_ptr, sorted_labels_ptr, starts_ptr, is_selected_ptr,
    bases_ptr, counts_ptr, n_rows, n_clusters, first_column, n_columns,
    N_FEATURES: tl.constexpr, ROWS_PER_PROGRAM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Add a range of `order` to the (RADIX, 2, n_clusters, n_columns) histograms of the next digit."""
    FIELD_SHIFT: tl.constexpr = 2 if weights_ptr is None else 0  # unweighted, a word holds four 16-bit counts
    tl.static_assert(ROWS_PER_PROGRAM < 1 << 16)
    side, block = tl.program_id(0) % 2, tl.program_id(0) // 2
    column_blocks = tl.cdiv(n_columns, BLOCK_N)
    columns = block % column_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    column_mask, bins = columns < n_columns, tl.arange(0, RADIX)
    start = (block // column_blocks).to(tl.int64) * ROWS_PER_PROGRAM
    end = tl.minimum(start + ROWS_PER_PROGRAM, n_rows)
    while start < end:
        cluster = tl.load(sorted_labels_ptr + start)
        stop = tl.minimum(tl.load(starts_ptr + cluster + 1), end)
        if tl.load(is_selected_ptr + cluster) != 0:
            selections = (side * n_clusters + cluster).to(tl.int64) * n_columns + columns
            bases = tl.load(bases_ptr + selections, mask=column_mask, other=0)
            words = tl.zeros((RADIX >> FIELD_SHIFT, BLOCK_M, BLOCK_N), tl.int64)
            for first in range(start, stop, BLOCK_M):
                positions = first + tl.arange(0, BLOCK_M).to(tl.int64)
                rows = tl.load(order_ptr + positions, mask=positions < stop, other=0)
                mask = (positions < stop)[:, None] & column_mask[None, :]
                values = tl.load(
                    x_ptr + rows[:, None] * N_FEATURES + first_column + columns[None, :], mask, 0
                )
                digits = (_encode_keys(values, bases.dtype) >> shift) - bases[None, :]
                digits = tl.where(mask & (digits >= 0) & (digits < RADIX), digits, -1).to(tl.int32)
                if weights_ptr is None:
                    increments = tl.full((), 1, tl.int64) << ((digits & 3) * 16)
                else:
                    increments = tl.load(weights_ptr + rows)[:, None]
                is_in_word = (digits >> FIELD_SHIFT)[None, :, :] == tl.arange(0, words.shape[0])[
                    :, None, None
                ]
                words += tl.where(is_in_word, increments[None, :, :], 0)
            totals = tl.sum(words, axis=1)
            if weights_ptr is None:
                fields = (totals[:, None, :] >> (tl.arange(0, 4) * 16)[None, :, None]) & 0xFFFF
                totals = tl.reshape(fields, (RADIX, BLOCK_N)).to(counts_ptr.dtype.element_ty)
            offsets = bins.to(tl.int64)[:, None] * 2 * n_clusters * n_columns + selections[None, :]
            tl.atomic_add(counts_ptr + offsets, totals, mask=totals != 0, sem="relaxed")
        start = stop


@triton.jit
def select_digits_kernel(
    is_first, is_last, counts_ptr, bases_ptr, ranks_ptr, selection_count, BLOCK: tl.constexpr
):
    """Append the digit at which the cumulative count reaches each rank, and clear the histograms."""
    selections = get_tile_offsets(tl.program_id(0), BLOCK)
    mask = selections < selection_count
    count_ptrs = (
        counts_ptr + tl.arange(0, RADIX).to(tl.int64)[:, None] * selection_count + selections[None, :]
    )
    counts = tl.load(count_ptrs, mask=mask[None, :], other=0).to(tl.int64)
    if is_first != 0:
        is_upper = (2 * selections >= selection_count).to(tl.int64)
        ranks = (tl.sum(counts, axis=0) + 1 + is_upper) // 2
    else:
        ranks = tl.load(ranks_ptr + selections, mask=mask, other=0)
    is_below = tl.cumsum(counts, axis=0) < ranks[None, :]
    prefixes = tl.load(bases_ptr + selections, mask=mask, other=0) + tl.sum(is_below.to(tl.int32), axis=0)
    ranks -= tl.sum(tl.where(is_below, counts, 0), axis=0)
    tl.debug_barrier()  # several threads may load each value that is overwritten here
    tl.store(bases_ptr + selections, tl.where(is_last != 0, prefixes, prefixes * RADIX), mask=mask)
    tl.store(ranks_ptr + selections, ranks, mask=mask)
    tl.store(count_ptrs, 0, mask=mask[None, :])


@triton.jit
def store_medians_kernel(
    prefixes_ptr, starts_ptr, is_selected_ptr, centers_ptr, shift, n_clusters, first_column, n_columns,
    N_FEATURES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    selections, side_stride = get_tile_offsets(tl.program_id(0), BLOCK), n_clusters.to(tl.int64) * n_columns
    clusters = tl.minimum(selections // n_columns, n_clusters - 1)
    mask = (selections < side_stride) & (tl.load(is_selected_ptr + clusters) != 0)
    mask &= tl.load(starts_ptr + clusters) < tl.load(starts_ptr + clusters + 1)
    lower = _decode_keys(tl.load(prefixes_ptr + selections, mask=mask, other=0) << shift)
    upper = _decode_keys(tl.load(prefixes_ptr + side_stride + selections, mask=mask, other=0) << shift)
    offsets = clusters * N_FEATURES + first_column + selections % n_columns
    tl.store(centers_ptr + offsets, ((lower + upper) * 0.5 + 0.0).to(centers_ptr.dtype.element_ty), mask=mask)
