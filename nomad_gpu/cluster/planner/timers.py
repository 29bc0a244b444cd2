"""How long the planner waits for each thing."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlannerTimers:
    """The planner's timers, in seconds."""

    idle_for: float = 20.0  # before a device is given back; a series' next job usually comes sooner
    idle_named_for: float = 600.0  # likewise, for a whole GPU whose name other jobs are using
    longest_withheld: float = 60.0  # of a planned instance, however many small jobs keep coming
    takes_within: float = 30.0  # from when the servers offer all that an allocation needs
    served_within: float = 180.0  # from when the first thing was ordered for it
    first_back_off: float = 120.0  # for a job that has missed either of those two
    longest_back_off: float = 3600.0
    follows_within: float = 60.0  # for a node to carry out a change
    left_alone: float = 1800.0  # a node that has not, unless it sends a new report
    holder_ends_within: float = 4 * 3600.0  # or kept room goes elsewhere, if other jobs wait
    reports_within: float = 20.0  # for a change to show in a report, once its order has ended
    stops_within: float = 180.0  # for a node to preempt an allocation, before another is chosen
    moves_within: float = 1800.0  # likewise, to move one at its job's pace
    turned_away_within: float = 45.0  # for a node to be rid of a newcomer in room that is cleared
    moved_again: float = 3600.0  # before a service that the planner has moved may be moved again


USUAL_TIMERS = PlannerTimers()
