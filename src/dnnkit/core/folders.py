"""Where the files that outlast a process lie."""

import os


def folder(variable: str, in_home: str) -> str:
    """`DNNKIT_CACHE_DIR`, or else our folder under that XDG variable or its default.

    Only the first may be relative. For a user without a home, this gives a folder that cannot be made.
    """
    if chosen := os.environ.get("DNNKIT_CACHE_DIR"):
        return os.path.expanduser(chosen)
    bases = map(os.path.expanduser, (os.environ.get(variable, ""), f"~/{in_home}", os.devnull))
    return os.path.join(next(filter(os.path.isabs, bases)), "dnnkit")
