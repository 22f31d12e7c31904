"""The numbers that TensorFlow Lite's schema gives to operators, types and options."""

from __future__ import annotations

from typing import Any

from tensorsmith.frontends.tflite.flatbuffer import Table

_OPERATORS = """
ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6
RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM
EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND
TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN
EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX
MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV
SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT
REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV
REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU
SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU
REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL
PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS
HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE
READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM
MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX
UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT
STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM
STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM
STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS
STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM
STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT
STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT
STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA
STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER
STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE
STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
"""
_TYPES = """
float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64
resource variant uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
"""
OPERATORS, TYPES = dict(enumerate(_OPERATORS.split())), dict(enumerate(_TYPES.split()))

# For the operators that share a table of options: its number, and its fields in order. A field is
# `name:type=default`, with a type of `struct` or "v" for a list of them. The usual is `:i=0`.
_WINDOW = "padding:b stride_w stride_h"
_OPTIONS = {
    "CONV_2D": (1, f"{_WINDOW} activation:b dilation_w=1 dilation_h=1"),
    "DEPTHWISE_CONV_2D": (2, f"{_WINDOW} multiplier activation:b dilation_w=1 dilation_h=1"),
    "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D": (5, f"{_WINDOW} filter_w filter_h activation:b"),
    "FULLY_CONNECTED": (8, "activation:b weights_format:b keep_dims:?"),
    "SOFTMAX": (9, "beta:f"),
    "CONCATENATION": (10, "axis activation:b"),
    "ADD": (11, "activation:b"),
    "L2_NORMALIZATION": (12, "activation:b"),
    "LOCAL_RESPONSE_NORMALIZATION": (13, "radius bias:f alpha:f beta:f"),
    "RESIZE_BILINEAR": (15, "height width align_corners:? half_pixel:?"),
    "RESHAPE": (17, "shape:vi"),
    "SPACE_TO_DEPTH": (19, "block"),
    "MUL": (21, "activation:b"),
    "GATHER": (23, "axis batch_dims"),
    "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL": (27, "keep_dims:?"),
    "SUB": (28, "activation:b"),
    "DIV": (29, "activation:b"),
    "SQUEEZE": (30, "axes:vi"),
    "STRIDED_SLICE": (32, "begin_mask end_mask ellipsis_mask new_axis_mask shrink_mask offset:?"),
    "TRANSPOSE_CONV": (49, f"{_WINDOW} activation:b"),
    "FAKE_QUANT": (58, "low:f high:f bits narrow:?"),
    "PACK": (59, "count axis"),
    "ONE_HOT": (61, "axis"),
    "UNPACK": (64, "count axis"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (
        71,
        "cell_activation:b cell_clip:f projection_clip:f time_major:? asymmetric:? diagonal:?",
    ),
    "RESIZE_NEAREST_NEIGHBOR": (74, "align_corners:? half_pixel:?"),
    "LEAKY_RELU": (75, "alpha:f"),
    "MIRROR_PAD": (77, "symmetric:b"),
    "REVERSE_SEQUENCE": (87, "time_axis batch_axis"),
    "IF": (92, "then otherwise"),
    "WHILE": (93, "condition body"),
    "DEPTH_TO_SPACE": (94, "block"),
    "BATCH_MATMUL": (101, "adjoint_x:? adjoint_y:?"),
    "CUMSUM": (102, "exclusive:? reverse:?"),
    "CALL_ONCE": (103, "body"),
    "CONV_3D CONV_3D_TRANSPOSE": (
        106,
        "padding:b stride_d stride_w stride_h activation:b dilation_d=1 dilation_w=1 dilation_h=1",
    ),
    "VAR_HANDLE": (111, "container:vB name:vB"),
    "BUCKETIZE": (115, "boundaries:vf"),
    "GELU": (116, "approximate:?"),
    # The schema ran out of numbers, and has a second list of tables.
    "STABLEHLO_COMPOSITE": (21, "name:vB body"),
}
OPTIONS = {name: entry for names, entry in _OPTIONS.items() for name in names.split()}


def read_options(name: str, operator: Table) -> dict[str, Any]:
    """An operator without its table has the defaults."""
    number, fields = OPTIONS.get(name, (0, ""))
    slot = 11 if name.startswith("STABLEHLO") else 3
    table = operator.table(slot + 1) if operator.scalar(slot, "B") == number else None
    options: dict[str, Any] = {}
    for at, field in enumerate(fields.split()):
        typed, _, default = field.partition("=")
        key, _, code = typed.partition(":")
        if code.startswith("v"):
            options[key] = table.numbers(at, code[1]) if table else ()
        else:
            usual = int(default or 0)
            options[key] = table.scalar(at, code or "i", usual) if table else usual
    return options
