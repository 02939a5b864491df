"""`python -m dnnkit`."""

import sys

from dnnkit.cli import main

sys.exit(main())
