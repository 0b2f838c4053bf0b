"""Operators and tuning, on a stand-in driver. The launchers are host code, and advance the driver's clock."""

import json
import math
import random
import shutil
import textwrap

import pytest

MANIFEST, TABLE = "kernels/scale/kernel.toml", "kernels/scale/tuned/fake-90.toml"
FILES = {
    "kernels/scale/scale.h": """
        #include <dlfcn.h>
        #include <unistd.h>
        #include <cstdlib>
        // A tile pays for the rows that it pads, and for each step. Tile 5 is wrong, 6 hangs, and 7 crashes.
        template <class T, int Tile, bool Negate>
        int scale(const T* x, T* y, const int* bias, int rows, int columns, long stride, double factor, cudaStream_t) {
          if (Tile == 64 && columns % 2) return 9;
          if (columns == 13) return 4;
          if (Tile == 6) sleep(100);
          if (Tile == 7) abort();
          for (int r = 0; r < rows; ++r)
            for (int c = 0; c < columns; ++c)
              y[r * columns + c] = x[r * stride + c] * (Negate ? -factor : factor) + (bias ? bias[c] : 0) + (Tile == 5);
          auto clock = (double*)dlsym(dlopen("libcuda.so.1", RTLD_NOW), "fake_microseconds");
          *clock += Tile == 5 ? 1 : (rows + Tile - 1) / Tile * (Tile + 4.0);
          return 0;
        }
    """,
    MANIFEST: """
        headers = ["scale.h"]
        params = ["const void* x", "void* y", "const int* bias", "int rows", "int columns", "long stride",
                  "double factor", "cudaStream_t stream"]
        call = "run"
        template = "run.jinja"
        [axes]
        dtype = { fp32 = "float", fp64 = "double" }
        sign = ["plus", "minus"]
        tile = [8, 1, 2, 64, 5, 6, 7]
        [[exclude]]
        when = "tile in (5, 6, 7) and (dtype == 'fp64' or sign == 'minus')"
        [operator]
        tune = ["tile"]
        defaults = { tile = 2, sign = "plus", factor = 2 }
        [operator.tensors]
        x = { shape = ["rows", "columns"], strides = ["stride", 1], dtype = "dtype" }
        y = { shape = ["rows", "columns"], dtype = "dtype", written = true }
        bias = { shape = ["columns"], optional = true }
    """,
    "kernels/scale/run.jinja": """
        inline int run(const void* x, void* y, const int* b, int r, int c, long s, double f, cudaStream_t stream) {
          using T = {{ dtype }};
          return scale<T, {{ tile }}, {{ sign == "minus" }}>((const T*)x, (T*)y, b, r, c, s, f, stream);
        }
    """,
    "shapes.txt": "".join(f"dtype=fp32 rows={rows} columns=4\n" for rows in (1, 8, 64, 640)),
}
PRELUDE = """
def call(x, *arguments, **named):
    y = numpy.zeros(x.shape, x.dtype)
    tiny.scale(OnGpu(x), OnGpu(y), *arguments, **named)
    return y

def tile_for(rows, columns=4, dtype="float32"):
    assert (call(numpy.ones((rows, columns), dtype)) == 2).all()
    return int(tiny.scale.last_instance.rpartition("_")[2])
"""


@pytest.fixture(scope="module")
def untuned(new_project):
    project = new_project().create(families=False).write(FILES)
    project.scons("arch=sm_90")
    return project


@pytest.fixture(scope="module")
def tuned(new_project, fake_gpus):
    project = new_project().create(families=False).write(FILES)
    project.said = project.kiln("tune", "shapes=shapes.txt", "patience=3", **fake_gpus("90"))
    project.scons("arch=sm_90")
    return project


@pytest.fixture
def script(use_package):
    def script(project, code, gpus="90", **environ):
        return use_package(project, gpus, PRELUDE + textwrap.dedent(code), **environ)

    return script


