"""The attributes of MXNet's operators. Any other is of a fork, and may well change the result."""

from __future__ import annotations

import re

from tensorsmith.common.errors import ModelError
from tensorsmith.frontends.mxnet.symbol import Entry

_FILTER = "kernel stride dilate pad num_filter num_group workspace no_bias layout"
_STATISTICS = "eps momentum fix_gamma use_global_stats output_mean_var"
_BY_FAMILY = {
    "Activation": "act_type",
    "BatchNorm": f"{_STATISTICS} axis min_calib_range max_calib_range",
    "BatchNorm_v1": _STATISTICS,
    "Cast cast amp_cast": "dtype",
    "Concat concat": "num_args dim",
    "Convolution Convolution_v1": _FILTER,
    "Deconvolution": f"{_FILTER} adj target_shape",
    "Dropout": "p mode axes",
    "FullyConnected": "num_hidden no_bias flatten",
    "InstanceNorm": "eps",
    "L2Normalization": "eps mode",
    "LRN": "alpha beta knorm nsize",
    "LayerNorm": "axis eps output_mean_var",
    "LeakyReLU": "act_type slope lower_bound upper_bound",
    "LinearRegressionOutput LogisticRegressionOutput": "grad_scale",
    "Pad pad": "mode pad_width constant_value",
    "Pooling": "kernel pool_type global_pool pooling_convention stride pad p_value "
    "count_include_pad layout",
    "Reshape reshape": "shape reverse target_shape keep_highest",
    "SliceChannel split": "num_outputs axis squeeze_axis",
    "SoftmaxActivation": "mode",
    "SoftmaxOutput Softmax": "grad_scale ignore_label multi_output use_ignore preserve_shape "
    "normalization out_grad smooth_alpha",
    "SwapAxis swapaxes": "dim1 dim2",
    "UpSampling": "scale num_filter sample_type multi_input_mode num_args workspace",
    "_contrib_AdaptiveAvgPooling2D": "output_size",
    "_contrib_SyncBatchNorm": f"{_STATISTICS} ndev key",
    "add_n ElementWiseSum": "num_args",
    "clip": "a_min a_max",
    "expand_dims squeeze": "axis",
    "hard_sigmoid": "alpha beta",
    "max mean min sum": "axis keepdims exclude",
    "slice crop": "begin end step",
    "slice_axis": "axis begin end",
    "softmax log_softmax": "axis temperature dtype use_length",
    "transpose": "axes",
}
_ATTRIBUTES = {op: names.split() for family, names in _BY_FAMILY.items() for op in family.split()}
# Any node may carry notes for training and for cuDNN.
_NOTE = re.compile(r"__.*__|cudnn_.*|.*(ctx_group|lr_mult|wd_mult|force_mirroring|mirror_stage)")


def check_attributes(entry: Entry) -> None:
    known = ["scalar", "is_int"] if entry.op.endswith("_scalar") else _ATTRIBUTES.get(entry.op, [])
    for name in entry.attributes:
        if name not in known and not _NOTE.fullmatch(name):
            raise ModelError(
                f"it has the attribute {name!r}, which MXNet 1.9 does not give it",
                hint=f"it takes {', '.join(known) or 'none'}",
            )
