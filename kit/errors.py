"""The kit's own exception."""


class KitError(RuntimeError):
    """The machine or a file is not as needed. The message names the cause and the fix."""
