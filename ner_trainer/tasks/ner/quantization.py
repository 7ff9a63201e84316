"""Quantize an ONNX graph to int8, with standard operators alone.

Each subword's activations are rounded by their own range. So no text affects another in its batch, and nothing is
clipped in text that is unlike the training data.

A few channels are far larger than the rest in every subword, above all in RoBERTa, and would set the range alone.
Those are scaled down, and their weights up, as in SmoothQuant (arXiv 2211.10438). That halves RoBERTa's error.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnxscript import ir
from onnxscript.optimizer import remove_unused_nodes

MAX_INT8 = 127
# x86 processors without VNNI add two products in 16 bits, where 2 x 255 x 64 fits and more saturates into noise.
# With weights this small, every processor and runtime can use its fastest instructions, and gets the same sums.
MAX_WEIGHT = 64
ZERO_POINT = np.uint8(128)  # unsigned activations with signed weights are what processors have instructions for
MIN_RANGE = np.float32(1e-12)  # so that a row of zeros is not divided by zero
MIN_OUTLIER = 8  # times the median channel. Below that, smoothing is not worth its pass over the activations

# For each matrix of weights, under its `_key_of`: the number that each channel of its input is divided by.
Smoothing = Mapping[bytes, NDArray[np.float32]]


def find_smoothing(model: torch.nn.Module, run: Callable[[], object]) -> Smoothing:
    """Watch the inputs of the model's linear layers while `run` calls it, and choose scales for those with outliers."""
    largest: dict[torch.nn.Linear, torch.Tensor] = {}

    def watch(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        """Keep the largest magnitude of each channel."""
        channels = inputs[0].flatten(0, -2).abs().amax(0)
        largest[layer] = torch.maximum(channels, largest.get(layer, channels))

    # Layers that narrow, as a feed-forward block's second does, are skipped: scaling their wide input gains little.
    layers = [it for it in model.modules() if isinstance(it, torch.nn.Linear) and it.in_features <= it.out_features]
    hooks = [layer.register_forward_pre_hook(watch) for layer in layers]
    with torch.no_grad():
        run()
    for hook in hooks:
        hook.remove()
    ratios = {layer: channels / channels.median().clamp(min=float(MIN_RANGE)) for layer, channels in largest.items()}
    return {
        _key_of(layer.weight.detach().numpy().T): ratio.clamp(min=1).sqrt().numpy()
        for layer, ratio in ratios.items()
        if ratio.max() > MIN_OUTLIER
    }


def _key_of(matrix: NDArray[np.float32]) -> bytes:
    """Return a key for a weight matrix (inputs x outputs): its first column. The exporter drops weights' names."""
    return matrix[:, 0].tobytes()


def quantize(model: ir.Model, smoothing: Smoothing) -> None:
    """Replace the model's products with weights, and its embedding tables, by int8 ones."""
    quantizer = _Quantizer(model.graph, smoothing)
    for node in list(model.graph):
        quantizer.replace(node)
    remove_unused_nodes(model)


class _Quantizer:
    """Rewrites a graph one node at a time."""

    def __init__(self, graph: ir.Graph, smoothing: Smoothing) -> None:
        self.graph, self.smoothing = graph, smoothing
        self.nodes: list[ir.Node] = []  # those that will replace the current node
        # A layer's queries, keys and values share an input, and ALBERT's layers share their weights.
        self.activations: dict[tuple[ir.Value, bytes], tuple[ir.Value, ir.Value]] = {}
        self.weights: dict[tuple[ir.Value, bool], tuple[ir.Value, ir.Value]] = {}

    def replace(self, node: Any) -> None:
        """Replace a node by its int8 form, if it has one."""
        self.nodes, attribute = [], node.attributes
        if node.op_type == "MatMul" and _is_matrix(node.inputs[1]):
            result = self._multiply(*node.inputs, transposed=False)
        elif node.op_type == "Gemm" and _is_matrix(node.inputs[1]) and _is_linear_layer(node):
            result = self._multiply(*node.inputs[:2], transposed=bool(attribute.get_int("transB", 0)))
            for bias in filter(None, node.inputs[2:]):
                result = self._add("Add", result, bias)
        elif node.op_type == "Gather" and _is_matrix(node.inputs[0]) and not attribute.get_int("axis", 0):
            result = self._look_up(*node.inputs)
        else:
            return
        ir.convenience.replace_nodes_and_values(self.graph, node, [node], self.nodes, node.outputs, [result])

    def _multiply(self, activations: ir.Value, weights: Any, *, transposed: bool) -> ir.Value:
        """Multiply in integers, and scale the sums back by each column's range and each row's."""
        matrix = weights.const_value.numpy().T if transposed else weights.const_value.numpy()
        scales = self.smoothing.get(_key_of(matrix))
        if (key := (activations, b"" if scales is None else scales.tobytes())) not in self.activations:
            if scales is not None:
                activations = self._add("Mul", activations, 1 / scales)
            largest = self._add("ReduceMax", self._add("Abs", activations), np.array([-1]))
            ranges = self._add("Max", largest, MIN_RANGE)
            scaled = self._add("Mul", activations, self._add("Div", np.float32(MAX_INT8), ranges))
            # A cast cuts the fraction off, so add a half. onnxruntime 1.23 lacks opset 23's QuantizeLinear.
            shifted = self._add("Add", scaled, np.float32(ZERO_POINT + 0.5))
            rounded = self._add("Cast", shifted, to=ir.DataType.UINT8)
            self.activations[key] = rounded, ranges
        if (weights, transposed) not in self.weights:
            integers, steps = _round(matrix if scales is None else matrix * scales[:, None], MAX_WEIGHT, axis=0)
            self.weights[weights, transposed] = self._constant(integers), self._constant(steps[0] / MAX_INT8)
        (rounded, ranges), (columns, column_steps) = self.activations[key], self.weights[weights, transposed]
        sums = self._add("Cast", self._add("MatMulInteger", rounded, columns, ZERO_POINT), to=ir.DataType.FLOAT)
        return self._add("Mul", self._add("Mul", sums, column_steps), ranges)

    def _look_up(self, table: Any, ids: ir.Value) -> ir.Value:
        """Look up rows of integers, and scale each back by its own range."""
        integers, steps = _round(table.const_value.numpy(), MAX_INT8, axis=1)
        rows = self._add("Cast", self._add("Gather", integers, ids), to=ir.DataType.FLOAT)
        return self._add("Mul", rows, self._add("Gather", steps, ids))

    def _add(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a node, and return its output. Inputs that are NumPy values become constants."""
        values = [value if isinstance(value, ir.Value) else self._constant(value) for value in inputs]
        self.nodes.append(node := ir.node(operator, values, attributes))
        return node.outputs[0]

    def _constant(self, array: Any) -> ir.Value:
        """Store an array in the graph."""
        name = f"int8_constant_{len(self.graph.initializers)}"
        self.graph.register_initializer(value := ir.Value(name=name, const_value=ir.tensor(np.array(array, order="C"))))
        return value


def _is_matrix(value: ir.Value) -> bool:
    """Tell whether a value is a constant matrix of float32."""
    tensor = value.const_value
    return tensor is not None and len(tensor.shape) == 2 and tensor.dtype == ir.DataType.FLOAT


def _is_linear_layer(gemm: ir.Node) -> bool:
    """Tell whether a Gemm neither transposes its input nor scales anything."""
    scales = (gemm.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    return not gemm.attributes.get_int("transA", 0) and all(scale == 1 for scale in scales)


def _round(matrix: NDArray[np.float32], largest: int, axis: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Round a matrix so that along `axis` it reaches `largest`. Return the integers, and what one step is worth."""
    steps = np.maximum(np.abs(matrix).max(axis, keepdims=True), MIN_RANGE) / np.float32(largest)
    return np.rint(matrix / steps).astype(np.int8), steps
