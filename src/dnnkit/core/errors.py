"""The exceptions. Each names the argument at fault and its value."""


class Error(Exception):
    """The base of every error that dnnkit raises."""


class InvalidArgument(Error, ValueError):
    """A wrong shape, type, device or option. Nothing has been written."""


class Unsupported(Error, NotImplementedError):
    """A valid call that the chosen algorithm or this machine cannot run. Nothing has been written."""


class DeviceError(Error, RuntimeError):
    """A GPU reported a fault. With DNNKIT_DEBUG=1 it is raised by the call that caused it."""


class TuningWarning(UserWarning):
    """The tuning store cannot be read or written, or a search met a wrong result. The call itself goes ahead."""
