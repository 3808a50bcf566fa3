"""Integer arithmetic on sizes."""

import math

EXACT_CLASS_LIMIT = 32
MIN_CLASS_STEP = 16
CLASSES_PER_OCTAVE = 16


def ceil_div(count: int, step: int) -> int:
    return (count + (step - 1)) // step


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def get_gcd(divisor: int, *values: int) -> int:
    """`math.gcd` for a positive `divisor`. It guards only on the remainders, where the values are Symbols."""
    return math.gcd(divisor, *(value % divisor for value in values))


def round_up_to_size_class(count: int) -> int:
    """A plain integer for a heuristic that is too costly to trace: at least `count`, in 16 steps per octave."""
    if count <= EXACT_CLASS_LIMIT:
        return int(count)
    step = max(MIN_CLASS_STEP, (1 << (count - 1).bit_length()) // (2 * CLASSES_PER_OCTAVE))
    return int(round_up(count, step))
