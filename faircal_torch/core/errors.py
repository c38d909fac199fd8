"""Errors whose message is meant for the user. The CLI prints them without a traceback."""


class InputError(ValueError):
    """An argument or a file is not what it must be. The message names the cause."""


class SetupError(RuntimeError):
    """The installation or the machine cannot do what was asked. The message gives the fix."""
