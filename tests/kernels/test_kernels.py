"""Every built instance against a reference in double precision. They need a GPU that fits the build."""

import re
import subprocess
from pathlib import Path

import pytest

TOLERANCE = {"fp16": 4e-3, "bf16": 3e-2, "fp32": 1e-4, "fp64": 1e-10}


def assert_near(torch, result, expected, dtype):
    torch.testing.assert_close(result.double(), expected, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


@pytest.mark.kiln_family("gemm")
def test_gemm(kiln_kernel, kiln_instance, torch, randn):
    for m, n, k in ((256, 256, 128), (77, 132, 200)):
        a, b, d = (
            randn(kiln_instance.values["dtype"], m, k),
            randn(kiln_instance.values["dtype"], n, k),
            randn("fp32", m, n),
        )
        kiln_kernel(a, b, d, m, n, k)
        assert_near(torch, d, a.double() @ b.double().T, "fp32")


@pytest.mark.kiln_family("grouped_gemm")
def test_grouped_gemm(kiln_kernel, torch, randn):
    offsets, n, k = [0, 130, 130, 131, 400], 136, 200
    a, b, d = randn("bf16", 400, k), randn("bf16", 4, n, k), randn("bf16", 400, n)
    kiln_kernel(a, b, d, torch.tensor(offsets, dtype=torch.int32, device="cuda"), 4, n, k)
    assert_near(
        torch, d, torch.cat([a[offsets[g] : offsets[g + 1]].double() @ b[g].double().T for g in range(4)]), "bf16"
    )


@pytest.mark.kiln_family("fp4")
def test_fp4(kiln_kernel, kiln_instance, torch, randn):
    block = kiln_instance.values["block"]
    x = randn(kiln_instance.values["dtype"], 101, block)
    x[0] = 0
    x[1, :8] = torch.tensor([6, 0.25, 0.75, 1.25, -1.75, 2.5, 3.5, -5])
    x[1, 8:] = 1
    packed, scales = torch.empty(101, block // 2, dtype=torch.uint8, device="cuda"), randn("fp32", 101, 1)
    kiln_kernel(x, packed, scales, x.numel())

    largest = x.double().abs().amax(1, keepdim=True)
    assert_near(torch, scales, torch.where(largest > 0, largest / 6, 1), "fp32")
    # Even codes come first, so that they win a tie.
    codes = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7], device="cuda")
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cuda")[codes]
    nearest = codes[((x.float() / scales).abs()[..., None].double() - sizes).abs().argmin(-1)] + 8 * x.signbit()
    assert torch.equal(packed.long(), nearest[:, 0::2] + 16 * nearest[:, 1::2])


