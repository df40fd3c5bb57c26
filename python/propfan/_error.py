"""The one exception type that Propfan raises."""


class Error(Exception):
    """A failure. The message names the node or input, what was expected, what came, and what to do.

    `code` is "invalid_argument", "invalid_model", "unsupported", "invalid_input", "invalid_engine", "io", "device",
    "out_of_memory", "internal", "cancelled" or "timed_out".
    """

    __module__ = "propfan"

    def __init__(self, code: str, message: str) -> None:
        # A name from a model must not steer the terminal that shows the traceback.
        shown = (each if each.isprintable() or each in "\n\t" else repr(each)[1:-1] for each in message)
        super().__init__(code, "".join(shown))
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])
