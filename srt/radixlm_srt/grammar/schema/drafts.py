"""What a shape becomes on its way out: a schema whose subschemas are still formulas.

From here on a shape may be narrowed, where llguidance cannot hold to all of it.
"""

from typing import Any, NamedTuple

from .formulas import Array, Formula, Object
from .limits import Schema, UnenforceableError, check_alternatives
from .solver import Solver

UNIQUE_MARK = "x-unique"  # in place of uniqueItems, which no grammar can express


class Draft(NamedTuple):
    schema: Schema
    needs: tuple[Formula, ...] = ()  # It has values only if each of these has.


# An error stands for values that cannot be written. It is raised only if they would be missed.
Drafts = list[Draft | UnenforceableError]


def without_rivals(shape: Array | Object, kind: str, solver: Solver) -> list[Any]:
    """Split a branch of a oneOf by the ways in which it can fail the other branches."""
    done = []
    pending = [shape]
    while pending:
        shape = pending.pop()
        if not shape.rivals:
            done.append(shape)
            continue
        rival, *others = shape.rivals
        shape = shape._replace(rivals=tuple(others))
        try:
            pending += reversed(_failing(shape, rival.value, kind, solver))
            check_alternatives(len(done) + len(pending))
        except UnenforceableError as error:
            raise error.at(rival.place) from None
    return done


def _failing(shape: Array | Object, rival: Formula, kind: str, solver: Solver) -> list[Any]:
    if not solver.apply([shape], rival, kind):
        return [shape]
    options = solver.apply([shape], rival.negation, kind)
    if isinstance(shape, Array):
        return options
    # The ways multiply with each rival, so leave out those that need a key of the rival's own.
    known = {*shape.named, *shape.required}
    own_values = set(shape.values)
    for option in options:
        new_keys = {name for name, _ in set(option.values) - own_values}
        if new_keys.isdisjoint(known) and option._replace(values=shape.values) == shape:
            return [option]
    return [option for option in options if known.issuperset(option.required)] or options