@pytest.mark.kiln_family("attention")
def test_attention(kiln_kernel, kiln_instance, torch, randn):
    dtype, head, mask = kiln_instance.values.values()
    for rows, keys, span in ((256, 256, 64), (77, 203, 50), (150, 40, 7)):
        q, k, v, out = (randn(dtype, 3, length, head) for length in (rows, keys, keys, rows))
        own, key = torch.arange(rows, device="cuda")[:, None] + keys - rows, torch.arange(keys, device="cuda")
        allowed = {
            "none": (key >= 0).expand(rows, keys),
            "causal": key <= own,
            "custom": torch.rand(rows, keys, device="cuda") < 0.3,
            "sliding": (key <= own) & (key > own - span),
            "chunked": (key <= own) & (key // span == own // span),
        }[mask]
        kiln_kernel(
            q, k, v, out, allowed.to(torch.uint8) if mask == "custom" else None, 3, rows, keys, span, head**-0.5
        )
        scores = (q.double() @ k.double().mT * head**-0.5).masked_fill(~allowed, -torch.inf)
        assert_near(torch, out, scores.softmax(-1).nan_to_num() @ v.double(), dtype)


def check_blas(kernel, values, torch, randn):
    dtype, (m, n, k), beta = values["dtype"], (70, 131, 45), 0 if values["beta_zero"] else 0.5
    a, b, c = randn(dtype, m, k), randn(dtype, k, n), randn(dtype, m, n)
    expected = 2 * a.double() @ b.double() + beta * c.double()
    stored = [matrix.T.contiguous() if values[op] == "t" else matrix for matrix, op in ((a, "op_a"), (b, "op_b"))]
    kernel(*stored, c.fill_(torch.nan) if values["beta_zero"] else c, m, n, k, 2, beta)
    assert_near(torch, c, expected, dtype)


@pytest.mark.kiln_family("blas")
def test_blas(kiln_kernel, kiln_instance, torch, randn):
    check_blas(kiln_kernel, kiln_instance.values, torch, randn)


@pytest.fixture
def select(kiln_library, torch):
    def select(family, **values):
        try:
            return getattr(kiln_library, family).select(**values)
        except kiln_library.WrongGpu as error:
            pytest.skip(f"compiled, not run: {error}")

    return select


@pytest.mark.parametrize(("dtype", "op_a", "tile_m"), [("fp64", "t", 16), ("bf16", "n", 128)])
def test_blas_on_demand(select, torch, randn, dtype, op_a, tile_m):
    values = {
        "dtype": dtype,
        "op_a": op_a,
        "op_b": "t",
        "tile_m": tile_m,
        "tile_n": 32,
        "tile_k": 8,
        "beta_zero": False,
    }
    check_blas(select("blas", **values), values, torch, randn)


def test_a_call_is_captured_in_a_cuda_graph(select, torch, randn):
    kernel = select("gemm", dtype="fp16", tile_m=64, tile_n=64)
    a, b, d = randn("fp16", 64, 64), randn("fp16", 64, 64), randn("fp32", 64, 64)
    kernel(a, b, d, 64, 64, 64)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel(a, b, d, 64, 64, 64)
    a.mul_(2)
    graph.replay()
    assert_near(torch, d, a.double() @ b.double().T, "fp32")


def test_a_refusal_raises(select, kiln_library, randn):
    with pytest.raises(kiln_library.LaunchError):
        select("gemm", dtype="fp16", tile_m=64, tile_n=64)(
            randn("fp16", 8, 7), randn("fp16", 8, 7), randn("fp32", 8, 8), 8, 8, 7
        )


def test_a_cxx_program(select, kiln_library, request, tmp_path):
    select("blas", dtype="fp32", op_a="n", op_b="n", tile_m=64, tile_n=64, tile_k=16, beta_zero=True)
    library = kiln_library.library_path
    headers = [f"-I{folder}/include" for folder in (library.parents[1], library.resolve().parents[1])]
    command = [
        "g++",
        request.path.with_name("call_blas.cpp"),
        *headers,
        library,
        f"-Wl,-rpath,{library.parent}",
        re.search(r"/\S*libcuda\.so\S*", Path("/proc/self/maps").read_text())[0],
    ]
    subprocess.run([*command, "-o", tmp_path / "call"], check=True)
    assert subprocess.run([tmp_path / "call"], capture_output=True, text=True).stdout == "0 of 1500 wrong\n"


@pytest.fixture
def operators(kiln_library, select):
    select("gemm", dtype="fp16", tile_m=128, tile_n=128)
    return kiln_library


def test_plain_calls_infer_their_sizes(operators, torch, randn):
    a, b, d = randn("bf16", 77, 200), randn("bf16", 132, 200), randn("fp32", 77, 132)
    operators.gemm(a, b, d)
    assert_near(torch, d, a.double() @ b.double().T, "fp32")
    with pytest.raises(ValueError, match=r"d must have the shape \[m, n\], and has \[7, 132\]: a has m = 77"):
        operators.gemm(a, b, d[:7])
    q, k, v, out = (randn("fp16", 3, 90, 64) for _ in range(4))
    operators.attention(q, k, v, out, scale=0.125, mask="causal")
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    assert_near(torch, out, expected, "fp16")


def test_the_operators_pass_pytorchs_own_check(operators, torch, randn):
    ops = torch.ops.kiln_kernels
    torch.library.opcheck(ops.gemm.default, (randn("fp16", 64, 32), randn("fp16", 48, 32), randn("fp32", 64, 48)))
    torch.library.opcheck(ops.attention.default, (*(randn("fp16", 2, 40, 64) for _ in range(4)), None, 0, 0.125))
    a, b = randn("fp16", 61, 32).requires_grad_(), randn("fp16", 44, 32).requires_grad_()
    torch.library.opcheck(ops.gemm.new, (a, b))
    torch.library.opcheck(ops.attention.new, (*(randn("fp16", 2, 40, 64) for _ in range(3)), None, 0, 0.125))


def test_a_call_without_outputs_returns_them(operators, torch, randn):
    a, b = randn("bf16", 200, 77).T, randn("bf16", 132, 200)
    assert_near(torch, operators.gemm(a, b), a.double() @ b.double().T, "fp32")
    q, k, v = (randn("bf16", 3, 90, 64).requires_grad_() for _ in range(3))
    out = operators.attention(q, k, v, scale=0.125, mask="causal")
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    assert_near(torch, out, expected, "bf16")
    with pytest.raises(operators.NoGradient, match="attention has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("framework", ["cupy", "jax.numpy"])
def test_other_frameworks_get_arrays_of_their_own(operators, framework, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    arrays = pytest.importorskip(framework)
    b = arrays.ones((4096, 4096), "float16")
    if b.__dlpack_device__()[0] != 2:
        pytest.skip(f"{framework} does not use the GPU")
    for value in range(1, 30):
        d = operators.gemm(b * value, b)
        assert (type(d), d.dtype, d.shape) == (type(b), "float32", b.shape)
        assert float(d.min()) == float(d.max()) == value * 4096


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(("m", "n", "k"), [(256, 128, 64), (77, 132, 200), (1, 4, 8)])
def test_the_gradients_of_gemm_are_those_of_matmul(operators, torch, randn, dtype, m, n, k):
    a, b, weights = randn(dtype, m, k).requires_grad_(), randn(dtype, n, k).requires_grad_(), randn(dtype, m, n)
    ours = torch.autograd.grad(operators.gemm(a, b), (a, b), weights.float())
    for other in (torch.matmul(a, b.T), torch.matmul(a.double(), b.double().T)):
        for gradient, expected in zip(ours, torch.autograd.grad(other, (a, b), weights.to(other.dtype)), strict=True):
            assert gradient.dtype == a.dtype
            assert_near(torch, gradient, expected.double(), dtype)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_trains_in_one_graph_as_it_does_with_matmul(operators, torch, randn, mode):
    x, first, second = randn("fp32", 250, 64), randn("fp32", 128, 64) / 8, randn("fp32", 8, 128) / 11
    target = (x @ randn("fp32", 64, 8) / 8).tanh()

    def losses(product, compile):
        weights = [first.clone().requires_grad_(), second.clone().requires_grad_()]
        optimizer = torch.optim.Adam(weights, 0.01)

        @compile
        def loss():
            hidden = product(x.bfloat16(), weights[0].bfloat16()).relu()
            return (product(hidden.bfloat16(), weights[1].bfloat16()) - target).square().mean()

        for _ in range(40):
            optimizer.zero_grad()
            (value := loss()).backward()
            yield value.item()
            optimizer.step()

    ours = list(losses(operators.gemm, torch.compile(fullgraph=True, mode=mode)))
    assert ours[-1] < ours[0] / 10
    assert ours == pytest.approx(
        list(losses(lambda a, b: a.float() @ b.float().T, lambda function: function)), rel=0.05
    )


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_module_gives_the_eager_result_in_one_graph(operators, torch, randn, mode):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(randn("fp16", 96, 64), requires_grad=False)

        def forward(self, x):
            out = torch.empty(x.shape[0], 96, device=x.device)
            operators.gemm(x * 2, self.weight, out)
            return out.relu()

    layer = Layer()
    compiled = torch.compile(layer, fullgraph=True, mode=mode)
    for rows in (32, 32, 32, 32, 80):
        x = randn("fp16", rows, 64)
        assert torch.equal(compiled(x), layer(x))
