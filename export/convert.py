"""PyTorch module -> ONNX, and the small graph edits that the precision passes share."""

import ast
import logging
import warnings

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import optimizer
from torch import Tensor

from export.spec import GraphSpec

_OPSET = 20  # has GridSample, LayerNormalization and Gelu, and not yet the Attention that TensorRT refuses


def to_onnx(spec: GraphSpec, inputs: dict[str, Tensor]) -> ir.Model:
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            spec.module,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(spec.outputs),
            opset_version=_OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    # With no size limit, everything that does not depend on the input is computed now.
    optimizer.optimize(program.model, input_size_limit=2**40, output_size_limit=2**40)
    for node in program.model.graph:
        # TensorRT knows this mode only by its older name, and takes "linear" for nearest. It is everybody's default.
        if node.op_type == "GridSample" and node.attributes.get_string("mode") == "linear":
            del node.attributes["mode"]
    return program.model


def module_path(node: ir.Node) -> str:
    """The dotted path of the PyTorch module that a node came from, which is the same in a batch's graph."""
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    return scopes[-2].removeprefix("batched").removeprefix(".") if len(scopes) > 1 else ""


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = ir.convenience.get_const_tensor(value) if value is not None else None
    return None if tensor is None else tensor.numpy()


def initializer(graph: ir.Graph, array: np.ndarray) -> ir.Value:
    value = ir.val(f"constant_{len(graph.initializers)}", const_value=ir.tensor(array))
    value.dtype, value.shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
    graph.register_initializer(value)
    return value


def insert_before(node: ir.Node, operator: str, inputs: list[ir.Value], **attributes: int) -> ir.Value:
    """Add a node just ahead of `node`. Returns its output."""
    added = ir.node(operator, inputs, attributes)
    node.prepend(added)
    return added.outputs[0]
