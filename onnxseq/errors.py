"""What onnxseq raises on purpose."""


class Error(Exception):
    """The base of every error that onnxseq raises on purpose.

    Each argument is one line of the message. A newline within one, as in a file's name, is escaped.
    """

    def __str__(self) -> str:
        return "\n".join(map(printable, self.args))


class InputError(Error, ValueError):
    """A layer refused its input, as it does on every backend."""


class CheckFailed(Error):
    """A model was built, and then found to be wrong."""


class CannotCheck(Error):
    """A model could not be checked, since it takes none of the inputs that were made up for it."""


class Left(Exception):
    """Says why a pass leaves a node as it is. The pass catches it, and reports the reason."""


def printable(text: object) -> str:
    """`text` on one line, with anything that a terminal would act on spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
