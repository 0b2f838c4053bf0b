"""The code that this repository's manifests generate."""

import pytest

from kernelkiln.frontends.manifest.project import load_project
from support.projects import REPOSITORY


@pytest.fixture
def instances(expanded):
    return lambda arch, cuda="13.0": {i.name: i for i in expanded(load_project(REPOSITORY), arch, cuda).instances}


MASK_CODE = {
    "own - p.span + 1": {"sliding"},
    "/ p.span * p.span": {"chunked"},
    "p.span > 0": {"sliding", "chunked"},
    "p.allowed[": {"custom"},
    "p.allowed != nullptr": {"custom"},
    "min(own, p.keys - 1)": {"causal", "sliding", "chunked"},
    "return p.keys - 1": {"none", "custom"},
}


@pytest.mark.parametrize("mask", ["none", "causal", "custom", "sliding", "chunked"])
def test_attention_masks(instances, mask):
    body = instances("8.0")[f"attention_bf16_128_{mask}"].body
    assert {code for code in MASK_CODE if code in body} == {code for code, masks in MASK_CODE.items() if mask in masks}
    assert "using Element = __nv_bfloat16;" in body
    assert "kHead = 128;" in body


@pytest.mark.parametrize(
    ("arch", "traits"),
    [("8.0", (4, 64, 2)), ("8.6", (4, 32, 1)), ("9.0a", (8, 64, 2)), ("10.0a", (8, 64, 2)), ("12.0", (4, 32, 1))],
)
def test_attention_traits(instances, arch, traits):
    body = instances(arch)["attention_fp16_64_none"].body
    assert all(
        f"{name} = {value};" in body for name, value in zip(("kWarps", "kTileKeys", "kStages"), traits, strict=True)
    )


def test_attention_needs_a_newer_toolkit_on_newer_gpus(instances):
    assert "attention_fp16_64_none" in instances("8.0", "11.8")
    assert "attention_fp16_64_none" not in instances("9.0", "11.8")


def test_blas_precompiles_a_small_part(instances):
    blas = [instance for name, instance in instances("8.0").items() if name.startswith("blas_")]
    assert len(blas) > 1000
    assert sum(instance.precompiled for instance in blas) == 16


@pytest.mark.parametrize(("arch", "hardware"), [("9.0a", False), ("10.0", False), ("10.0a", True), ("12.0f", True)])
def test_fp4_uses_the_instruction_where_it_exists(instances, arch, hardware):
    assert ("KILN_HARDWARE_FP4" in dict(instances(arch)["fp4_fp32_16"].variant.options.defines)) == hardware
