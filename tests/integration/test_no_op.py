"""A build with nothing to do is quiet, and its short cuts miss no change."""

import os

START = "import kernelkiln\nenv = Environment(tools=[kernelkiln.generate])\n"


def ours(output):
    return [line for line in output.splitlines() if line.startswith("kernelkiln:")]


def test_a_no_op_says_one_line_and_still_sees_every_change(fake):
    del fake.environ["KERNELKILN_CACHE"]
    fake.scons("cache=off", "fuse=off")
    assert ours(fake.scons("cache=off", "fuse=off")) == ["kernelkiln: 4 instances: 4 up to date, nothing to compile"]
    assert (fake.root / "build/kiln/state/receipts/sm_80.json").exists()
    objects = fake.root / "build/obj/sm_80"
    # Writing into a file leaves its folder's time stamps alone.
    with (objects / "fill_1.o").open("ab") as stream:
        stream.write(b"\0")
    assert fake.scons("cache=off", "fuse=off").compiled == 1
    os.remove(objects / "fill_2.json")
    assert fake.scons("cache=off", "fuse=off").compiled == 1


def test_a_variable_of_run_is_named_once(fake):
    (line,) = [line for line in ours(fake.scons("lazy=1")) if "lazy=" in line]
    assert line.endswith("it is for `kernelkiln run`. Here, use precompile in a manifest, or usage=")


def test_an_sconstruct_can_name_an_instance(fake):
    fake.write({"SConstruct": START + 'env.KernelLibrary()\nDefault("fill_2@sm_80")\n'})
    assert fake.scons().compiled == 4
