"""Represent boolean functions of one new observation as signed sums of intervals of its CDF."""

from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.graph import Variable


class Interval(NamedTuple):
    """``weight`` times the indicator that the observation's CDF level is in ``(lower, upper]``."""

    weight: int
    lower: Variable
    upper: Variable


class Event(NamedTuple):
    """An elementwise function of the observations ``operand``: the sum of ``intervals``."""

    operand: Variable
    intervals: list[Interval]


def complement_event(event: Event) -> Event:
    """Return ``1 − event``."""
    shape = (1,) * event.operand.ndim
    certain = Interval(1, pt.zeros(shape), pt.ones(shape))
    return Event(event.operand, [certain, *scale_intervals(event.intervals, -1)])


def combine_events(connective: str, first: Event, second: Event) -> Event:
    """Join two events of one operand with ``connective``, which is "AND", "OR" or "XOR"."""
    intersections = [
        Interval(a.weight * b.weight, pt.maximum(a.lower, b.lower), pt.minimum(a.upper, b.upper))
        for a in first.intervals
        for b in second.intervals
    ]
    if connective == "AND":
        return Event(first.operand, intersections)
    overlap = scale_intervals(intersections, -1 if connective == "OR" else -2)
    return Event(first.operand, [*first.intervals, *second.intervals, *overlap])


def scale_intervals(intervals: list[Interval], factor: int) -> list[Interval]:
    """Multiply the weight of each of the ``intervals`` by ``factor``."""
    return [interval._replace(weight=factor * interval.weight) for interval in intervals]


def build_probability(event: Event) -> Variable:
    """Build the probability of ``event``, which has the shape of its comparisons."""
    terms = [weight * pt.maximum(upper - lower, 0) for weight, lower, upper in event.intervals]
    # Terms of opposite signs can round to just outside [0, 1].
    return terms[0] if len(terms) == 1 else pt.clip(pt.add(*terms), 0, 1)
