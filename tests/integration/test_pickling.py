"""Copying and pickling a model that holds kernels. The launchers are host code, on a stand-in driver."""

import pytest

from support.projects import REPOSITORY

FILES = {
    "kernels/add.h": """
        #pragma once
        template <int Amount> int add(const double* x, double* y, int n) {
          for (int i = 0; i < n; ++i) y[i] = x[i] + Amount;
          return 0;
        }
    """,
    # Python calls this family `lambda_`, since `lambda` is a keyword.
    "kernels/lambda/kernel.toml": """
        headers = ["../add.h"]
        params = ["const double* x", "double* y", "int n"]
        call = "add<{{ amount }}>"
        axes.amount = [2]
    """,
    "kernels/add/kernel.toml": """
        headers = ["../add.h"]
        params = ["const double* x", "double* y", "int n"]
        call = "add<1>"
        operator.tensors.x = { shape = ["n"] }
        operator.tensors.y = { shape = ["n"], written = true }
    """,
    "held.py": """
        import numpy
        from support.fake_tensor import OnGpu

        def all_kinds(package):
            return [package.add, package.lambda_, package.lambda_.select(amount=2), package.add.new, package.instances]

        def use(held):
            operator, family, kernel, _, instances = held
            x, ys = OnGpu(numpy.zeros(1)), numpy.zeros((3, 1))
            operator(x, OnGpu(ys[0]))
            family.select(amount=2)(x, OnGpu(ys[1]), 1)
            kernel(x, OnGpu(ys[2]), 1)
            assert (ys.ravel().tolist(), kernel.arch, len(instances())) == ([1, 2, 2], "sm_90", 2)

        def use_in_a_spawned_process(held):
            import multiprocessing
            child = multiprocessing.get_context("spawn").Process(target=use, args=(held,))
            child.start()
            child.join()
            assert child.exitcode == 0
    """,
}


@pytest.fixture(scope="module")
def built(new_project):
    project = new_project().create(families=False).write(FILES)
    project.scons("arch=sm_90")
    return project


@pytest.fixture
def script(built, fake_gpus):
    def script(code, gpus="90", path="build/python"):
        built.write({"script.py": code})
        environ = {"PYTHONPATH": f"{path}:{REPOSITORY / 'tests'}", **fake_gpus(gpus)}
        return built.python("-c", "exec(open('script.py').read())", **environ)

    return script


def test_families_operators_and_kernels_are_copied_and_pickled_as_functions_are(script):
    script("""
        import sys
        sys.modules["torch"] = None
        import copy, pickle, tiny
        from held import all_kinds, use

        unused = pickle.dumps([tiny.add, tiny.lambda_])
        held = all_kinds(tiny)
        for _ in ("before a call", "after one"):
            assert all(copy.copy(each) is each is copy.deepcopy(each) for each in held[:3])
            for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
                assert pickle.loads(pickle.dumps(held, protocol))[:2] == [tiny.add, tiny.lambda_]
            use(copy.deepcopy(held))
        assert pickle.dumps([tiny.add, tiny.lambda_]) == unused
        open("held.pickle", "wb").write(pickle.dumps(held))
    """)
    load = "import sys\nsys.modules['torch'] = None\nimport pickle\nheld = pickle.load(open('held.pickle', 'rb'))\n"
    script(load + "from held import use\nuse(held)")
    assert script(load + "print(held[2])", gpus="") == "<kernel lambda_2(x, y, n)>\n"


def test_a_whole_model_is_saved_loaded_and_sent_to_a_spawned_process(script):
    pytest.importorskip("torch")
    script("""
        import copy, pickle, pytest, tiny, torch
        from held import all_kinds, use, use_in_a_spawned_process

        model = torch.nn.Linear(2, 2)
        model.held = all_kinds(tiny)
        use(model.held)
        torch.save(copy.deepcopy(model), "model.pt")
        use_in_a_spawned_process(torch.load("model.pt", weights_only=False).held)

        model.held = model.held[:3]
        torch.save(model, "model.pt")
        with pytest.raises(pickle.UnpicklingError, match="tiny.kernels.add"):
            with torch.serialization.safe_globals([torch.nn.Linear]):
                torch.load("model.pt")
        with torch.serialization.safe_globals([torch.nn.Linear, tiny.add, tiny.lambda_, tiny.Kernel]):
            use([*torch.load("model.pt").held, None, tiny.instances])
    """)
