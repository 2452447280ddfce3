"""The failures that a user is told about in one sentence."""


class TaillensError(Exception):
    """A failure whose message names the cause and the fix."""


class InputError(TaillensError):
    """A file, an option or a setting cannot be used."""


class NoDataError(TaillensError):
    """The input is sound, but holds nothing that the answer could rest on."""
