"""A script: `python -I -S start.py` is a worker, and with `serve` behind it the fork server."""

import gc
import os
import sys

OBJECTS_BETWEEN_COLLECTIONS = 200_000

if __name__ == "__main__":
    # Texts are split into very many small objects, none of which is in a cycle.
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    sys.path.append(os.path.abspath(os.path.join(__file__, "..", "..", "..", "..")))
    if sys.argv[1:] == ["serve"]:
        from kernelkiln.executors.worker.server import serve

        serve()
    else:
        from kernelkiln.executors.worker.supervise import main

        main()
