"""Whether to run the cases that are too slow for every run."""

import os

THOROUGH = os.environ.get("HYPOTHESIS_PROFILE") == "thorough"
