"""`python -m benchmarks NAME [OPTION ...] [-- COMMAND]`. docs/benchmarks.md has the names."""

import argparse
import sys
from pathlib import Path

from benchmarks import (
    advice,
    caches,
    compare,
    everyday,
    farm,
    farm_simulation,
    launch,
    lazy_launch,
    overhead,
    own_build,
    plot,
    scale,
    service,
    shards,
    simulation,
    trees,
    tuning,
    unit,
)
from benchmarks.workloads import WORKLOADS

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Parts of one run go into one results file.")
parser.add_argument(
    "workload",
    nargs="?",
    default="gemm24",
    choices=[
        *(*WORKLOADS, *trees.TREES, *caches.WORKLOADS),
        *("own", "advice", "shards", "scale", "service", "overhead", "unit", "simulate", "tuning", "launch", "plot"),
        *("lazy-launch", "farm", "simulate-farm", "everyday"),
    ],
)
parser.add_argument("--contenders", nargs="+", default=[compare.OURS, "ninja"], choices=compare.CONTENDERS)
parser.add_argument("--scenarios", nargs="+", default=["cold"], choices=compare.SCENARIOS)
parser.add_argument(
    "--sample", type=int, default=0, metavar="N", help="time only N of a peer's files; use whole waves of -j"
)
parser.add_argument("--no-sass", action="store_true", help="do not compare the peers' SASS with ours")
parser.add_argument("--memory", default="16G", help="the cap of the tight scenario")
parser.add_argument("--results", type=Path, default=Path("build/benchmarks.json"))
parser.add_argument("--tree", type=Path, help="the unpacked sdist, for a workload from another project")
parser.add_argument("--files", type=int, default=8, help="for a real tree: how many of its files to build")
parser.add_argument(
    "--cores", type=int, default=0, help="for a real tree: the cores of each contender, or of a farm's client"
)
parser.add_argument(
    "--inside", default="", help="for own, everyday and shards: the folder within the tree in which its command runs"
)
parser.add_argument(
    "--rounds", type=int, default=3, help="for advice, overhead and everyday: how often each build is timed"
)
parser.add_argument("--fails", action="store_true", help="for everyday: the build ends in an error")
parser.add_argument(
    "--variables",
    nargs="+",
    default=[],
    help="for own, everyday and advice: those of `kernelkiln run`, such as arch=sm_90",
)
parser.add_argument("--builds", nargs="+", default=farm.BUILDS, choices=farm.BUILDS, help="for farm: which to time")
parser.add_argument("--journal", type=Path, help="for simulate-farm: write the steps of this build to --results")
parser.add_argument("--shards", type=int, default=4, help="for shards: how many")
parser.add_argument("--plain", action="store_true", help="for shards: build plainly beside them, and compare wheels")
parser.add_argument("--remote", help="for shards: the remote store; by default a folder")
parser.add_argument("--keep", type=Path, help="for own, farm and shards: a new folder for the builds, which then stay")
parser.add_argument(
    "--build", type=Path, default=Path("build"), help="for launch: a build of this repository's kernels"
)
end_of_options = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
options = parser.parse_args(sys.argv[1:end_of_options])

if options.workload in WORKLOADS:
    compare.compare(options)
elif options.workload in trees.TREES:
    trees.main(options)
elif options.workload == "own":
    own_build.main(options, sys.argv[end_of_options + 1 :])
elif options.workload == "everyday":
    everyday.main(options, sys.argv[end_of_options + 1 :])
elif options.workload == "farm":
    farm.main(options, sys.argv[end_of_options + 1 :])
elif options.workload == "simulate-farm":
    farm_simulation.main(options)
elif options.workload == "advice":
    advice.main(options.rounds, options.variables)
elif options.workload == "shards":
    shards.main(options, sys.argv[end_of_options + 1 :])
elif options.workload in caches.WORKLOADS:
    caches.main(options)
elif options.workload == "plot":
    print(compare.rows_text(compare.read_rows(options.results)))
    plot.plot(compare.read_rows(options.results), options.results.with_suffix(".png"))
elif options.workload == "service":
    service.main()
elif options.workload == "overhead":
    overhead.main(options.rounds)
elif options.workload == "lazy-launch":
    lazy_launch.main()
elif options.workload == "launch":
    launch.main(options.build)
else:
    {"scale": scale.main, "unit": unit.main, "simulate": simulation.main, "tuning": tuning.main}[options.workload]()
