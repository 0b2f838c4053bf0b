"""Operators that return their results, and their gradients. The launchers are host code, on a stand-in driver."""

import json
import textwrap

import pytest

from support.trainable import FILES


@pytest.fixture(scope="module")
def built(new_project):
    project = new_project().create(families=False).write(FILES)
    project.scons("arch=sm_90")
    return project


def run_checks(use_package, project, *names):
    pytest.importorskip("torch")
    calls = "".join(f"checks.{name}()\n" for name in names)
    use_package(project, "90", f"import torch\nfrom support import training_checks as checks\n{calls}")


def test_outputs_are_allocated_in_the_callers_framework_on_its_device(built, use_package):
    code = """
        from support.fake_tensor import OfArrayApi
        x = OfArrayApi(numpy.array([5.0, 2, -1, 4, 7, 7]), device=1)
        out, counts = tiny.pairs(x)
        assert (type(out), out.device, counts.dtype) == (OfArrayApi, 1, "int32")
        assert (out.array.tolist(), counts.array.tolist()) == ([[7, 3], [3, -5], [14, 0]], [3, 1])
        assert tiny.clamp(OfArrayApi(numpy.array([-1e300, 1e300]))).array.tolist() == [-1e300, 1e300]
        for call, error, says in [
            (lambda: tiny.pairs(OfArrayApi(numpy.zeros(5))), ValueError, "no whole size gives 5"),
            (lambda: tiny.gemm(x, x), ValueError, "a must have the shape"),
            (lambda: tiny.pairs(OfArrayApi(numpy.zeros(()))), ValueError, "too few dimensions"),
            (lambda: tiny.gemm.new(x, 1), TypeError, "b must be a tensor"),
            (lambda: tiny.add_to(x), TypeError, "cannot allocate its results, since the launcher reads total too"),
            (lambda: tiny.add_to.new(x, x), TypeError, "must be given the tensors that it writes"),
        ]:
            with pytest.raises(error, match=says):
                call()
    """
    use_package(built, "90,90", textwrap.dedent(code))
    record = json.loads((built.root / "build/python/tiny/kernels/record.json").read_text())
    assert [argument["default"] for argument in record["families"]["clamp"]["operator"][2:4]] == ["-inf", "inf"]


def test_pytorch_gets_results_and_gradients(built, use_package):
    names = "both_forms_give_the_same", "gradients_are_those_of_finite_differences"
    more = "a_gradient_is_never_dropped_in_silence", "a_write_is_noticed_and_keeps_no_old_history"
    more += "lazy_bits_count", "no_transform_gives_the_launcher_a_wrapper"
    run_checks(use_package, built, *names, *more, "the_package_can_be_imported_again")


@pytest.mark.slow
def test_pytorch_checks_and_compiles_them(built, use_package):
    names = "pytorchs_own_check_passes", "defaults_that_a_schema_cannot_write_still_apply"
    more = "a_compiled_model_trains_in_one_graph", "a_compiled_model_without_a_gradient_still_infers"
    run_checks(use_package, built, *names, *more)


@pytest.mark.slow
def test_the_stubs_know_both_forms(built):
    pytest.importorskip("mypy")
    code = """
        import numpy, tiny
        x = numpy.zeros(4)
        reveal_type(tiny.scale(x, x))
        reveal_type(tiny.pairs(x))
        reveal_type(tiny.pairs.new(x))
    """
    settings = "[mypy]\nstrict = 1\ndisable_error_code = func-returns-value\nmypy_path = build/python\n"
    settings += "[mypy-torch.*,tvm_ffi.*]\nfollow_imports = skip\nfollow_imports_for_stubs = 1\n"
    said = built.write({"mypy.ini": settings}).python("-m", "mypy", "-c", textwrap.dedent(code))
    assert [line.split('"')[1] for line in said.splitlines()[:3]] == ["None", "tuple[Any, Any]", "tuple[Any, Any]"]


def test_tuning_passes_an_infinite_default_on(empty, fake_gpus):
    reference = "def reference(x, low, high, **rest):\n    assert high == float('inf')\n    return x.clip(low, high)\n"
    manifest = FILES["kernels/clamp/kernel.toml"] + 'operator.reference = "right.py"'
    files = {"kernels/clamp/kernel.toml": manifest, "kernels/clamp/right.py": reference, "s.csv": "n,low\n4,0\n8,-inf"}
    empty.create(families=False).write({"kernels/all.h": FILES["kernels/all.h"], **files})
    assert "kept 1 of 1 candidate for 2 shapes" in empty.kiln("tune", "shapes=s.csv", **fake_gpus("90"))
    assert "2 of them timed before" in empty.kiln("tune", "shapes=s.csv", **fake_gpus("90"))
