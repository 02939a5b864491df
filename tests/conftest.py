import os
import tempfile

from hypothesis import HealthCheck, settings

# Seeded, so that a failure repeats. HYPOTHESIS_PROFILE=thorough explores instead.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, suppress_health_check=HealthCheck)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False, max_examples=2000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

# The tests neither read nor fill the user's code cache. The workers share theirs, so that a kernel compiles once.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="dnnkit-tests-")
    os.environ["DNNKIT_CACHE_DIR"] = _cache.name


def pytest_collection_modifyitems(items):
    """A long test at the end would leave the other workers idle."""
    items.sort(key=lambda item: not item.get_closest_marker("long"))
