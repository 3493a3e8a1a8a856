"""Prints the meshes and shapes at which a sharded gather, or its gradient, differs from NumPy's."""

import itertools
import json

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from bertgpt.devices import sharding
from bertgpt.model import partition
from bertgpt.model.layers import embedding_lookup
from bertgpt.model.transformer import _take_positions
from bertgpt.settings import MeshShape

MESHES = [(1, 2, 2, 2), (2, 2, 2, 1)]
SHAPES = [(16, 16, 440), (8, 32, 64), (8, 8, 441)]  # The partitioner chooses its method by the arrays' sizes.
WIDTH = 32
draw = np.random.default_rng(0)


def agrees(mesh, gather, operand, operand_axes, indices, numpy_index):
    cotangent = draw.normal(size=operand[numpy_index].shape).astype("float32")
    expected_gradient = np.zeros_like(operand)
    np.add.at(expected_gradient, numpy_index, cotangent)

    def value_and_gradient(operand, indices):
        with sharding.using(mesh):
            operand = partition.constrain(operand, *operand_axes)
            value, backward = jax.vjp(lambda operand: gather(operand, indices), operand)
            return value, *backward(cotangent)

    shardings = NamedSharding(mesh, PartitionSpec()), sharding.by_rows(mesh)
    value, gradient = jax.jit(value_and_gradient, in_shardings=shardings)(operand, indices)
    return np.array_equal(value, operand[numpy_index]) and np.allclose(gradient, expected_gradient, atol=1e-4)


def token_embeddings(table, ids):
    return embedding_lookup(table, ids, "vocab")


wrong = []
for sizes, (rows, length, vocabulary) in itertools.product(MESHES, SHAPES):
    mesh = sharding.make_mesh(MeshShape(*sizes))
    table = draw.normal(size=(vocabulary, WIDTH)).astype("float32")
    ids = draw.integers(vocabulary, size=(rows, length))
    if not agrees(mesh, token_embeddings, table, ("vocab", "embed"), ids, ids):
        wrong.append(["embedding", sizes, rows, length])

    hidden = draw.normal(size=(rows, length, WIDTH)).astype("float32")
    at = draw.integers(length, size=(rows, length // 2))
    if not agrees(mesh, _take_positions, hidden, ("batch", "length", "stream"), at, (np.arange(rows)[:, None], at)):
        wrong.append(["positions", sizes, rows, length])
print(json.dumps(wrong))
