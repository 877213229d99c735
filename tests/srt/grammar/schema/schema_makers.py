"""Random schemas, patterns and values over so few names and numbers that they often meet."""

NAMES = ["a", "b", "c"]
TEXTS = ["", "a", "b", "ab", "ba", "abc", "x", "a1", "1", "aaaa", "é", "a b"]
NUMBERS = [-2, -1, 0, 1, 2, 3, 4, 6, 10, 0.5, 1.5, -0.5]
PATTERNS = ["^a", "b$", "^[ab]+$", "[0-9]", "^.{2}$", "^(?!a)", "^(?=.*b)[a-c]*$", "a(?!b)"]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]


def some(rng, options, least=1, most=2):
    return rng.sample(options, rng.randint(least, most))


def random_scalar(rng):
    return rng.choice(rng.choice([TEXTS, TEXTS, NUMBERS, NUMBERS, [True, False, None]]))


def random_value(rng, depth=2):
    draw = rng.random()
    if depth and draw < 0.35:
        keys = some(rng, [*NAMES, "ab", "x"], 0, 3)
        return {key: random_value(rng, depth - 1) for key in keys}
    if depth and draw < 0.55:
        return [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return random_scalar(rng)


def wild_schema(rng):
    """Any keywords, in any combination, with references to a definition and to the root."""
    schema = _wild(rng, 3, rng.choice(TYPES[:4]), ["#/$defs/d"])
    return schema | {"$defs": {"d": _wild(rng, 1, rng.choice(TYPES[:4]), [])}}


def _wild(rng, depth, kind, references):
    def same():
        return _wild(rng, depth - 1, kind, references)

    def inner():
        if rng.random() < 0.15:
            return rng.random() < 0.5
        return _wild(rng, depth - 1, rng.choice(TYPES[:4]), ["#", "#/$defs/d"])

    def size():
        return rng.randint(0, 3)

    makers = {
        "type": lambda: some(rng, TYPES),
        "enum": lambda: [random_value(rng, 1) for _ in range(4)],
    }
    if kind == "string":
        makers |= {"minLength": size, "maxLength": size, "pattern": lambda: rng.choice(PATTERNS)}
        makers["const"] = lambda: rng.choice(TEXTS)
    if kind == "number":
        bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "const"]
        makers |= dict.fromkeys(bounds, lambda: rng.choice(NUMBERS))
        makers["multipleOf"] = lambda: rng.choice([2, 3, 0.5])
    if kind == "array":
        makers |= {"minItems": size, "maxItems": size, "uniqueItems": lambda: True}
    if kind == "array" and depth > 0:
        makers |= {"items": inner, "contains": inner, "minContains": size, "maxContains": size}
        makers["prefixItems"] = lambda: [inner() for _ in range(rng.randint(1, 2))]
    if kind == "object":
        makers |= {"minProperties": size, "maxProperties": size}
        makers["required"] = lambda: some(rng, NAMES)
        makers["dependentRequired"] = lambda: {rng.choice(NAMES): some(rng, NAMES)}
    if kind == "object" and depth > 0:
        makers["properties"] = lambda: {name: inner() for name in some(rng, NAMES, 1, 3)}
        makers["patternProperties"] = lambda: {key: inner() for key in some(rng, PATTERNS)}
        makers["additionalProperties"] = inner
        makers["propertyNames"] = lambda: _wild(rng, depth - 1, "string", [])
        makers["dependentSchemas"] = lambda: {rng.choice(NAMES): same()}
        makers["dependencies"] = lambda: {"a": some(rng, NAMES), "b": same()}
    if depth > 0:
        makers |= {"not": same, "if": same}
        makers |= dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [same(), same()])
    if references:
        makers["$ref"] = lambda: rng.choice(references)

    schema = {"type": kind} if rng.random() < 0.5 else {}
    for keyword in some(rng, list(makers), 1, 3):
        schema[keyword] = makers[keyword]()
    if "if" in schema:
        schema |= {keyword: same() for keyword in some(rng, ["then", "else"])}
    return schema


def ordinary_schema(rng):
    """A record with one or two rules over its fields, as people write them."""
    fields = {name: _field(rng) for name in NAMES}
    schema = {"type": "object", "properties": fields, "required": some(rng, NAMES, 0, 1)}
    for _ in range(rng.randint(1, 2)):
        schema |= _rule(rng)
    return schema


def _field(rng):
    return rng.choice(
        [
            {"type": "string"},
            {"type": "string", "pattern": rng.choice(PATTERNS)},
            {"type": "string", "not": {"enum": some(rng, TEXTS)}},
            {"type": "string", "not": {"pattern": rng.choice(PATTERNS)}},
            {"type": "integer", "not": {"const": rng.choice(NUMBERS)}},
            {"type": ["number", "boolean"]},
            {"not": {"type": "null"}},
            {"oneOf": [{"type": "string", "maxLength": 2}, {"type": "string", "pattern": "^a"}]},
            {"oneOf": [{"type": "integer", "maximum": 3}, {"type": "integer", "minimum": 1}]},
            {"type": "array", "contains": {"type": "string"}},
            {"type": "array", "uniqueItems": True},
            {"type": "object", "propertyNames": {"pattern": rng.choice(PATTERNS)}},
            {"type": "object", "propertyNames": {"enum": NAMES}},
        ]
    )


def _rule(rng):
    first, second, third = rng.sample(NAMES, 3)
    test = {"properties": {first: {"enum": [*some(rng, TEXTS), 1]}}}
    return rng.choice(
        [
            {"if": test, "then": {"required": [second]}},
            {"if": test, "then": {"required": [second]}, "else": {"required": [third]}},
            {"if": test, "then": {"properties": {second: {"minLength": 2, "minimum": 2}}}},
            {"not": {"required": [first, second]}},
            {"oneOf": [{"required": [first]}, {"required": [second]}]},
            {"oneOf": [{"required": [first]}, {"required": [second, third]}]},
            {"dependentRequired": {first: [second]}},
            {"dependentSchemas": {first: {"not": {"required": [second]}}}},
            {"dependencies": {first: [second], third: {"required": [second]}}},
        ]
    )


def random_pattern(rng, depth=2):
    """A pattern that `re` with ASCII classes and ECMA-262 read alike, for a text of one line."""
    parts = []
    for _ in range(rng.randint(1, 3)):
        draw = rng.random()
        if depth and draw < 0.25:
            parts.append(f"(?{rng.choice('=!')}{random_pattern(rng, depth - 1)})")
        elif depth and draw < 0.4:
            options = f"{random_pattern(rng, depth - 1)}|{random_pattern(rng, depth - 1)}"
            parts.append(f"(?:{options}){rng.choice(['', '?', '{1,2}'])}")
        elif draw < 0.55:
            parts.append(rng.choice(["^", "$", r"\b", "(?<!a)", "(?<=[b1])", "(?!b)"]))
        else:
            atom = rng.choice(["a", "b", ".", r"\d", "[^a]", "[a-c]", r"\.", r"\w"])
            parts.append(atom + rng.choice(["", "", "*", "+", "?", "{2}", "{1,3}", "+?"]))
    return rng.choice(["", "", "^"]) + "".join(parts)
