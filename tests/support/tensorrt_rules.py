"""What TensorRT 10.3's ONNX parser takes, as far as ovdet's graphs need it.

TensorRT-RTX's builder has a newer parser, and TensorRT's own needs a GPU, so neither can show these faults here. The
rules come from onnx-tensorrt's operator table, checkers and changelog. Look an operator up there before adding it.
"""

import onnx
from onnx import TensorProto, numpy_helper

ANY = None
_WINDOW = {"auto_pad": ["NOTSET"], "kernel_shape": ANY, "pads": ANY, "strides": ANY}
_POOL = _WINDOW | {"ceil_mode": ANY, "dilations": [[1, 1]]}
_REDUCE = {"keepdims": ANY, "noop_with_empty_axes": [0]}
_TYPES = [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL]
_PLAIN = """Abs Add And Clip Cos Div Equal Erf Exp Expand Floor Greater GreaterOrEqual Identity Less LessOrEqual Log
    MatMul Max Min Mul Neg Not Or Pow Reciprocal Relu Sigmoid Sin Slice Sqrt Squeeze Sub Tanh Tile Unsqueeze Where"""
# Each operator's attributes, and the values that are read rightly. The parser ignores some others without a word.
ATTRIBUTES = {name: {} for name in _PLAIN.split()} | {
    "Einsum": {"equation": ["bhwc,hkc->bhwk", "bhwc,wkc->bhwk"]},  # SAM has these; no ellipsis or diagonal is read
    **{name: {"axis": ANY} for name in ("Concat", "Gather", "GatherElements", "Softmax")},
    **{name: {"axis": ANY} for name in ("QuantizeLinear", "DequantizeLinear")},
    **dict.fromkeys(("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"), _REDUCE),
    **{name: _WINDOW | {"dilations": ANY, "group": ANY, "output_padding": ANY} for name in ("Conv", "ConvTranspose")},
    "AveragePool": _POOL | {"count_include_pad": ANY},
    "Cast": {"to": _TYPES},
    "Elu": {"alpha": ANY},
    "GatherND": {"batch_dims": [0]},
    "Gelu": {"approximate": ["none", "tanh"]},
    "Gemm": dict.fromkeys(("alpha", "beta", "transA", "transB"), ANY),
    "GridSample": {"align_corners": ANY, "mode": ["bilinear", "nearest"], "padding_mode": ["zeros", "border"]},
    "InstanceNormalization": {"epsilon": ANY},
    "LayerNormalization": {"axis": ANY, "epsilon": ANY, "stash_type": [TensorProto.FLOAT]},
    "MaxPool": _POOL | {"storage_order": [0]},
    "Pad": {"mode": ["constant", "edge", "reflect"]},
    "Reshape": {"allowzero": ANY},
    "Resize": {
        "antialias": [0],
        "coordinate_transformation_mode": ["align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"],
        "cubic_coeff_a": ANY,
        "exclude_outside": [0],
        "extrapolation_value": [0],
        "keep_aspect_ratio_policy": ["stretch"],
        "mode": ["nearest", "linear", "cubic"],
        "nearest_mode": ANY,
    },
    "Split": {"axis": ANY, "num_outputs": ANY},
    "TopK": {"axis": ANY, "largest": ANY, "sorted": ANY},
    "Transpose": {"perm": ANY},
}
# The inputs that must be constants.
_CONSTANT = {name: [1] for name in ATTRIBUTES if name.startswith("Reduce")}
_CONSTANT |= {"Squeeze": [1], "Unsqueeze": [1], "TopK": [1], "Pad": [3], "QuantizeLinear": [1, 2]}
_LARGEST_K = 3840


def faults(path):
    """Each reason why TensorRT 10.3 would refuse or misread the graph in an ONNX file."""
    model = onnx.load(path, load_external_data=False)
    constants = {each.name: each for each in model.graph.initializer}
    as_bytes = {each.name for each in model.graph.input if each.type.tensor_type.elem_type == TensorProto.UINT8}
    found = {f"opset {each.version}" for each in model.opset_import if not each.domain and each.version > 20}
    for node in model.graph.node:
        kind, inputs = node.op_type, dict(enumerate(node.input))
        if kind not in ATTRIBUTES or node.domain:
            found.add(kind)
            continue
        for attribute in node.attribute:
            value, allowed = onnx.helper.get_attribute_value(attribute), ATTRIBUTES[kind].get(attribute.name, [])
            value = value.decode() if isinstance(value, bytes) else value
            if allowed is not ANY and value not in allowed:
                found.add(f"{kind} with {attribute.name}={value}")
        if any(inputs.get(index) and inputs[index] not in constants for index in _CONSTANT.get(kind, ())):
            found.add(f"{kind} with a setting that is not constant")
        elif kind == "TopK" and numpy_helper.to_array(constants[inputs[1]]).item() > _LARGEST_K:
            found.add("TopK with too large a K")
        if kind.endswith("Linear") and constants[inputs[2]].data_type != TensorProto.INT8:
            found.add(f"{kind} that is not INT8")
        if as_bytes & set(node.input) and (kind != "Cast" or node.attribute[0].i not in _TYPES[:2]):
            found.add(f"{kind} on uint8")
        if kind in ("MaxPool", "LayerNormalization") and len(node.output) > 1:
            found.add(f"{kind} with a second output")
    return sorted(found)
