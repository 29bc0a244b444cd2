"""The one rule for a pause that grows while something keeps failing."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Backoff:
    """Pauses that begin at `first` seconds, and are multiplied by `growth` up to `longest`."""

    first: float
    longest: float
    growth: float = 2.0

    def after(self, pause: float) -> float:
        """The pause that follows this one. After a pause of 0, it is the first."""
        return min(max(pause * self.growth, self.first), self.longest)

    def pause(self, failures: int) -> float:
        """The pause after that many failures in a row."""
        return min(self.first * self.growth ** min(failures - 1, 64), self.longest)
