"""The exceptions that reach users. Tracebacks name them as members of `jaxgemm.errors`."""


class ShapeError(TypeError, ValueError):
    """The shapes do not fit. JAX raises both base types for that, so callers may catch either."""


class CannotRun(ValueError):
    """The kernel that the caller named does not take this product."""


class LibraryError(RuntimeError):
    """The compiled kernels are missing, or do not fit this installation."""


class ProfilerBusy(RuntimeError):
    """The tuner times kernels through JAX's profiler, which something else is using."""