def test_a_plain_call_infers_sizes_strides_and_axes_and_says_what_is_wrong(untuned, script):
    code = """
        x = numpy.arange(40.0).reshape(4, 10)[:, 2:5]
        bias = numpy.arange(3, dtype="int32")
        assert (call(x, OnGpu(bias), 3, sign="minus") == x * -3 + bias).all()
        assert tiny.scale.last_instance == "scale_fp64_minus_2"
        assert tile_for(100) == 2
        y = OnGpu(numpy.zeros((4, 3)))
        for arguments, error, message in [
            ((OnGpu(x[:2]), y), ValueError, r"y must have the shape .rows, columns., and has .4, 3.: x has rows = 2"),
            ((OnGpu(x[0]), y), ValueError, "the number of dimensions differs"),
            ((OnGpu(x.astype("float32")), y), TypeError, "y has elements of type float64, but x has dtype = fp32"),
            ((OnGpu(x.astype("int32")), y), TypeError, "dtype is one of fp32, fp64"),
            ((OnGpu(numpy.zeros((3, 4)).T), y), ValueError, "strides that the kernel cannot take: 4 must be 1"),
            ((y, OnGpu(x)), ValueError, "y is not contiguous"),
            ((y, y, OnGpu(numpy.zeros(3))), TypeError, "bias has elements of type float64, but the manifest has int32"),
            ((y, None, None, 1, "plus"), TypeError, "y must be a tensor"),
            ((), TypeError, "x, y must be given; to have y returned, give x, bias, factor, sign"),
            ((y,), TypeError, "cannot allocate a OnGpu; pass y too"),
            ((y, y, None, 1, "odd"), ValueError, "has no sign 'odd'"),
        ]:
            with pytest.raises(error, match=message):
                tiny.scale(*arguments)
        with pytest.raises(tiny.LaunchError, match=r"no instance of scale serves .*columns=13.*status 4"):
            tile_for(1, 13, "float64")
    """
    script(untuned, code)
    script(untuned, "with pytest.raises(tiny.WrongGpu): tile_for(1)", gpus="80")
    script(untuned, "with pytest.raises(tiny.NoGpu): tile_for(1)", gpus="")


def test_tuning_drops_bad_candidates_keeps_the_winners_and_resumes(tuned, fake_gpus):
    for tile, reason in ((5, "is wrong"), (6, "hangs"), (7, "crashes: Aborted")):
        assert (
            f"dropped scale_fp32_plus_{tile}: on dtype=fp32 sign=plus rows=1 columns=4 factor=2 it {reason}"
            in tuned.said
        )
    record = json.loads((tuned.root / "build/python/tiny/kernels/record.json").read_text())
    built = {name.removeprefix("scale_") for library in record["libraries"] for name in library["instances"]}
    assert built == {"fp32_plus_1", "fp32_plus_8", "fp32_plus_64", "fp32_minus_2", "fp64_plus_2", "fp64_minus_2"}
    table = (tuned.root / TABLE).read_text()
    assert "rows = 640, columns = 4 }, use = { tile = 64 }, microseconds = 680.0 }" in table
    again = tuned.kiln("tune", "shapes=shapes.txt", "patience=3", **fake_gpus("90"))
    assert "4 of them timed before" in again
    assert (tuned.root / TABLE).read_text() == table
    tuned.kiln("report")
    page = (tuned.root / "build/report.html").read_text()
    assert (page.count('class="number chosen"'), page.count("Dropped scale_")) == (4, 3)


def test_a_shape_goes_to_the_nearest_winner_that_takes_it(tuned, script):
    chance = random.Random(5)
    winners = {1: 1, 8: 8, 64: 64, 640: 64}
    cases = {}
    for _ in range(300):
        rows, columns = round(2 ** chance.uniform(0, 11)), chance.choice([1, 2, 3, 4, 6])
        taking = [tuned_rows for tuned_rows, tile in winners.items() if tile != 64 or columns % 2 == 0]
        cases[rows, columns] = winners[min(taking, key=lambda tuned_rows: abs(math.log(rows / tuned_rows)))]
    script(tuned, f"for _ in range(2): assert {{shape: tile_for(*shape) for shape in {cases}}} == {cases}")


