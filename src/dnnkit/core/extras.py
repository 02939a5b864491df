"""The optional packages, and what to tell someone who lacks one."""

from importlib.util import find_spec

# For each extra in pyproject.toml: what it is for, and its packages.
_EXTRAS = {
    "gpu": ("a GPU", ("torch", "triton")),
    "onnx": ("an ONNX model", ("onnx",)),
    "torch": ("dnnkit.torch", ("torch",)),
}


def why_missing(extra: str) -> str | None:
    purpose, packages = _EXTRAS[extra]
    missing = " and ".join(package for package in packages if not find_spec(package))
    return f"{purpose} needs {missing}; install the extra with: pip install 'dnnkit[{extra}]'" if missing else None
