"""What must hold of the operators of `trainable`. A test runs these in a process that has their package."""

import importlib
import sys

import pytest
import tiny
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from support.fake_tensor import OnGpu, launch_on_cpu

launch_on_cpu(tiny.gemm, tiny.scale, tiny.clamp, tiny.pairs, tiny.add_to, tiny.copy)
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
ops = torch.ops.tiny


def weights(*shape):
    return torch.randn(*shape, requires_grad=True)


def both_forms_give_the_same():
    a, b, d = torch.randn(8, 3).T, torch.randn(5, 8), torch.empty(3, 5)
    for gemm in (tiny.gemm, ops.gemm):
        assert gemm(a.contiguous(), b, d.zero_()) is None
        torch.testing.assert_close(d, a @ b.T)
        assert torch.equal(gemm(a, b), d) and torch.equal(gemm.new(b=b, a=a), d)
    x, y = torch.randn(6), torch.zeros(6)
    for scale in (tiny.scale, ops.scale):
        assert scale(x, y.zero_()) is None and torch.equal(y, 2 * x)
        assert torch.equal(scale(x, None, 3.0, "minus"), -3 * x)
        assert torch.equal(scale(x, bias=y), 4 * x) and torch.equal(scale.new(x, y), 4 * x)
    for pairs in (tiny.pairs, ops.pairs):
        out, counts = pairs(x)
        assert torch.equal(out, torch.stack([x[::2] + x[1::2], x[::2] - x[1::2]], 1))
        assert counts.dtype == torch.int32 and counts.tolist() == (out > 0).sum(0).tolist()
    assert torch.equal(make_fx(lambda x: tiny.scale(x))(x)(x + 1), 2 * (x + 1))
    assert tiny.gemm(a.to("meta"), b.to("meta")).shape == (3, 5)


def lazy_bits_count():
    x, negated = torch.randn(6), torch._neg_view
    for scale, add_to in ((tiny.scale, tiny.add_to), (ops.scale, ops.add_to)):
        y = torch.zeros(6)
        scale(negated(x), y)
        assert torch.equal(y, -2 * x) and torch.equal(scale(negated(x)), -2 * x)
        scale(x, negated(y))
        assert torch.equal(y, -2 * x)
        add_to(negated(y), negated(x))
        assert torch.equal(y, -x)
        scale(torch._efficientzerotensor(1), y[:1])
        assert y[0] == 0
    z, out = torch.tensor([1 + 2j, 3 - 4j]), torch.zeros(2, dtype=torch.complex128)
    tiny.copy(z.conj(), out)
    assert out.tolist() == [1 - 2j, 3 + 4j]
    tiny.copy(z, out.zero_().conj())
    assert out.tolist() == [1 - 2j, 3 + 4j]
    with pytest.raises(ValueError, match="x is conjugated or negated lazily"):
        tiny.copy.select()(z.conj(), out, 2)


def no_transform_gives_the_launcher_a_wrapper():
    x, y = torch.randn(6), torch.zeros(6)
    assert torch.equal(torch.func.functionalize(tiny.scale)(x), 2 * x)
    assert torch.equal(torch.func.functionalize(lambda _: tiny.scale(x))(y), 2 * x)
    assert torch.equal(torch.vmap(tiny.scale)(x.view(2, 3)), 2 * x.view(2, 3))
    for transform, given in ((torch.func.functionalize, x), (torch.vmap, x.expand(2, 6))):
        with pytest.raises(RuntimeError, match="tiny::scale"):
            transform(lambda x: tiny.scale(x, torch.zeros_like(x)))(given)
    clamp, wrapper = tiny.clamp.select(), OnGpu(x.numpy(), has_memory=False)
    with pytest.raises(ValueError, match="x has no memory of its own"):
        clamp(wrapper, OnGpu(y.numpy()), 6, 0, 1, 2**64 - 1, True)


def defaults_that_a_schema_cannot_write_still_apply():
    x = torch.tensor([-1e300, 0, 1e300])
    for clamp in (tiny.clamp, ops.clamp, torch.compile(lambda *a, **k: tiny.clamp(*a, **k), backend="aot_eager")):
        assert torch.equal(clamp(x), x)
        assert clamp(x, high=1.0).tolist() == [-1e300, 0, 1]
    assert "float? low=None, float? high=None, SymInt? seed=None, bool on=True" in str(ops.clamp.new._schema)


