import pytest


@pytest.fixture
def torch(kiln_library):
    module = pytest.importorskip("torch", reason="the references need PyTorch")
    if not module.cuda.is_available():
        pytest.skip("compiled, not run: PyTorch sees no GPU")
    module.manual_seed(0)
    return module


@pytest.fixture
def randn(torch):
    types = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
    return lambda dtype, *shape: torch.randn(*shape, device="cuda").to(types[dtype])
