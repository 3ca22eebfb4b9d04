"""The one category of this package's warnings about padding."""


class PaddingWarning(UserWarning):
    """Padding may reach a result. The message names the cause and the cure.

    To make such a warning an error, call
    `warnings.simplefilter("error", kv.PaddingWarning)`.
    """
