"""The tree by itself. Here a token's slot is the token."""

from array import array

from driver import all_nodes
from radixlm_srt.scheduler.radix_tree import RadixTree


def add(tree, tokens):
    """Lock a path for the tokens, and return its end."""
    tokens = array("i", tokens)
    node, slots = tree.descend(tree.root, tokens, salt="")
    assert slots == tokens[: len(slots)]
    if len(slots) < len(tokens):
        node = tree.append(node, tokens[len(slots) :], tokens[len(slots) :], salt="")
    return node


def test_a_path_that_grows_call_by_call_stays_short():
    tree = RadixTree()
    held = add(tree, [0])
    for length in range(2, 200):
        longer = add(tree, range(length))
        tree.unlock(held)  # only now, as a lease does
        held = longer
        assert len(list(held.path())) <= 3
    assert list(held.path_slots()) == list(range(199))
    tree.unlock(held)
    assert sorted(tree.evict(tree.evictable)) == list(range(199))
    assert not all_nodes(tree)


def test_a_node_that_is_held_or_branches_stays():
    tree = RadixTree()
    held = add(tree, [1, 2])
    for tokens in ([1, 2, 3, 4], [1, 2, 3, 5], [1, 2, 3, 4, 6], [1, 2, 3, 4, 6]):
        tree.unlock(add(tree, tokens))
    assert [list(node.tokens) for node in all_nodes(tree)] == [[1, 2], [3], [4, 6], [5]]
    assert all_nodes(tree)[0] is held


def test_hidden_branches_stay_apart_when_their_first_nodes_are_gone():
    tree = RadixTree()
    ends = []
    for first in range(0, 100, 2):
        top = add(tree, [first])
        tree.unlock(add(tree, [first, first + 1]))
        tree.hide(top)
        end, _ = tree.descend(top, array("i", [first + 1]), salt="")
        del top
        ends.append(end)
    assert all_nodes(tree) == ends
    assert tree.match_length(array("i", [0, 1]), salt="") == 0
