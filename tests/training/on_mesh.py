"""Trains each case in the JSON argument in one process, and prints how the last state was split."""

import json
import sys

import jax

from bertgpt.cli import main
from bertgpt.training import first_state

find = first_state.find
shares = []


def spy(*arguments):
    position = find(*arguments)
    # A token shift has a few vectors in each layer, which are split as other vectors are.
    leaves = [
        leaf for path, leaf in jax.tree.leaves_with_path(position.state) if "_shift" not in jax.tree_util.keystr(path)
    ]
    matrices = [leaf for leaf in leaves if leaf.ndim == 3]
    shares.append(sorted({leaf.size // leaf.addressable_shards[0].data.size for leaf in matrices}))
    return position


first_state.find = spy
for case in json.loads(sys.argv[1]):
    assert main(case) == 0
print(json.dumps(shares))
