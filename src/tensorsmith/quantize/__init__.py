"""Quantises a float32 model to int8, from calibration data."""

from tensorsmith.quantize.quantizer import Quantized, quantize
from tensorsmith.quantize.report import Report

__all__ = ["Quantized", "Report", "quantize"]
