"""A traced program as a graph: its requests, and the stretches of text that several of them share."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from os.path import commonprefix

from .ir import Argument, Call, Gen, Item, Role

SHOWN = 60  # characters of one constant


@dataclass
class Branch:
    """A place in the tree of all the requests' texts."""

    children: dict[Item, "Branch"] = field(default_factory=dict)
    name: str | None = None


@dataclass
class Node:
    name: str
    parent: str | None  # whose text it continues
    items: list[Item]  # what it appends, with neighbouring constants merged
    call: Call | None


class Graph:
    def __init__(self, name: str, parameters: Sequence[str], calls: Sequence[Call]) -> None:
        self._title, self.nodes = f"{name}({', '.join(parameters)})", list[Node]()
        self._names = {call: f"r{i}" for i, call in enumerate(calls, 1)}
        root = Branch()
        for call in calls:
            branch = root
            for item in (*call.before, call):
                branch = branch.children.setdefault(item, Branch())
        for call in calls:
            self._add(root, call)
        constants = (takewhile(lambda item: isinstance(item, str | Role), call.before) for call in calls)
        self.prefix = commonprefix(["".join(i for i in items if isinstance(i, str)) for items in constants])

    def _add(self, branch: Branch, call: Call) -> None:
        parent, items = None, list[Item]()
        for item in call.before:
            branch = branch.children[item]
            items.append(item)
            if branch.name is None and len(branch.children) > 1:
                branch.name = f"t{sum(node.call is None for node in self.nodes) + 1}"
                self.nodes.append(Node(branch.name, parent, _merged(items), None))
            if branch.name:
                parent, items = branch.name, []
        branch.children[call].name = self._names[call]
        self.nodes.append(Node(self._names[call], parent, _merged(items), call))

    def listing(self) -> str:
        lines = [f"{self._title}: {len(self._names)} requests, sharing a prefix of {len(self.prefix)} characters"]
        lines += [
            f"  {node.name} = {' + '.join(filter(None, [node.parent, *self._terms(node)]))}" for node in self.nodes
        ]
        return "\n".join(lines)

    def mermaid(self) -> str:
        lines = ["flowchart TD"]
        for node in self.nodes:
            # Mermaid reads quotes, brackets and markup in a label, so all but plain characters are written as codes.
            text = f"{node.name}: {' + '.join(self._terms(node))}"
            label = "".join(char if char.isalnum() or char in " ,.=+" else f"#{ord(char)};" for char in text)
            lines.append(f'  {node.name}["{label}"]' if node.call else f'  {node.name}(["{label}"])')
            if node.parent:
                lines.append(f"  {node.parent} --> {node.name}")
            used = dict.fromkeys(self._names[item] for item in node.items if isinstance(item, Call))
            lines += [f"  {name} -.-> {node.name}" for name in used]
        return "\n".join(lines)

    def _terms(self, node: Node) -> list[str]:
        return [self._term(item) for item in node.items] + ([describe(node.call)] if node.call else [])

    def _term(self, item: Item) -> str:
        match item:
            case Call():
                return f"{{{self._names[item]}}}"
            case Argument(name):
                return f"{{{name}}}"
            case Role(name, begins):
                return f"<{'' if begins else '/'}{name}>"
        return json.dumps(
            item if len(item) <= SHOWN else f"{item[: SHOWN // 2]}…{item[-SHOWN // 2 :]}", ensure_ascii=False
        )


def describe(call: Call) -> str:
    return f"{'gen' if isinstance(call.op, Gen) else 'select'}({call.op.name or ''})"


def _merged(items: list[Item]) -> list[Item]:
    merged: list[Item] = []
    for item in items:
        if merged and isinstance(item, str) and isinstance(last := merged[-1], str):
            merged[-1] = last + item
        else:
            merged.append(item)
    return merged
