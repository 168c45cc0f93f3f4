"""How slow work tells the user what it is doing, without knowing of a screen."""


class Progress:
    """A progress reporter that shows nothing. The launcher's screen and a rank's event log override it."""

    def stage(self, text: str) -> None:
        """A new piece of work begins."""

    def advance(self, done: float, total: float, unit: str = "") -> None:
        """Says how far the current stage has come. With a `unit`, such as "rows" or "bytes", the counts show too."""

    def note(self, text: str) -> None:
        """Tells the user something that they should know."""
