"""The package's exceptions."""


class Error(Exception):
    """The base of every exception that ortq raises. Its message is one line that names the cause."""


class UsageError(Error, ValueError):
    """An argument, a job file or a task file is at fault."""


class ModelError(Error, RuntimeError):
    """The model, the data, the network or the machine is at fault."""


class GateWarning(UserWarning):
    """A model missed its quality gate. `warnings.simplefilter("error", ortq.GateWarning)` raises it."""
