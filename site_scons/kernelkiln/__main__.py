import sys

from kernelkiln.cli.main import main

sys.exit(main())