def test_c_gets_the_same_choice(tuned, fake_gpus):
    program = """
        #include <stdio.h>
        #include <tiny/tiny.h>
        int main(void) {
          static float x[60 * 13] = {3}, y[60 * 13];
          int status = tiny_call_scale("fp32", "plus", x, y, NULL, 60, 4, 4, 2.0, NULL);
          printf("%d %s %g ", status, tiny_last_instance(), (double)y[0]);
          printf("%d ", tiny_call_scale("fp32", "plus", x, y, NULL, 60, 13, 13, 2.0, NULL) == TINY_REFUSED);
          printf("%d", tiny_call_scale("fp8", "plus", x, y, NULL, 60, 4, 4, 2.0, NULL) == TINY_UNKNOWN);
        }
    """
    header = next((tuned.root / "build/include").rglob("tiny.h")).relative_to(tuned.root / "build/include")
    tuned.write({"main.c": program.replace("tiny/tiny.h", str(header))})
    strict = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror"]
    tuned.run(
        "gcc", *strict, "main.c", "-Ibuild/include", "-Lbuild/lib", "-ltiny", "-Wl,-rpath,build/lib", "-o", "main"
    )
    assert tuned.run("./main", **fake_gpus("90")) == "0 scale_fp32_plus_64 6 1 1"


def test_logged_shapes_are_tuned_against_a_reference_and_the_log_still_selects(untuned, script, empty, fake_gpus):
    log = empty.root / "usage.jsonl"
    environ = {"KERNELKILN_USAGE_LOG": str(log), "KERNELKILN_USAGE_SHAPES": "1"}
    script(untuned, "for rows in (1, 1, 64): tile_for(rows, 3, 'float64')", **environ)
    assert len(log.read_text().splitlines()) == 3
    manifest = FILES[MANIFEST].replace("[operator]", '[operator]\nreference = "right.py"')
    reference = "def reference(x, bias, factor, **rest):\n    return x * factor + bias %s\n"
    empty.create(families=False).write(FILES | {MANIFEST: manifest, "kernels/scale/right.py": reference % "+ 1"})
    assert "no candidate of scale gave a right result" in empty.kiln(
        "tune", f"shapes={log}", fails=True, **fake_gpus("90")
    )
    said = empty.write({"kernels/scale/right.py": reference % ""}).kiln("tune", f"shapes={log}", **fake_gpus("90"))
    assert "scale_fp64_plus_64 refused" in said
    assert "kept 2 of 3 candidates for 2 shapes" in said
    assert "1 instance" in empty.kiln("plan", f"usage={log}")


def test_a_table_that_the_manifest_has_outgrown_gets_a_note(tuned, empty):
    empty.create(families=False).write(FILES | {MANIFEST: FILES[MANIFEST].replace("2, 64,", "2,")})
    shutil.copytree((tuned.root / TABLE).parent, (empty.root / TABLE).parent)
    assert "2 of its rows no longer fit the manifest" in empty.kiln("plan", "arch=sm_90")
    empty.write({TABLE: "format = 2\n"})
    assert "upgrade kernelkiln" in empty.kiln("plan", "arch=sm_90", fails=True)


def test_a_plain_call_takes_other_tensors_where_pytorch_is_installed(untuned, script):
    pytest.importorskip("torch")
    assert script(untuned, "import torch\nprint(tile_for(100), torch.ops.tiny.scale)").endswith("2 tiny.scale\n")


def test_pytorch_traces_the_call_as_one_operator(untuned, script):
    pytest.importorskip("torch")
    code = """
        import torch
        graphs = []
        def step(x):
            y = torch.empty_like(x)
            tiny.scale(x + 1, y, sign="minus")
            return y * 2
        compiled = torch.compile(step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        assert compiled(torch.ones(3, 4, device="meta")).shape == (3, 4)
        assert "torch.ops.tiny.scale" in graphs[0].code
        print(torch.ops.tiny.scale.default._schema)
    """
    assert "Tensor(a1!) y, Tensor? bias=None, float factor=2" in script(untuned, code)


