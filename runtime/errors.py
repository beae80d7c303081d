"""The errors that ovdet raises on purpose. Each message names the cause and the fix."""


class OvdetError(Exception):
    """Base class of every error below."""


class BundleError(OvdetError):
    """A bundle is missing, damaged, or lacks what was asked of it."""


class BackendError(OvdetError):
    """A backend is unavailable, failed, or computes wrong numbers on this machine."""


class InputError(OvdetError, ValueError):
    """An argument or a file from the caller cannot be used."""


class ImageError(InputError):
    """An image cannot be read."""


class PromptError(InputError):
    """A prompt or a vocabulary cannot be used."""
