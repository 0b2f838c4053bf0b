"""The benchmarks' peers build what kernelkiln builds. Nothing is timed here."""

from benchmarks.compare import same_sass
from benchmarks.contenders import CMake, Kiln
from benchmarks.workloads import Workload
from support.foreign import cuda_files
from support.projects import REPOSITORY, manifest


def test_a_sample_of_unity_batches_has_our_kernels(project, cuobjdump, needs, monkeypatch):
    needs("cmake", "ninja")
    monkeypatch.setenv("PATH", project.environ["PATH"])
    workload = Workload(project.write({"kernels/fill/kernel.toml": manifest(range(6))}).root)
    ours, peer = Kiln(workload), CMake(workload, batch=3, sample=1)
    ours.build()
    peer.build()
    assert (peer.timed, peer.total) == (3, 6)
    assert same_sass(cuobjdump.sass(peer.library), cuobjdump.sass(ours.library)) == "3 of 3 kernels"


def test_a_trees_own_build_is_compared_with_a_sample_of_its_files(empty, cuobjdump, needs):
    needs("nvcc", "ninja")
    edges = "".join(f"build k{n}.o: cu src/k{n}.cu\n" for n in (1, 2))
    empty.write({**cuda_files(2), "build.ninja": f"rule cu\n  command = nvcc -arch=sm_80 -c $in -o $out\n{edges}"})
    output = empty.python(
        "-m", "benchmarks", "own", "--tree", ".", "--sample", "1", "--", "ninja", PYTHONPATH=str(REPOSITORY)
    )
    assert "Ninja, 1 of 2 CUDA files" in output and "0 differences in 1 kernel and 1 strong symbol" in output
