"""Runs PyTorch's own samples of each operator (its OpInfos) against the compiled code.

    python tests/torch_suite.py 'log|norm'    # the operators whose names match, or by default all
    python tests/torch_suite.py '' 0/4        # the first of four shares
    python tests/torch_suite.py lerp 0/1 7    # with another seed, for other samples and types

An operator may be refused. If it compiles, it must give what eager gives, for the sample and for
extreme values in its place, and must fail where eager fails. Importing the samples changes
PyTorch's global settings, so tests run this file as a program.
"""

import gc
import math
import random
import re
import sys
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree
from torch_cases import as_module, disagreement, extremes

import tensorsmith as ts
from tensorsmith.common.errors import InternalError, ToolchainError

_OTHER_TYPES = "float64 float16 bfloat16 int64 int32 int8 uint8 bool"
# How many samples an operator gets in float32, and how many in all the other types together.
_SAMPLES, _OTHER_SAMPLES = 4, 3
_MOST_ELEMENTS = 4096
# Their results are whatever the memory held, or are random, or take minutes at extreme degrees.
_SKIPPED = re.compile(r"(new_)?empty.*|resize_.*|.*dropout.*|special.*polynomial.*")
# Eager itself does not check the indices of these.
_UNCHECKED = re.compile(r"_unsafe.*|_segment_reduce.*|.*ctc_loss|.*embedding_bag")
# Only their first operand gets extreme values. Eager's kernels disagree with each other on a grid
# that is not finite, and on whether such a weight meets the padding or such a key passes a mask.
_FIRST_ONLY = re.compile(r".*(grid_sample|conv_transpose|attention).*")
# Eager computes these as sums of terms that cancel, so their small results have no exact digits.
_CANCELLING = re.compile(r".*(tanhshrink|special.ndtr)")
# Eager's loop skips a NaN that export's formula passes on, or takes a NaN score for a masked one,
# or sorts slices with NaN into no order.
_NO_NAN = (
    "nn.functional.multi_margin_loss",
    "nn.functional.scaled_dot_product_attention",
    "unique",
)
# Eager loses digits of these in float64 and at extreme points, so SciPy judges them there, in
# test_special_values.py.
_ROUGH = re.compile(r"igammac?|.*(polygamma|zeta|airy_ai|bessel_[jy].|bessel_k1)")
# Every result depends on every input, and which an infinity turns to NaN depends on the algorithm.
_FINITE_ONLY = re.compile(rf"fft.*|{_ROUGH.pattern}")
_MISSING = re.compile("unsupported operators|complex|export failed")


@dataclass(eq=False)
class Case:
    """A call of `op`, whose tensors can be replaced."""

    op: object
    arguments: tuple

    @property
    def tensors(self):
        return [x for x in pytree.tree_leaves(self.arguments) if isinstance(x, torch.Tensor)]

    def __call__(self, tensors):
        supply = iter(tensors)
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(supply), self.arguments)
        results = [x for x in pytree.tree_leaves(self.op(*args, **kwargs)) if x is not None]
        # Which of equal elements these take is left open.
        has_ties = self.op.name == "topk" and tensors[0].dtype not in (torch.float32, torch.float64)
        if has_ties or self.op.name in ("kthvalue", "mode"):
            return results[:1]
        return pytree.tree_map_only(torch.Tensor, _real, results)

    def eager(self, tensors):
        """The results, or None for an error."""
        try:
            return self(tensors)
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            return None

    def __str__(self):
        shown = pytree.tree_map_only(
            torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", self.arguments
        )
        return str(shown).replace("torch.", "").replace("'", "")


def _real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _cases(op, rng):
    def drawn(dtype, count):
        samples = op.sample_inputs_func(op, "cpu", dtype, False)
        cases = [Case(op, ((s.input, *s.args), s.kwargs)) for s in samples]
        rng.shuffle(cases)
        return [case for case, _ in zip(filter(_is_usable, cases), range(count), strict=False)]

    supported = op.supported_dtypes("cpu")
    others = [t for name in _OTHER_TYPES.split() if (t := getattr(torch, name)) in supported]
    others = [t for t in others if not _ROUGH.fullmatch(op.name) or t is torch.bfloat16]
    others = rng.sample(others, min(len(others), _OTHER_SAMPLES))
    first = [torch.float32] * (torch.float32 in supported)
    if not _is_elementwise(op):
        counts = dict.fromkeys(first, _SAMPLES) | dict.fromkeys(others, 1)
        return [case for dtype, count in counts.items() for case in drawn(dtype, count)]
    cases = []
    for dtype in first + others:
        x = extremes(dtype)
        operands = (x,) if isinstance(op, UnaryUfuncInfo) else torch.cartesian_prod(x, x).unbind(1)
        kwargs = op.sample_kwargs("cpu", dtype, x)[0]
        cases += [Case(op, (tuple(x.clone() for x in operands), kwargs)), *drawn(dtype, 1)]
    return list(filter(_is_usable, cases))


