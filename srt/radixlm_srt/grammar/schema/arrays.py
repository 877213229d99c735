"""Writes the shape of an array. An item that must be somewhere is given one of the first places."""

from itertools import combinations

from .drafts import UNIQUE_MARK, Draft, Drafts, without_rivals
from .formulas import TRUE, Array, Count
from .limits import MAX_PROPERTIES, Schema, UnenforceableError, check_alternatives
from .solver import Solver

# The places that counted items may take, by how many are needed. More get just one each.
PLACES = {0: 8, 1: 8, 2: 5, 3: 4}
PLACES_WITH_LIMIT = 6  # under maxContains, where each subset of them is an alternative


def array_drafts(shape: Array, solver: Solver) -> Drafts:
    drafts: Drafts = []
    for option in without_rivals(shape, "array", solver):
        drafts += map(_draft, _with_counts_placed(option, solver))
    return drafts


def _with_counts_placed(shape: Array, solver: Solver) -> list[Array]:
    needed = sum(count.least for count in shape.counts)
    shapes = [shape._replace(counts=())]
    for count in shape.counts:
        width = PLACES.get(needed, needed)
        if count.most is not None:
            width = max(min(width, PLACES_WITH_LIMIT), needed)
        end = max(count.start, len(shape.prefix)) + width
        try:
            if end > MAX_PROPERTIES:
                raise UnenforceableError(f"counts among more than {MAX_PROPERTIES} items")
            shapes = solver.restrict(shapes, _placements(count, end))
        except UnenforceableError as error:
            raise error.at(count.place) from None
    return shapes


def _placements(count: Count, end: int) -> list[Array]:
    """An array for each choice of the places, before ``end``, that hold the counted items."""
    other = TRUE if count.most is None else count.item.negation
    places = range(count.start, end)
    most = count.least if count.most is None else min(count.most, len(places))
    found = []
    for size in range(count.least, most + 1):
        for chosen in map(set, combinations(places, size)):
            least = max(chosen, default=-1) + 1
            items = [count.item if i in chosen else other for i in range(count.start, least)]
            found.append(Array(prefix=(*[TRUE] * count.start, *items), rest=other, least=least))
            check_alternatives(len(found))
    return found


def _draft(shape: Array) -> Draft | UnenforceableError:
    schema: Schema = {"type": "array"}
    if shape.prefix:
        schema["prefixItems"] = list(shape.prefix)
    schema["items"] = shape.rest
    if shape.least:
        schema["minItems"] = shape.least
    if shape.most is not None:
        schema["maxItems"] = shape.most
    for unique in shape.unique:
        if not unique.value:
            return UnenforceableError("cannot be negated", unique.place)
        schema[UNIQUE_MARK] = unique.place
    return Draft(schema, needs=(*shape.prefix, shape.rest)[: shape.least])