def test_names_that_pytorch_cannot_take_still_compile(empty, script):
    pytest.importorskip("torch")
    manifest = """
        headers = ["names.h"]
        params = ["const float* in", "float* from", "int count", "float lambda", "float lambda_", "int ctx"]
        call = "names<{{ mode }}>"
        [axes]
        mode = [1, 2]
        [operator.tensors]
        in = { shape = ["count"] }
        from = { shape = ["count"], written = true }
    """
    header = "template <int Mode> int names(const float*, float*, int, float, float, int) { return 0; }"
    empty.create(families=False).write({"kernels/pass/kernel.toml": manifest, "kernels/pass/names.h": header})
    empty.scons("arch=sm_90")
    code = """
        import torch
        def step(x):
            y = torch.empty_like(x)
            tiny.pass_(x + 1, y, 1.0, 2.0, ctx=3, mode=2)
            return y * 2
        assert torch.compile(step, fullgraph=True, backend="aot_eager")(torch.ones(3, device="meta")).shape == (3,)
        print([argument.name for argument in torch.ops.tiny.pass_.default._schema.arguments])
    """
    assert "['in_', 'from_', 'lambda__', 'lambda_', 'ctx_', 'mode_']" in script(empty, code)


@pytest.mark.slow
def test_a_package_and_a_table_of_the_second_release_work_unchanged(empty, released, script, fake_gpus, tmp_path):
    old = released("0821fc3")
    project = empty.create(families=False).write(FILES | {MANIFEST: FILES[MANIFEST].replace(", 5, 6, 7]", "]")})
    project.kiln("tune", "shapes=shapes.txt", **fake_gpus("90"), **old)
    project.scons("arch=sm_90", ".", "wheel", **old)
    table, (wheel,) = (project.root / TABLE).read_bytes(), project.root.glob("dist/*.whl")
    assert project.json("audit", wheel)["passed"]
    shutil.unpack_archive(wheel, tmp_path / "python", "zip")
    choices = "print([tile_for(rows) for rows in (1, 8, 64, 640)], sum(bool(each.built) for each in tiny.instances()))"
    assert script(project, choices) == script(project, choices, build=tmp_path) == "[1, 8, 64, 64] 6\n"
    # The old package has today's kernelkiln compile what the table left out.
    on_demand = "print(tiny.scale.select(dtype='fp32', sign='plus', tile=2).arch)"
    assert script(project, on_demand, build=tmp_path) == "sm_90\n"
    project.scons("arch=sm_90")
    assert script(project, choices + "\ntiny.scale.new") == "[1, 8, 64, 64] 6\n"
    assert (project.root / TABLE).read_bytes() == table


def test_inputs_reach_the_launcher_in_the_order_that_the_reference_sees(empty, fake_gpus):
    manifest = """
        headers = ["widen.h"]
        params = ["const void* turned", "const void* repeated", "float* y", "int m", "int n"]
        call = "widen"
        operator.reference = "right.py"
        operator.tensors.turned = { shape = ["m", "n"], dtype = "bf16" }
        operator.tensors.repeated = { shape = ["m", "n"], dtype = "bf16" }
        operator.tensors.y = { shape = ["m", "n"], written = true }
    """
    header = """
        inline float wide(const void* from, int i) {
          union { unsigned bits; float value; } both = {unsigned(((const unsigned short*)from)[i]) << 16};
          return both.value;
        }
        inline int widen(const void* turned, const void* repeated, float* y, int m, int n) {
          for (int i = 0; i < m * n; ++i) y[i] = wide(turned, i) + 100 * wide(repeated, i);
          return 0;
        }
    """
    hooks = """
        import numpy
        def inputs(m, n):
            return {"turned": numpy.arange(m * n).reshape(n, m).T, "repeated": numpy.arange(n)}
        def reference(turned, repeated, **rest):
            return turned + 100 * repeated
    """
    files = {"kernel.toml": manifest, "widen.h": header, "right.py": hooks, "shapes": "m=3 n=5"}
    empty.create(families=False).write({f"kernels/k/{name}": text for name, text in files.items()})
    assert "kept 1 of 1" in empty.kiln("tune", "shapes=kernels/k/shapes", **fake_gpus("90"))