def _is_elementwise(op):
    is_ufunc = isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)
    return is_ufunc and not (_CANCELLING.fullmatch(op.name) or _ROUGH.fullmatch(op.name))


def _is_usable(case):
    """A library's input is dense, and `as_strided` would see what lay around the sample."""
    if any(x.layout != torch.strided or x.numel() > _MOST_ELEMENTS for x in case.tensors):
        return False
    if _CANCELLING.fullmatch(case.op.name) and case.tensors[0].numel() < 2:
        return False
    case.arguments = pytree.tree_map_only(
        torch.Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), case.arguments
    )
    return bool(case.eager([x.clone() for x in case.tensors]))


def _variants(case, rng):
    """The sample's own tensors, and then these with one extreme element, or at another scale."""

    def with_one(value, is_float):
        tensors = [x.clone() for x in case.tensors]
        fit = [x for x in tensors if x.numel() and x.is_floating_point() == is_float]
        if _FIRST_ONLY.fullmatch(case.op.name):
            fit = fit[:1]
        if fit:
            x = rng.choice(fit).view(-1)
            x[rng.randrange(len(x))] = torch.tensor(value).to(x.dtype)
        return tensors

    def scaled(power):
        return [
            x * torch.finfo(x.dtype).max ** power if x.is_floating_point() else x
            for x in case.tensors
        ]

    yield case.tensors
    values = [0.0, -1.0, math.inf, -math.inf] + [math.nan] * (case.op.name not in _NO_NAN)
    values = values[:2] if _FINITE_ONLY.fullmatch(case.op.name) else values
    yield from (with_one(value, True) for value in values)
    yield scaled(0.1)
    if not _CANCELLING.fullmatch(case.op.name):
        yield scaled(-0.1)
    if not _UNCHECKED.fullmatch(case.op.full_name):
        yield from (with_one(value, False) for value in (-1, 0, 100, -100))


def _compile(cases):
    def function(*tensors):
        supply = iter(tensors)
        return [case([next(supply) for _ in case.tensors]) for case in cases]

    tensors = tuple(x for case in cases for x in case.tensors)
    return ts.compile(as_module(function), example_inputs=tensors)


def _faults(cases, module, rng):
    def run(changed):
        tensors = [x for case in cases for x in changed.get(case, case.tensors)]
        names = [parameter.name for parameter in module["main"].inputs]
        results = module.run(dict(zip(names, tensors, strict=True)))
        return {
            case: [x for name, x in results.items() if name.split("_")[1] == str(at)]
            for at, case in enumerate(cases)
        }

    for case in cases:
        for at, tensors in enumerate(_variants(case, rng)):
            expected = case.eager([x.clone() for x in tensors])
            try:
                actual = run({case: tensors})[case]
            except ts.Error as error:
                fault = expected is not None and f"fails, unlike eager: {error}"
            else:
                fault = _difference(case, tensors, actual, expected)
            if fault:
                yield f"{case}, variant {at}: {fault}"
                break


def _difference(case, tensors, actual, expected):
    if expected is None:
        return "answers where eager fails"
    operands = tensors if _is_elementwise(case.op) else None
    wide = [x.double() if x.is_floating_point() else x.clone() for x in tensors]
    # Operands with gaps go to eager's scalar code, which is right where its vectors are not.
    exact = case.eager([torch.stack([x, x], -1)[..., 0] for x in wide] if operands else wide)
    exact = (exact or expected)[: len(expected)]
    for ours, theirs, better in zip(actual, expected, exact, strict=True):
        if fault := disagreement(ours, theirs, better, operands):
            return fault
    return None


def check(op, seed):
    """The status of `op`, which is agrees, refused or differs, and the details."""
    rng = random.Random(f"{op.full_name} {seed}")
    torch.manual_seed(rng.getrandbits(32))
    np.random.seed(rng.getrandbits(32))
    random.seed(rng.getrandbits(32))
    cases = _cases(op, rng)
    pending, faults, refusals, compiled = [cases] * bool(cases), [], [], 0
    # A refused sample must not hide the rest, unless the operator is missing altogether.
    while pending and (compiled or not any(map(_MISSING.search, refusals))):
        batch = pending.pop(0)
        try:
            module = _compile(batch)
        except (InternalError, ToolchainError) as error:
            faults.append(str(error))
        except ts.Error as error:
            if len(batch) > 1:
                pending += [[case] for case in batch]
            else:
                refusals.append(str(error).splitlines()[0][:160])
        else:
            faults += _faults(batch, module, rng)
            compiled += len(batch)
    if faults:
        return "differs", faults
    return "agrees" if compiled else "refused", sorted(set(refusals))


def main(pattern="", share="0/1", seed="0"):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.freeze()
    first, step = map(int, share.split("/"))
    for op in op_db[first::step]:
        if re.search(pattern, op.full_name) and not _SKIPPED.fullmatch(op.full_name):
            status, details = check(op, seed)
            print(f"{status} {op.full_name}", *details, sep="\n    ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
