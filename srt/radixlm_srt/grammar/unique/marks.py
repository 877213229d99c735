"""Marks where a grammar's documents begin, so that steering need not know a reply's format.

In the marked grammar, a document that has unique arrays may be replaced by the probe, a letter that
no model has, and then the document's number. So where the probe is allowed, a document begins.
"""

import json
from typing import Any, NamedTuple

from ..schema import UNIQUE_MARK
from ..vocabulary import PROBE_NAME
from .places import Place

END_OF_NUMBER = b";"


class MarkedGrammar(NamedTuple):
    grammar: str  # in llguidance's JSON
    roots: list[Place]  # of the documents, by number


def mark_documents(grammar: str) -> MarkedGrammar | None:
    """The marked grammar, or None if no array in this one must be unique."""
    if not _has_unique_array(grammar):
        return None
    subgrammars: list[dict[str, Any]] = []
    roots: list[Place] = []
    for subgrammar in json.loads(grammar)["grammars"]:
        schema = subgrammar.get("json_schema")
        if not _has_unique_array(json.dumps(schema)):
            subgrammars.append(subgrammar)
            continue
        number = len(roots)
        name = f"unique_{number}"
        lark = f'start: @{name} | {PROBE_NAME} "{number}{END_OF_NUMBER.decode()}"'
        subgrammars.append({"name": subgrammar.get("name"), "lark_grammar": lark})
        subgrammars.append({"name": name, "json_schema": schema})
        roots.append(Place.of_root(schema))
    return MarkedGrammar(json.dumps({"grammars": subgrammars}), roots) if roots else None


def _has_unique_array(text: str) -> bool:
    return f'"{UNIQUE_MARK}": true' in text
