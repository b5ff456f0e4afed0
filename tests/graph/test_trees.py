from collections import namedtuple

import pytest

import axfuse as af
from axfuse.graph.trees import flatten, flatten_request, map_leaves

Pair = namedtuple("Pair", "left right")


def test_a_tree_is_rebuilt_around_new_leaves():
    tree = {"b": [1, (2, None)], "a": Pair(3, {}), 7: "text"}
    leaves, structure = flatten(tree)
    assert leaves == [1, 2, 3, "text"]
    assert structure.paths() == ["b.0", "b.1.0", "a.left", "7"]
    doubled = map_leaves(lambda leaf: leaf * 2, tree)
    assert doubled == {"b": [2, (4, None)], "a": Pair(6, {}), 7: "texttext"}
    assert isinstance(doubled["a"], Pair)
    assert flatten(doubled)[1] == structure


def test_only_a_flat_tuple_is_answered_with_a_list():
    for asked, answered in [((1, 2), [1, 2]), ((1, (2,)), (1, (2,))), (Pair(1, 2), Pair(1, 2)), (1, 1)]:
        leaves, structure = flatten_request(asked)
        assert structure.rebuild(leaves) == answered


def test_another_tree_is_read_in_the_structures_order():
    _, structure = flatten({"h": (1, 2), "c": 3})
    assert structure.leaves_of({"c": 6, "h": [4, 5]}) == [4, 5, 6]
    with pytest.raises(af.Error, match=r"carry\['h'\] must be a tuple or list of 2, but is a single value"):
        structure.leaves_of({"c": 6, "h": 4}, "carry")
    with pytest.raises(af.Error, match=r"must be a dict with the keys \['h', 'c'\]"):
        structure.leaves_of({"c": 6})


def test_a_tree_that_holds_itself_is_refused():
    tree = []
    tree.append(tree)
    with pytest.raises(af.Error, match="hold itself"):
        flatten(tree)
