"""Drops what cannot be enforced from a schema that is not strict. It only ever loosens one."""

from .document import Document
from .keywords import DEPENDENCIES, FORMS, NEGATING
from .limits import Place, Schema

# These would cover more once the keyword beside them is gone.
DEPENDENTS = {
    "properties": ("additionalProperties",),
    "patternProperties": ("additionalProperties",),
    "prefixItems": ("items",),
    "minContains": ("contains",),
}
COSTLY = (
    *NEGATING,
    *DEPENDENCIES,
    *("contains", "propertyNames", "patternProperties", "minProperties", "maxProperties"),
)


def drop(place: Place, document: Document) -> None:
    """Drop a keyword. Under a negation that would forbid more, so the negation goes first."""
    node, _, keyword = document.negators.get(id(place.node), place)
    if keyword == "oneOf" and "anyOf" not in node and isinstance(node.get("oneOf"), list):
        # In its place among the keywords, which sets the order of keys.
        renamed = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
        node.clear()
        node.update(renamed)
        return
    for dropped in (keyword, *DEPENDENTS.get(keyword, ())):
        node.pop(dropped, None)


def drop_all_costly(document: Document) -> None:
    """For when there is no time to find the keyword at fault."""
    for node in document.nodes:
        for keyword in COSTLY:
            if keyword in node:
                drop(document.place(node, keyword), document)
        if any(opening in node.get("pattern", "") for opening in ("(?=", "(?!", "(?<", r"\b")):
            del node["pattern"]


def keep_first(document: Document, count: int) -> None:
    """Leave only the subschemas that are nearest the root."""
    for node in document.nodes[count:]:
        for keyword in node.keys() & FORMS.keys():
            del node[keyword]


def outline(root: Schema) -> Schema:
    """What is left when all else has failed."""
    return {"type": "object"} if root.get("type") == "object" else {}
