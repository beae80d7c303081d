"""Writes graphs small: narrow weights where arithmetic stays wide, and one copy of what a part's graphs share."""

import hashlib
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from export.convert import initializer, insert_before

Stored = dict[bytes, tuple[str, int]]  # the hash of a tensor's bytes -> the file that holds them, and where

_INLINE_BYTES = 1024
_ALIGNMENT = 64
_LARGE = 2**16  # values in a tensor that is worth narrowing


def compact(model: ir.Model, *, byte_tables: bool) -> None:
    """Store large fp32 weights in 16 bits, and with `byte_tables` the rows of embedding tables in 8."""
    graph = model.graph
    for value in list(graph.initializers.values()):
        assert value.const_value is not None
        if value.dtype != ir.DataType.FLOAT or value.const_value.size < _LARGE:
            continue
        weights = value.const_value.numpy()
        for node, index in list(value.uses()):
            if node.op_type == "Gather":  # only the rows that are looked up are widened
                _gather_narrow(node, weights, byte_tables)
            else:
                node.replace_input_with(index, _widened(node, initializer(graph, weights.astype(np.float16))))


def _widened(node: ir.Node, value: ir.Value) -> ir.Value:
    return insert_before(node, "Cast", [value], to=ir.DataType.FLOAT)


def _gather_narrow(node: ir.Node, table: np.ndarray, as_bytes: bool) -> None:
    def rows(array: np.ndarray) -> ir.Value:
        assert node.graph is not None and node.inputs[1] is not None
        return insert_before(node, "Gather", [initializer(node.graph, array), node.inputs[1]])

    if as_bytes:
        steps = np.abs(table).max(1, keepdims=True).clip(1e-12) / 127
        found = insert_before(node, "Mul", [_widened(node, rows((table / steps).round().astype(np.int8))), rows(steps)])
    else:
        found = _widened(node, rows(table.astype(np.float16)))
    ir.convenience.replace_all_uses_with(node.outputs[0], found)


def save(model: ir.Model, path: Path, earlier: Stored | None = None) -> Stored:
    """Write `path` and, beside it, a `.weights` file of the tensors that are not among the `earlier` ones.

    Returns where each of the model's large tensors lies. Source paths and stack traces are left out.
    """
    model, stored = model.clone(), {}
    for node in model.graph:
        node.metadata_props.clear()
    model.graph.metadata_props.clear()
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    with path.with_suffix(".weights").open("wb") as file:
        for name, value in model.graph.initializers.items():
            tensor = value.const_value
            assert tensor is not None
            if tensor.nbytes <= _INLINE_BYTES:
                continue
            key = hashlib.sha256(content := tensor.tobytes()).digest()
            if earlier and key in earlier:
                stored[key] = earlier[key]
            elif key not in stored:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                stored[key] = Path(file.name).name, file.tell()
                file.write(content)
            value.const_value = ir.ExternalTensor(
                *stored[key],
                tensor.nbytes,
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=name,
                base_dir=path.parent,
            )
    if not path.with_suffix(".weights").stat().st_size:
        path.with_suffix(".weights").unlink()
    ir.save(model, path)
    return stored
