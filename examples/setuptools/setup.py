"""A setuptools extension that links one architecture's kernels statically."""

import subprocess
import sys

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildKernelsFirst(build_ext):
    def run(self):
        subprocess.run([sys.executable, "-m", "SCons", "arch=sm_90a", "static"], check=True)
        super().run()


extension = Extension(
    "squares",
    ["module.cpp"],
    include_dirs=["build/include"],
    extra_objects=["build/lib/libsquares_sm_90a.a", "build/lib/libcudart_static.a"],
    depends=["build/lib/libsquares_sm_90a.a"],
)
setup(packages=[], ext_modules=[extension], cmdclass={"build_ext": BuildKernelsFirst})
