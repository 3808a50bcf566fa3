"""Views that give the operands of a product the axes that the kernel indexes."""

from collections.abc import Mapping

from cudrv.core.array_spec import ArraySpec

MAX_TOKEN_AXES = 2


def merge_token_axes(specs: Mapping[str, ArraySpec]) -> dict[str, ArraySpec]:
    """Views of nonempty [..., columns] arrays with equal leading shapes as [batch, tokens, columns].

    Two axes merge if every array's strides allow it. Raises ValueError if more than two remain.
    """
    *leading_shape, _ = next(iter(specs.values())).shape
    lengths: list[int] = []
    axes: list[int] = []  # of each merged axis, the innermost original one
    for axis, length in enumerate(leading_shape):
        if length == 1:
            continue
        if axes and all(spec.strides[axes[-1]] == length * spec.strides[axis] for spec in specs.values()):
            lengths[-1] *= length
            axes[-1] = axis
        else:
            lengths.append(length)
            axes.append(axis)
    if len(axes) > MAX_TOKEN_AXES:
        strides_text = ", ".join(f"{name} has strides {spec.strides}" for name, spec in specs.items())
        raise ValueError(
            f"{strides_text}; their leading axes {tuple(leading_shape)} must merge into at most {MAX_TOKEN_AXES}"
        )

    def make_view(spec: ArraySpec) -> ArraySpec:
        strides = (*(spec.strides[axis] for axis in axes), 1)
        return spec._replace(shape=(*lengths, spec.shape[-1]), strides=strides).with_rank(MAX_TOKEN_AXES + 1)

    return {name: make_view(spec) for name, spec in specs.items()}


def view_as_one_head(rows: ArraySpec) -> ArraySpec:
    """[batch, tokens, columns] as [batch, 1, tokens, columns]."""
    batch_size, token_count, column_count = rows.shape
    sequence_stride, token_stride, _ = rows.strides
    strides = sequence_stride, column_count, token_stride, 1
    return rows._replace(shape=(batch_size, 1, token_count, column_count), strides=strides)


def merge_heads(heads: ArraySpec) -> ArraySpec:
    """[batch, heads, tokens, head_dim], in which a token's heads are adjacent, as one head."""
    batch_size, head_count, token_count, head_dim = heads.shape
    sequence_stride, _, token_stride, _ = heads.strides
    shape = batch_size, token_count, head_count * head_dim
    return view_as_one_head(heads._replace(shape=shape, strides=(sequence_stride, token_stride, 1)).with_rank(3))
