"""A script: `python -I -S start.py` reads an order from standard input."""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.abspath(os.path.join(__file__, "..", "..", "..", "..")))
    from kernelkiln.executors.worker.supervise import main

    main()
