"""The benchmarks' peers build what kernelkiln builds. Nothing is timed here."""

from benchmarks.compare import same_sass
from benchmarks.contenders import CMake, Kiln
from benchmarks.workloads import Workload
from support.projects import manifest


def test_a_sample_of_unity_batches_has_our_kernels(project, cuobjdump, needs, monkeypatch):
    needs("cmake", "ninja")
    monkeypatch.setenv("PATH", project.environ["PATH"])
    workload = Workload(project.write({"kernels/fill/kernel.toml": manifest(range(6))}).root)
    ours, peer = Kiln(workload), CMake(workload, batch=3, sample=1)
    ours.build()
    peer.build()
    assert (peer.timed, peer.total) == (3, 6)
    assert same_sass(cuobjdump.sass(peer.library), cuobjdump.sass(ours.library)) == "3 of 3 kernels"
