"""`python -m cudaconvnet` is the command `convnet`."""

import sys

from .cli import main

sys.exit(main())
