"""Gradients against those of PyTorch's own ops, and errors where there is no gradient."""

import pytest

from tests.torch.helpers import make_host_weight, make_integer_array, ops, to_tensor, to_weight, torch


def make_leaf(*shape, device_type, seed=0):
    return to_tensor(make_integer_array(*shape, limit=1, seed=seed), device_type).requires_grad_()


def assert_same_gradients(actual, expected, leaves):
    assert torch.equal(actual, expected)
    dense_grad = make_leaf(*actual.shape, device_type=actual.device.type, seed=2).detach().to(actual.dtype)
    broadcast_grad = dense_grad.new_ones(()).expand_as(actual)
    for grad in dense_grad, dense_grad[:1].expand_as(actual), broadcast_grad, torch._neg_view(dense_grad):
        gradients = [torch.autograd.grad(result, leaves, grad, retain_graph=True) for result in (actual, expected)]
        assert all(map(torch.equal, *gradients))


def test_repeat_kv_and_its_backward_are_each_others_gradient(device_type):
    heads = make_leaf(2, 4, 20, 32, device_type=device_type)
    assert_same_gradients(ops.repeat_kv(heads, 8), heads.repeat_interleave(2, dim=1), [heads])
    assert_same_gradients(ops.repeat_kv_backward(heads, 2), heads.unflatten(1, (2, 2)).sum(2), [heads])
    torch.library.opcheck(torch.ops.cudrv.repeat_kv.default, (heads, 8))
    torch.library.opcheck(torch.ops.cudrv.repeat_kv_backward.default, (heads, 2))


def test_copy_array_passes_its_gradient_on(device_type):
    source = make_leaf(20, 128, device_type=device_type)
    assert_same_gradients(ops.copy_array(source, dtype=torch.float32), source.float(), [source])


@pytest.mark.parametrize("trained_tables", [[0], [1], [0, 1]], ids=["wte", "wpe", "both"])
@pytest.mark.parametrize("start_form", ["integer", "host", "device"])
def test_embed_has_a_gradient_for_either_table(start_form, trained_tables, device_type):
    ids = torch.arange(40, device=device_type).view(2, 20) % 7
    wte, wpe = tables = [make_leaf(row_count, 64, device_type=device_type).detach() for row_count in (10, 64)]
    leaves = [tables[index].requires_grad_() for index in trained_tables]
    starts = torch.tensor([3, 3 if start_form == "integer" else 5], device=device_type)
    start = {"integer": 3, "host": starts.tolist(), "device": starts}[start_form]
    positions = starts[:, None] + torch.arange(20, device=device_type)
    assert_same_gradients(ops.embed(ids, wte, wpe, start=start), wte[ids] + wpe[positions], leaves)


def test_opcheck_passes_for_the_gradient_of_embed(device_type):
    ids = torch.arange(40, device=device_type).view(2, 20) % 7
    wte, wpe = (make_leaf(row_count, 64, device_type=device_type).detach() for row_count in (10, 64))
    tables = wte.float().requires_grad_(), wpe.float().requires_grad_()
    torch.library.opcheck(torch.ops.cudrv.embed.default, (ids, *tables, None, None, 3))


@pytest.mark.parametrize("device_type", ["cpu"], indirect=True)
class TestMissingGradients:
    def test_backward_raises_for_an_op_without_one(self, device_type):
        x = make_leaf(4, 128, device_type=device_type)
        results = {
            "group_quantize": ops.group_quantize(x).rowwise_scale_inv,
            "group_dequantize": ops.group_dequantize(ops.group_quantize(x)),
            "route": ops.route(torch.zeros(4, 2, dtype=torch.int32), 2, weights=x[:, :2]).row_weights,
            "project_heads": ops.project_heads(x.view(4, 4, 32), to_weight(make_host_weight(), device_type)),
        }
        for name, result in results.items():
            with pytest.raises(RuntimeError, match=f"cudrv.torch.{name} has no backward pass"):
                result.sum().backward()

    def test_out_is_refused_where_autograd_would_record(self, device_type):
        kv = make_leaf(1, 1, 4, 32, device_type=device_type)
        out = kv.new_empty(1, 2, 4, 32)
        with pytest.raises(RuntimeError, match="writes to an argument"):
            ops.repeat_kv(kv, 2, out=out)
        with torch.no_grad():
            assert torch.equal(ops.repeat_kv(kv, 2, out=out), kv.expand_as(out))

    def test_forward_mode_raises(self, device_type):
        x = torch.ones(1, 1, 4, 32)
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, x)
            with pytest.raises(NotImplementedError, match="jvp"):
                ops.repeat_kv(dual, 2)
            with pytest.raises(NotImplementedError, match="jvp"):
                ops.group_quantize(dual[0])

    def test_backward_raises_if_ids_were_modified(self, device_type):
        ids = torch.zeros(1, 4, dtype=torch.int64)
        result = ops.embed(ids, make_leaf(10, 64, device_type=device_type))
        ids += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
