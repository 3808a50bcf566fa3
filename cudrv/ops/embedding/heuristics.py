"""Chooses the embedding's launch geometry and backward algorithm."""

import math
from typing import NamedTuple

from cudrv.core.arithmetic import ceil_div, round_up
from cudrv.core.array_spec import ArraySpec, Shape
from cudrv.core.kernel_source import read_constant
from cudrv.core.symbolic import maximum, minimum

FORWARD_THREADS = 128
THREADS_PER_SM = read_constant("embedding/embed.cu", "kThreadsPerSm")
MAX_TOKENS_PER_THREAD = 2
# The forward pass takes one column group at a time, narrow enough for that part of every used row to stay in L2.
COLUMN_GROUP_BYTES = 512
NARROW_COLUMN_GROUP_BYTES = 256
AVAILABLE_L2_BYTES = 20 << 20
# This many 16-byte vectors fill a cache line.
VECTORS_PER_CACHE_LINE = 8

DIRECT_MAX_TOKENS = read_constant("embedding/embed_backward_direct.cu", "kMaxTokens")
# The direct kernel compares every token with every other, once per column group of about this many channels.
DIRECT_COLUMN_GROUP_CHANNELS = 1024
DIRECT_MAX_COMPARISONS = 2**23

# One thread sums a position across the batch. Beyond this batch size that is too serial, unless a single sequence has
# enough elements to occupy the GPU.
MAX_SERIAL_BATCH_SIZE = 128
FULL_OCCUPANCY_ELEMENTS = 1 << 18

MIN_WINDOW_SIZE = 8
MAX_WINDOW_SIZE = read_constant("embedding/sorted_windows.cuh", "kMaxWindowSize")
# The window size aims for this many windows at up to REFERENCE_CHANNELS, and for proportionally fewer on wider rows.
TARGET_WINDOW_COUNT = 1024
REFERENCE_CHANNELS = 768


class ForwardConfig(NamedTuple):
    """`partition_shape` is the [batch, seq] of each of the `tokens_per_thread` partitions of the tokens."""

    threads_per_row: int
    tokens_per_thread: int
    partition_shape: tuple[int, int]


def select_forward_config(out: ArraySpec, vector_size: int, used_row_count: int, sm_count: int) -> ForwardConfig:
    """`used_row_count` is an upper bound on the distinct table rows that the tokens read."""
    batch_size, sequence_length, channel_count = out.shape
    vectors_per_row = channel_count // vector_size

    fits_in_l2 = used_row_count * COLUMN_GROUP_BYTES <= AVAILABLE_L2_BYTES
    column_group_bytes = COLUMN_GROUP_BYTES if fits_in_l2 else NARROW_COLUMN_GROUP_BYTES
    column_group_count = ceil_div(channel_count * out.dtype.itemsize, column_group_bytes)
    vectors_per_group = round_up(ceil_div(vectors_per_row, column_group_count), VECTORS_PER_CACHE_LINE)
    threads_per_row = min(vectors_per_group, vectors_per_row, FORWARD_THREADS)

    # Once every SM is full, more tokens per thread keep more loads in flight.
    exceeds_one_wave = batch_size * sequence_length * vectors_per_row > THREADS_PER_SM * sm_count
    tokens_per_thread = MAX_TOKENS_PER_THREAD if exceeds_one_wave else 1

    # Splitting the batch lets a thread's tokens share a row of wpe, so it wins unless it needs more threads.
    batch_split = ceil_div(batch_size, tokens_per_thread), sequence_length
    sequence_split = batch_size, ceil_div(sequence_length, tokens_per_thread)
    return ForwardConfig(threads_per_row, tokens_per_thread, min(batch_split, sequence_split, key=math.prod))


def needs_sort(token_count: int, channel_count: int) -> bool:
    """Whether the tokens are too many for the direct backward kernel, whose cost is quadratic."""
    comparison_count = token_count**2 * ceil_div(channel_count, DIRECT_COLUMN_GROUP_CHANNELS)
    return token_count > DIRECT_MAX_TOKENS or comparison_count > DIRECT_MAX_COMPARISONS


def should_sum_across_batch(grad_shape: Shape) -> bool:
    """Whether positions with one common start are summed serially across the batch, rather than grouped like ids."""
    batch_size, sequence_length, channel_count = grad_shape
    return batch_size <= MAX_SERIAL_BATCH_SIZE or sequence_length * channel_count >= FULL_OCCUPANCY_ELEMENTS


def select_window_size(token_count: int, channel_count: int) -> int:
    """Small windows give a small problem enough warps, but one block adds all the windows of a long segment."""
    element_count = token_count * max(channel_count, REFERENCE_CHANNELS)
    window_size = element_count // (TARGET_WINDOW_COUNT * REFERENCE_CHANNELS)
    return minimum(maximum(window_size, MIN_WINDOW_SIZE), MAX_WINDOW_SIZE)