def gradients_are_those_of_finite_differences():
    for gemm in (tiny.gemm, ops.gemm):
        assert torch.autograd.gradcheck(gemm, (weights(3, 8), weights(5, 8)))
    assert torch.autograd.gradgradcheck(tiny.gemm, (weights(3, 8), weights(5, 8)))
    assert torch.autograd.gradcheck(lambda x: tiny.scale(x, torch.ones(4), 3.0, "minus"), weights(4))
    x = weights(4)
    tiny.scale(x).sum().backward()
    assert x.grad.tolist() == [2] * 4


def a_gradient_is_never_dropped_in_silence():
    x, a = weights(4), weights(3, 8)

    def written(call, shape):
        def run():
            out = torch.empty(shape)
            call(out)
            return out

        return run

    for library in (tiny, ops):
        for run, says in [
            (lambda: library.clamp(x), "clamp has no gradient: its manifest names no `backward`"),  # noqa: B023
            (lambda: library.pairs(x)[0], "pairs has no gradient"),  # noqa: B023
            (lambda: library.scale(x, bias=weights(4)), "gives no gradient for bias"),  # noqa: B023
            (written(lambda d: library.gemm(a, a, d), (3, 3)), r"use what gemm\(a, b\) returns"),  # noqa: B023
            (written(lambda y: library.clamp(x, y[2:6]), 8), "clamp has no gradient"),  # noqa: B023
            (written(lambda total: library.add_to(total, x), 4), "add_to has no gradient"),  # noqa: B023
        ]:
            with pytest.raises(tiny.NoGradient, match=says):
                (run().sum() + x.sum()).backward()
            with torch.no_grad():
                assert not run().requires_grad
    with torch.autograd.forward_ad.dual_level(), pytest.raises(tiny.NoGradient, match="forward mode"):
        tiny.scale(torch.autograd.forward_ad.make_dual(torch.ones(4), torch.ones(4)))
    with pytest.warns(UserWarning, match="add_to passes no gradient on"):
        tiny.add_to(x, torch.ones(4))


def a_write_is_noticed_and_keeps_no_old_history():
    kept, x = torch.ones(4), weights(4)
    loss = (kept * x).sum()
    tiny.add_to(kept, torch.ones(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    for _ in range(2):
        tiny.clamp(x, kept)
    assert kept.grad_fn.next_functions[0][0] is None
    with torch.inference_mode():
        assert tiny.clamp(x, torch.empty(4)) is None


def pytorchs_own_check_passes():
    for operator, arguments in [
        (ops.gemm.new, (weights(3, 8), weights(5, 8))),
        (ops.gemm.default, (torch.randn(3, 8), torch.randn(5, 8), torch.zeros(3, 5))),
        (ops.scale.new, (weights(4), None, 3.0, "minus")),
        (ops.pairs.new, (torch.randn(6),)),
        (ops.clamp.default, (torch.randn(4), torch.zeros(4))),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def a_compiled_model_trains_in_one_graph():
    first, second = weights(16, 8), weights(4, 16)

    def loss(product, x):
        return product(product(x, first).relu(), second).square().mean()

    compiled = torch.compile(lambda x: loss(tiny.gemm, x), fullgraph=True, backend="aot_eager")
    for rows in (8, 5, 11):
        x = torch.randn(rows, 8)
        expected = torch.autograd.grad(loss(lambda a, b: a @ b.T, x), (first, second))
        torch.testing.assert_close(torch.autograd.grad(compiled(x), (first, second)), expected)


def a_compiled_model_without_a_gradient_still_infers():
    def step(x):
        y = torch.empty_like(x)
        tiny.clamp(x, y, -1.0, 1.0)
        return tiny.clamp(y, low=0.0) + x

    x = weights(4)
    result = torch.compile(step, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(result, x.clamp(0, 1) + x)
    with pytest.raises(tiny.NoGradient, match="clamp has no gradient"):
        result.sum().backward()


def the_package_can_be_imported_again():
    for name in [name for name in sys.modules if name.partition(".")[0] == "tiny"]:
        del sys.modules[name]
    again = importlib.import_module("tiny")
    launch_on_cpu(again.scale)
    assert ops.scale(torch.ones(2)).tolist() == [2, 2]
