"""How a command ends: with a status, and perhaps with something to say."""

from typing import NamedTuple


class Outcome(NamedTuple):
    status: int = 0
    complaint: str = ""


class ComplaintError(Exception):
    """Ends the command with an outcome that is ready to print."""

    def __init__(self, status: int, complaint: str) -> None:
        self.outcome = Outcome(status, complaint)
