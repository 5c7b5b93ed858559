"""The interface through which a running study reports its progress."""


class ProgressListener:
    """A listener that ignores every event. It is never called while a timer runs in this process."""

    def show_note(self, text: str) -> None:
        """Show one sentence to the user."""

    def start_phase(self, name: str, remaining_seconds: float | None = None, stage: str = "") -> None:
        """Begin a phase or its next `stage`. `remaining_seconds` is an estimate for the whole study."""

    def advance_progress(self, estimated_seconds: float = 0, variant_name: str = "") -> None:
        """Record finished work, in estimated seconds. A call without arguments is a heartbeat."""
