"""Writes the shape of an object."""

from collections.abc import Iterator
from typing import NamedTuple

from .drafts import Draft, Drafts, without_rivals
from .formulas import FALSE, TRUE, Formula, KeyRule, Object, Scalar, one_of_values
from .keys import NO_FREE_KEYS, FreeKeys, free_keys
from .limits import MAX_PROPERTIES, Schema, UnenforceableError, check_alternatives
from .solver import Solver


def object_drafts(shape: Object, solver: Solver, may_close: bool) -> Drafts:
    """With ``may_close``, an object that names all the keys it speaks of takes no others."""
    drafts: Drafts = []
    for option in without_rivals(shape, "object", solver):
        shapes = [option._replace(broken=())]
        for rule in option.broken:
            try:
                shapes = [found for one in shapes for found in _breaking(one, rule, solver)]
                check_alternatives(len(shapes))
            except UnenforceableError as error:
                raise error.at(rule.place) from None
        for one in shapes:
            drafts += _drafts(one, solver, may_close)
    return drafts


def _known_keys(shape: Object) -> list[str]:
    return list(dict.fromkeys([*shape.named, *shape.required, *dict(shape.values)]))


def _breaking(shape: Object, rule: KeyRule, solver: Solver) -> list[Object]:
    """Have a known key break a rule. If none can, have other keys, all of which break it."""
    known = _known_keys(shape)
    options = [
        Object(values=((name, rule.value.negation),), required=(name,))
        for name in known
        if Scalar(values=(name,)) in solver.key_shapes(rule.keys, name)
    ]
    found = solver.restrict([shape], options)
    if found:
        return found
    unknown = one_of_values("string", tuple(known)).negation
    strangers = Object(
        values=tuple((name, FALSE) for name in known if name not in shape.required),
        rules=(
            KeyRule(solver.both(unknown, rule.keys.negation), FALSE, rule.place),
            KeyRule(unknown, rule.value.negation, rule.place),
        ),
        least=len(shape.required) + 1,
        is_open=True,
    )
    return solver.restrict([shape], [strangers])


def _drafts(shape: Object, solver: Solver, may_close: bool) -> Drafts:
    known = _known_keys(shape)
    names_all = bool(shape.named) and not shape.is_open and set(shape.required) <= set(shape.named)
    free = NO_FREE_KEYS if may_close and names_all else free_keys(shape, known, solver)
    own = dict(shape.values)
    values = {name: solver.ruled(shape, name, own.get(name, TRUE)) for name in known + free.names}
    solver.budget.spend(len(values))
    if len(values) > MAX_PROPERTIES:
        raise UnenforceableError(f"gives an object more than {MAX_PROPERTIES} properties")
    if shape.least <= len(shape.required) and shape.most is None:
        return [_draft(values, list(shape.required), free)]
    try:
        return _sized_drafts(shape, values, free, solver)
    except UnenforceableError as error:
        raise error.at(shape.sized_by[-1].place if shape.sized_by else None) from None


def _draft(values: dict[str, Formula], required: list[str], free: FreeKeys) -> Draft:
    schema: Schema = {"type": "object", "properties": values, "required": required}
    if free.patterns:
        schema["patternProperties"] = free.patterns
    schema["additionalProperties"] = free.others
    return Draft(schema, needs=tuple(values[name] for name in required))


class _Choice(NamedTuple):
    """A decision on the first optional keys."""

    present: tuple[str, ...]
    decided: int


def _sized_drafts(
    shape: Object, values: dict[str, Formula], free: FreeKeys, solver: Solver
) -> Drafts:
    """llguidance counts keys only where no named one is optional, so decide on enough of those."""
    required = set(shape.required)
    optional = [key for key in values if key not in required and not solver.is_hollow(values[key])]
    if shape.most is not None and optional and not shape.is_open:
        free = NO_FREE_KEYS
    free_values = [value for value in (*free.patterns.values(), free.others) if value is not FALSE]

    drafts: Drafts = []
    for present, decided in _choices(shape, optional, has_free_keys=bool(free_values)):
        solver.budget.spend(len(values))
        absent = set(optional[:decided]) - set(present)
        own = {name: FALSE if name in absent else value for name, value in values.items()}
        schema, needs = _draft(own, [*shape.required, *present], free)
        if shape.least > len(needs):
            schema["minProperties"] = shape.least
            needs += (free_values[0] if len(free_values) == 1 else TRUE,)
        if shape.most is not None and free_values:
            schema["maxProperties"] = shape.most
        drafts.append(Draft(schema, needs))
        check_alternatives(len(drafts))
    if not drafts and free_values:
        reason = "is more than one over the named keys, and a repeated key would count"
        places = [blamed.place for blamed in shape.sized_by]
        places.sort(key=lambda place: place.keyword == "minProperties")
        return [UnenforceableError(reason, places[-1] if places else None)]
    return drafts


def _choices(shape: Object, optional: list[str], has_free_keys: bool) -> Iterator[_Choice]:
    """Decide on optional keys in turn, until the count is right whatever the others do."""
    free_count = 1 if has_free_keys else 0  # A second could repeat the first.
    pending = [_Choice((), 0)]
    while pending:
        present, decided = pending.pop()
        count = len(shape.required) + len(present)
        left = len(optional) - decided
        if count + left + free_count < shape.least:
            continue
        fits = shape.most is None or (not has_free_keys and count + left <= shape.most)
        if not left or (fits and count >= shape.least):
            yield _Choice(present, decided)
        elif count == shape.most:
            yield _Choice(present, len(optional))
        else:
            pending.append(_Choice(present, decided + 1))
            pending.append(_Choice((*present, optional[decided]), decided + 1))
