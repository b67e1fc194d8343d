"""Packing experts, and describing a layer of them to csrc/kernels/experts.h."""

from collections.abc import Sequence
from ctypes import POINTER, Structure, addressof, c_float, c_int32, c_void_p
from dataclasses import replace

import numpy as np

from gpt3dist.ops.experts import Experts, ExpertWeights
from gpt3dist.ops.interface import ACTIVATIONS
from gpt3dist.ops.native import abi
from gpt3dist.ops.native.stored import address
from gpt3dist.ops.native.tape import Rows, Slot, Tape, input_form
from gpt3dist.ops.native.weights import Packed, Packer
from gpt3dist.ops.weight import Weight


class _Bank(Structure):
    """csrc/experts.h's ExpertBank."""

    _fields_ = abi.fields(
        (POINTER(abi.Matrix), "up down"),
        (c_void_p, "up_bias down_bias"),
        (abi.Buffer, "input hidden"),
        (c_void_p, "squares"),
    )


class _Layer(Structure):
    """csrc/experts.h's Experts."""

    _fields_ = abi.fields(
        (_Bank, "routed shared"),
        (abi.Matrix, "router shared_gate"),
        (c_void_p, "router_bias choice_bias"),
        (c_float, "scale"),
        (c_int32, "top_k sigmoid renormalize groups top_groups group_score_experts"),
    )


def pack_experts(
    packer: Packer, parts: Sequence[Weight], count: int, gated: bool, chunk: int
) -> list[Packed]:
    each = len(parts) // count
    return packer.pack_alike(
        [parts[i : i + each] for i in range(0, len(parts), each)], gated, chunk
    )


def record_experts(
    tape: Tape, x: Rows, layer: Experts, kind: abi.Format, calibrating: bool
) -> Rows:
    """`kind` is the format in which the experts' matmuls read activations."""
    routing = layer.routing
    described = _Layer(
        routed=_bank(layer.routed, kind, calibrating),
        router=layer.router.matrix,
        router_bias=address(layer.router_bias),
        choice_bias=address(layer.choice_bias),
        scale=routing.scale,
        top_k=routing.top_k,
        sigmoid=routing.scoring == "sigmoid",
        renormalize=routing.renormalize,
        groups=routing.groups,
        top_groups=routing.top_groups,
        group_score_experts=routing.group_score_experts,
    )
    if layer.shared:
        described.shared = _bank(layer.shared, kind, calibrating)
    if layer.shared_gate:
        described.shared_gate = layer.shared_gate.matrix
    tape.keep.append(described)
    op = abi.Op(abi.OpKind.EXPERTS, ACTIVATIONS[layer.activation].native_code)
    op.experts = addressof(described)
    if layer.chosen is not None:
        row_bytes = layer.chosen.strides[0]
        op.total = abi.Buffer(address(layer.chosen), row_bytes, abi.Format.F32, routing.top_k)
    out = Rows(x.width, x.outputs_only, exact=True)
    tape.add(op, {"input": x.floats()}, out=out)
    return out


def _bank(weights: ExpertWeights, kind: abi.Format, calibrating: bool) -> _Bank:
    up, down = (
        (abi.Matrix * len(packed))(*(expert.matrix for expert in packed))
        for packed in (weights.up, weights.down)
    )
    layouts = (
        # `experts_up` applies each expert's own order.
        replace(Slot(matrix.inputs, False, *input_form(kind, matrix)), order=None).buffer()
        for matrix in (up[0], down[0])
    )
    bank = _Bank(up, down, address(weights.up_bias), address(weights.down_bias), *layouts)
    if calibrating and weights.down[0].sources:
        squares = np.zeros((len(down), abi.round_up(down[0].inputs, abi.PAD)), np.float32)
        bank.squares = address(squares)
        for expert, row in zip(weights.down, squares, strict=True):
            expert.squares = row
    return bank
