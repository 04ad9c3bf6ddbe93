"""On random trees of objects, a rename does to the graph what it does to plain names."""

import os
import random

import pytest
from checkpoint.making import VALUE, write

from tensorlift import InputError, checkpoint
from tensorlift.checkpoint import _objects
from tensorlift.checkpoint._format import OBJECT_GRAPH

SEEDS = int(os.environ.get("TENSORLIFT_SEEDS", "12")) * 10


def path(draw, shortest):
    return "/".join(draw.choices("abc", k=draw.randint(shortest, 3)))


def graph_of(names, aliases, draw):
    """Some objects get a second name, which may also close a loop."""
    nodes, numbers = [{"children": []}], {"": 0}
    for name in names:
        above = ""
        for part in name.split("/"):
            here = _objects.below(above, part)
            if numbers.setdefault(here, len(nodes)) == len(nodes):
                nodes.append({"children": []})
                nodes[numbers[above]]["children"].append(
                    {"local_name": part, "node_id": numbers[here]}
                )
            above = here
        nodes[numbers[name]]["attributes"] = [{"checkpoint_key": name + VALUE}]
    holders = [node for node in nodes if "attributes" not in node]
    for count in range(aliases):
        edge = {"local_name": f"alias{count}", "node_id": draw.randrange(len(nodes))}
        draw.choice(holders)["children"].append(edge)
    return _objects._Graph(nodes=nodes).SerializeToString()


def outcome(source, destination, **rules):
    try:
        prefix = checkpoint.rename(source, destination, **rules).destination
    except InputError:
        return None
    assert checkpoint.verify(prefix).passed
    found = checkpoint.open(prefix)
    return {name.removesuffix(VALUE): int(found[name]) for name in found if name != OBJECT_GRAPH}


@pytest.mark.parametrize("batch", range(2))
def test_objects_and_names_agree(tmp_path, batch):
    renamed = 0
    for seed in range(batch, SEEDS, 2):
        draw, folder = random.Random(seed), tmp_path / str(seed)
        names = sorted({f"{path(draw, 1)}/{draw.choice('xyz')}" for _ in range(4)})
        olds = [
            "/".join(name.split("/")[: draw.randint(0, 3)]) for name in draw.choices(names, k=2)
        ]
        scopes = {old: f"{path(draw, 0)}/{'y' * (old in names)}" for old in olds}
        rules = {"scopes": scopes, "keep_old": draw.random() < 0.2}
        values = {name: number for number, name in enumerate(names)}
        objects = {name + VALUE: value for name, value in values.items()}
        objects[OBJECT_GRAPH] = graph_of(names, aliases := draw.choice([0, 0, 1, 2]), draw)
        expected = outcome(write(folder / "names", values), folder / "a", **rules)
        found = outcome(write(folder / "objects", objects), folder / "b", **rules)
        # Second names give a rule more to match, and more to collide with.
        assert found == expected or (aliases and None in (found, expected)), seed
        renamed += found is not None
    assert renamed > SEEDS / 8
