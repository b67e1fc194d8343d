"""The structures and constants of csrc/api.h."""

from ctypes import Structure, Union, c_char_p, c_float, c_int32, c_int64, c_void_p
from enum import IntEnum

import numpy as np

from gpt3dist.ops.weight import BFLOAT16

PAD = 16
GROUP_INFO_BYTES = 12
BARRIER_BYTES = 128

Status = IntEnum("Status", "OK BAD_PLAN BAD_METADATA OUT_OF_MEMORY ABORTED", start=0)
Format = IntEnum("Format", "F32 F16 BF16 I8 I4 F64 COMPRESSED", start=0)
Scaling = IntEnum("Scaling", "SYMMETRIC OFFSET FP4 NESTED", start=0)
Encoding = IntEnum(
    "Encoding",
    "PLAIN INT8_BYTES FP8_BYTES NIBBLES Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K Q6_K GGUF_MXFP4",
    start=0,
)
NormKind = IntEnum("NormKind", "NONE LAYER RMS", start=0)
OpKind = IntEnum(
    "OpKind",
    "WORDS POSITIONS LINEAR REDUCE ADD_NORM ATTENTION TAKE_OUTPUTS REFINE SYNC EXPERTS "
    "CLAMP SOFTCAP HEAD_SQUARES NORM_ACROSS_HEADS LORA_SHRINK LORA_EXPAND",
    start=0,
)
FORMATS = {
    np.dtype(np.float32): Format.F32,
    np.dtype(np.float16): Format.F16,
    BFLOAT16: Format.BF16,
    np.dtype(np.int8): Format.I8,
}

CHOICE = np.dtype([("parent", "i4"), ("token", "i4"), ("score", "f4"), ("logprob", "f4")])


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def fields(*groups: tuple[type, str]) -> list[tuple[str, type]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Buffer(Structure):
    _fields_ = fields(
        (c_void_p, "data"),
        (c_int64, "stride"),
        (c_int32, "format width group_size outputs_only outlier hadamard"),
        (c_void_p, "gain order"),
    )


class Coding(Structure):
    _fields_ = fields((c_int32, "bits scaling run"))


class StoredMatrix(Structure):
    _fields_ = fields(
        (c_void_p, "data scales"),
        (c_int64, "row_stride input_stride"),
        (c_int32, "format rows encoding"),
        (Coding, "coding"),
        (c_int32, "row_bytes held skip groups group_size"),
        (c_void_p, "group_index group_scales group_offsets"),
        (c_int64, "scale_row_stride scale_stride"),
    )


class Matrix(Structure):
    _fields_ = fields(
        (c_void_p, "data"),
        (c_int32, "format outputs inputs group_size exact gated hadamard"),
        (Coding, "coding"),
        (c_int32, "search"),
        (c_void_p, "gain order"),
    )


class Norm(Structure):
    _fields_ = fields((c_void_p, "gain bias"), (c_float, "epsilon"), (c_int32, "kind"))


class Attention(Structure):
    _fields_ = fields(
        (c_void_p, "memory"),
        (c_int64, "page_stride"),
        (c_void_p, "first_head rotation"),
        (Norm, "query_norm key_norm"),
        (c_float, "scale"),
        (c_int32, "format head_size kv_heads window pairs interleaved kv_group"),
    )


class Peers(Structure):
    _fields_ = fields(
        (c_void_p, "barrier sums"), (c_int64, "slot_stride"), (c_int32, "rank size may_spin")
    )


class ScoreAdjustments(Structure):
    _fields_ = fields(
        (c_void_p, "slopes sinks"), (c_float, "softcap alibi_scale"), (c_int32, "alibi_bf16")
    )


class HeadsNorm(Structure):
    _fields_ = fields((c_int32, "first count total first_kv copied_kv"))


class _Details(Union):
    _fields_ = fields((Peers, "peers"), (ScoreAdjustments, "scores"), (HeadsNorm, "heads"))


class _Layer(Union):
    _fields_ = fields((Attention, "attention"), (c_void_p, "experts lora"))


class Op(Structure):
    _anonymous_ = ("layer", "details")
    _fields_ = fields(
        (c_int32, "kind activation first_id"),
        (c_float, "factor"),
        (Buffer, "input residual out out_f32 total"),
        (Matrix, "matrix"),
        (StoredMatrix, "table"),
        (c_void_p, "bias"),
        (Norm, "norm"),
        (_Layer, "layer"),
        (_Details, "details"),
    )


class Bounds(Structure):
    _fields_ = fields((c_int32, "rows outputs positions pages"))


class SamplingMetadata(Structure):
    _fields_ = fields(
        (c_char_p, "records ids masks"),
        (c_int32, "count id_count mask_count bias_count"),
        (c_char_p, "biases"),
    )


class Kernels(Structure):
    """The start of csrc/runtime.h's table."""

    _fields_ = fields((c_char_p, "name"), (c_int32, "panel_width bf16_inputs"))
