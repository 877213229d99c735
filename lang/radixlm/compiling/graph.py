"""A traced program as a graph: its requests, and the stretches of text that several share."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import TYPE_CHECKING

from ..history import History
from ..ir import Argument, Call, Gen, Item, Offer, Role, calls_in
from .quotes import source_of

if TYPE_CHECKING:
    from .tracing import Trace

SHOWN_CHARACTERS = 60  # of one constant


@dataclass
class Branch:
    """A place in the tree of all the requests' items."""

    children: dict[Item, "Branch"] = field(default_factory=dict)
    name: str | None = None  # of the node that ends here


@dataclass
class Node:
    """A request, named r1, r2 and so on, or a shared text, named t1, t2 and so on."""

    name: str
    parent: str | None  # whose text it continues
    items: list[Item]  # what it appends, with neighbouring constants merged
    call: Call | None  # None for a shared text


class Graph:
    """The nodes of a program, each after its parent, and two ways to show them."""

    def __init__(self, name: str, trace: "Trace") -> None:
        calls = trace.calls
        texts = [call.before for call in calls]
        if trace.end:  # Any of its states may go on to make a call.
            texts += trace.histories
        self.nodes: list[Node] = []
        self.prefix = commonprefix([_constant_beginning(text) for text in texts])
        self._end = trace.end
        self._title = f"{name}({', '.join(trace.open_names)})"
        self._names = {call: f"r{number}" for number, call in enumerate(calls, start=1)}
        self._shared_texts = 0
        root = _tree_of(calls)
        for call in calls:
            self._add_request(root, call)

    def _add_request(self, root: Branch, call: Call) -> None:
        """Add a call's node, after one for each place where another request's text leaves its."""
        branch = root
        parent = None
        items: list[Item] = []  # since the parent
        for item in call.before:
            branch = branch.children[item]
            items.append(item)
            if branch.name is None and len(branch.children) > 1:
                self._shared_texts += 1
                branch.name = f"t{self._shared_texts}"
                self.nodes.append(Node(branch.name, parent, _merge_constants(items), call=None))
            if branch.name:
                parent = branch.name
                items = []
        name = self._names[call]
        branch.children[call].name = name
        self.nodes.append(Node(name, parent, _merge_constants(items), call))

    def listing(self) -> str:
        """The graph as text, with a line for each node."""
        lines = [
            f"{self._title}: {len(self._names)} requests, "
            f"sharing a prefix of {len(self.prefix)} characters"
        ]
        for node in self.nodes:
            terms = self._terms(node)
            if node.parent:
                terms.insert(0, node.parent)
            lines.append(f"  {node.name} = {' + '.join(terms)}")
        if self._end:
            lines.append(f"The trace ends at {self._end.line}")
            lines.append(f"  since {self._end.reason}. A run goes on from there.")
        return "\n".join(lines)

    def mermaid(self) -> str:
        """The graph as a flowchart. A dotted arrow comes from a request whose text is quoted."""
        lines = ["flowchart TD"]
        for node in self.nodes:
            label = _mermaid_escape(f"{node.name}: {' + '.join(self._terms(node))}")
            shape = f'["{label}"]' if node.call else f'(["{label}"])'
            lines.append(f"  {node.name}{shape}")
            if node.parent:
                lines.append(f"  {node.parent} --> {node.name}")
            for quoted in dict.fromkeys(map(source_of, calls_in(node.items))):
                lines.append(f"  {self._names[quoted]} -.-> {node.name}")
        if self._end:
            label = _mermaid_escape(f"The trace ends at {self._end.line}")
            lines.append(f'  rest>"{label}"]')
        return "\n".join(lines)

    def _terms(self, node: Node) -> list[str]:
        terms = [self._term(item) for item in node.items]
        if node.call:
            terms.append(describe(node.call))
        return terms

    def _term(self, item: Item) -> str:
        match item:
            case Call():
                return "{" + self._names[source_of(item)] + "}"
            case Argument(name):
                return "{" + name + "}"
            case Offer(tools):
                return f"[{len(tools)} tools]"
            case Role(name, begins):
                return f"<{name}>" if begins else f"</{name}>"
        return json.dumps(_shorten(item), ensure_ascii=False)


def describe(call: Call) -> str:
    """A call's kind and variable, as in ``gen(city)``."""
    kind = "gen" if isinstance(call.op, Gen) else "select"
    if call.is_loop:
        kind = "use_tools"
    return f"{kind}({call.op.name or ''})"


def _tree_of(calls: Sequence[Call]) -> Branch:
    root = Branch()
    for call in calls:
        branch = root
        for item in (*call.before, call):
            branch = branch.children.setdefault(item, Branch())
    return root


def _constant_beginning(history: History) -> str:
    """The text up to the first argument or call. Roles are left out."""
    texts = []
    for item in history:
        if isinstance(item, str):
            texts.append(item)
        elif not isinstance(item, Role | Offer):
            break
    return "".join(texts)


def _merge_constants(items: list[Item]) -> list[Item]:
    merged: list[Item] = []
    for item in items:
        previous = merged[-1] if merged else None
        if isinstance(item, str) and isinstance(previous, str):
            merged[-1] = previous + item
        else:
            merged.append(item)
    return merged


def _shorten(text: str) -> str:
    if len(text) <= SHOWN_CHARACTERS:
        return text
    half = SHOWN_CHARACTERS // 2
    return f"{text[:half]}…{text[-half:]}"


def _mermaid_escape(text: str) -> str:
    """Write all but plain characters as codes: Mermaid reads quotes, brackets and markup."""
    return "".join(char if char.isalnum() or char in " ,.=+" else f"#{ord(char)};" for char in text)
