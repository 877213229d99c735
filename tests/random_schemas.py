"""Random JSON Schemas, for the tests of constrained generation."""

# For each depth, the draw below which a schema is an object, else an array, else a union.
OBJECT_BELOW = (0.8, 0.25, 0.1)
ARRAY_BELOW = (0.9, 0.4, 0.2)
UNION_BELOW = (0.95, 0.5, 0.3)
MAX_DEPTH = len(OBJECT_BELOW)


def random_schema(rng, depth=0):
    leaves = random_leaves(rng)
    if depth < MAX_DEPTH:
        draw = rng.random()
        if draw < OBJECT_BELOW[depth]:
            return random_object(rng, depth)
        if draw < ARRAY_BELOW[depth]:
            items = random_schema(rng, depth + 1)
            return {"type": "array", "items": items, "minItems": rng.randint(0, 2), "maxItems": 4}
        if draw < UNION_BELOW[depth]:
            return {"anyOf": [random_schema(rng, depth + 1) for _ in range(2)]}
    return rng.choice(leaves)


def random_object(rng, depth):
    names = rng.sample(["the quick", "fox", "é", "over", "a"], rng.randint(1, 4))
    return {
        "type": "object",
        "properties": {name: random_schema(rng, depth + 1) for name in names},
        "required": [name for name in names if rng.random() < 0.7],
        "additionalProperties": rng.random() < 0.3,
    }


def random_leaves(rng):
    patterns = [r"^[a-z]+@[a-z]+\.(com|org)$", r"^\d{2}-x$", "fox"]
    return [
        {"type": "boolean"},
        {"type": ["null", "number"]},
        {"type": "integer", "minimum": rng.randint(-50, 120), "maximum": 500},
        {"type": "integer", "multipleOf": 7, "exclusiveMinimum": 10},
        {"type": "string"},
        {"type": "string", "minLength": rng.randint(0, 4), "maxLength": 6},
        {"type": "string", "pattern": rng.choice(patterns)},
        {"type": "string", "format": rng.choice(["date", "ipv4", "uuid"])},
        {"enum": rng.sample(["the lazy dog", "the fox", 'q"海', 12, None, [1]], 3)},
        {},
    ]
