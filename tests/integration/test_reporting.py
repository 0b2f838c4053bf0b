import json
import os
import re

from support.projects import manifest

SPILLING = """
    template <int N> __global__ void __launch_bounds__(1024, 2) fill_kernel(float* p) {
      float v[N];
      for (int i = 0; i < N; ++i) v[i] = p[i * 33];
      __syncthreads();
      for (int i = 0; i < N; ++i) p[i] = v[i] * v[N - 1 - i];
    }
    template <int N> int fill(int* out) { fill_kernel<N><<<1, 1>>>((float*)out); return 0; }
"""


def test_the_report_tells_fused_instances_apart(project, needs):
    project.write({"kernels/fill/fill.cuh": SPILLING, "kernels/fill/kernel.toml": manifest([2, 64])}).scons(
        "fuse=2", "-j1"
    )
    report = project.json("report")
    large, small = report["instances"]
    assert (large["name"], large["kernels"], small["spill_bytes"]) == ("fill_64", 1, 0)
    assert all(large[key] > small[key] for key in ("spill_bytes", "registers", "code_bytes"))
    assert report["limit"] == "cores"
    events = json.loads((project.root / "build/report.trace.json").read_text())["traceEvents"]
    assert [event["args"]["members"] for event in events if event["ph"] == "X"] == [["fill_2", "fill_64"]]

    page = project.root / "build/report.html"
    assert not re.search(r"https?:|src=", page.read_text())
    needs("chromium")
    click = "<script>const h = document.querySelectorAll('#instances th')[6]; h.click(); h.click()</script>"
    page.write_text(page.read_text() + click)
    options = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        f"--user-data-dir={project.root / 'browser'}",
    ]
    shown = project.run("chromium", *options, *["--no-sandbox"] * (os.getuid() == 0), "--dump-dom", page.as_uri())
    assert re.findall(r">(fill_\d+)</td>", shown.partition('id="instances"')[2])[:2] == ["fill_2", "fill_64"]


def test_the_report_finds_each_instances_kernels_whatever_their_linkage(project):
    header = """
        template <int N> static __global__ void fixed(int* p) { *p = N; }
        namespace { template <int N> __global__ void unnamed(int* p) { *p = N; } }
        namespace L1::inner {
          template <int N> __global__ void nested(int* p) { *p = N; }
          template <int N> static __global__ void nested_fixed(int* p) { *p = N; }
        }
        template <int N> int fill(int* out) {
          fixed<N><<<1, 1>>>(out);
          unnamed<N><<<1, 1>>>(out);
          L1::inner::nested<N><<<1, 1>>>(out);
          if constexpr (N > 1) L1::inner::nested_fixed<N><<<1, 1>>>(out);
          return 0;
        }
    """
    project.write({"kernels/fill/fill.cuh": header, "kernels/fill/kernel.toml": manifest([1, 2])})
    project.scons("fuse=2", "-j1")
    rows = project.json("report")["instances"]
    assert [(row["name"], row["kernels"]) for row in rows] == [
        ("fill_1", 3),
        ("fill_2", 4),
    ]


def test_the_report_names_memory_as_the_limit_and_keeps_text_as_text(fake):
    fake.behave(seconds=0.6, fixed_mib=200).scons("fuse=off", "-j4", "memory=300M")
    fake.edit("build/kiln/state/journal.json", '"name":"fill_1', '"name":"</script><script>fill_1')
    assert "Memory limited this build" in fake.kiln("report")
    assert "<script>fill_1" not in (fake.root / "build/report.html").read_text()
