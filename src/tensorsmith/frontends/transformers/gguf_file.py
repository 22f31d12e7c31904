"""Reads a GGUF file into transformers' model of its architecture, without widening its weights."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, modeling_gguf_pytorch_utils
from transformers.initialization import no_init_weights
from transformers.integrations.gguf.reader import read_gguf_metadata

from tensorsmith.common.errors import ModelError, UnsupportedError, originating_in
from tensorsmith.common.files import open_file
from tensorsmith.compiler.graph.graph import Graph, Value
from tensorsmith.compiler.ops.quantization import dequantize_weights
from tensorsmith.frontends.torch.call import as_array
from tensorsmith.frontends.torch.exporting import reporting
from tensorsmith.frontends.transformers import gguf_blocks
from tensorsmith.frontends.transformers.checkpoint import reading
from tensorsmith.frontends.transformers.gguf_settings import completed_config
from tensorsmith.frontends.transformers.tracing import Stored

_THEIRS: Any = modeling_gguf_pytorch_utils
_LOADER: Any = AutoModelForCausalLM
_DECODERS = """falcon gemma2 gemma3 gemma4 gpt2 llama minimax-m2 nemotron phi3 qwen2 qwen2moe
qwen3 qwen3moe stablelm starcoder2"""
# A file names one token that ends a text, and a turn of a chat may end with another.
_ENDS = "<|end|> <|endoftext|> <|end_of_text|> <|eom_id|> <|eot_id|> <|im_end|> <end_of_turn>"


class GgufFile:
    def __init__(self, path: str) -> None:
        self._path = path
        with open_file(path) as file:
            if file.read(4) != b"GGUF":
                raise ModelError(f"{path} is not a GGUF file: it does not begin with 'GGUF'")
        with reporting(ModelError, f"{path} is cut short or damaged"):
            # This stops at a count that the file cannot hold, where gguf's reader would go on.
            self._keys, names = read_gguf_metadata(path)
            self._reader = gguf.GGUFReader(path)
        self._kind = kind = str(self._keys["general.architecture"])
        own = {key.removeprefix(f"{kind}."): value for key, value in self._keys.items()}
        with self._reading():
            self._require_whole_decoder(own, names)
            tensors = self._reader.tensors
            self._weights = [x for x in tensors if not x.name.startswith("rope_")]
            rotations = (x for x in tensors if x.name.startswith("rope_"))
            self._tables = {x.name.removesuffix(".weight"): x.data for x in rotations}
            self._settings = _THEIRS.load_gguf_checkpoint(path)["config"]
            self._config = completed_config(self._settings, own, self._tables)

    def _require_whole_decoder(self, own: dict[str, Any], names: tuple[str, ...]) -> None:
        if self._kind not in _DECODERS.split():
            hint = f"those that compile are {', '.join(_DECODERS.split())}"
            raise UnsupportedError(f"it has the architecture {self._kind!r}", hint=hint)
        if own.get("split.count", 1) > 1:
            hint = "join them with llama-gguf-split --merge"
            raise UnsupportedError(f"it is one of {own['split.count']} parts", hint=hint)
        layers = {found[0] for name in names if (found := re.match(r"blk\.\d+", name))}
        if own.get("block_count") != len(layers):
            raise ModelError(f"it has weights for {len(layers)} of {own.get('block_count')} layers")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """gguf takes seconds over a vocabulary, so transformers gets the reader that is open."""
        opened = patch.object(gguf, "GGUFReader", lambda _: self._reader)
        quiet = patch.object(_THEIRS, "tqdm", lambda items, **_: items)
        with reading(self._path), originating_in(self._path), opened, quiet:
            yield

    def _pretrained(self, loader: Any, **options: Any) -> Any:
        """Whatever else lies in the file's folder is no part of it."""
        with self._reading(), TemporaryDirectory() as empty:
            file = os.path.abspath(self._path)
            return loader.from_pretrained(empty, gguf_file=file, trust_remote_code=False, **options)

    @property
    def rounded_types(self) -> list[str]:
        """Those of its types whose values are not kept."""
        kinds = {x.tensor_type for x in self._weights if len(x.shape) > 1}
        return sorted(kind.name for kind in kinds if not gguf_blocks.is_kept(kind))

    def tokenizer(self) -> Any:
        if self._keys.get("tokenizer.ggml.model", "none") in ("none", "no_vocab"):
            return None
        return self._pretrained(AutoTokenizer)

    def stop_tokens(self, tokenizer: Any) -> list[int]:
        named = (self._keys.get(f"tokenizer.ggml.{end}_token_id") for end in ("eot", "eom"))
        added = tokenizer.get_added_vocab() if tokenizer is not None else {}
        ends = *named, *map(added.get, _ENDS.split())
        return [x for x in ends if x is not None and x < self._config.vocab_size]

    def widened(self) -> Any:
        """The model as transformers itself loads it, in float32."""
        options = {"config": self._config, "dtype": torch.float32}
        return self._ready(self._pretrained(_LOADER, **options))

    def model(self, *, rounds: bool) -> tuple[Any, Stored]:
        """With `rounds`, a product with a quantised weight may round its activations."""
        with self._reading():
            with torch.device("meta"):  # The sizes are not to be trusted yet.
                outline = self._empty_model()
            _require_fit(weights := self._read_weights(outline), outline)
            model, packed = self._empty_model(), Stored()
            for name, tensor in model.state_dict(keep_vars=True).items():
                if len(planes := weights.get(name, [])) == 1:
                    tensor.data = planes[0]
                elif planes:
                    packed[id(tensor)] = partial(_dequantized, planes, rounds)
            return self._ready(model), packed

    def _empty_model(self) -> Any:
        with no_init_weights():
            model = _LOADER.from_config(self._config, dtype=torch.float32)
        model.tie_weights()
        return model

    def _ready(self, model: Any) -> Any:
        if self._kind == "llama" and "rope_freqs" in self._tables:  # as in Llama 3.1 and later
            model.model.rotary_emb.inv_freq /= torch.tensor(self._tables["rope_freqs"])
        return model.eval()

    def _read_weights(self, model: Any) -> dict[str, list[torch.Tensor]]:
        """transformers renames and reorders each plane as it would the floats."""
        processor = _THEIRS.TENSOR_PROCESSORS.get(self._kind, _THEIRS.TensorProcessor)(
            self._settings
        )
        names = _THEIRS.get_gguf_hf_weights_map(model, processor, self._kind)
        found: list[dict[str, Any]] = [{}, {}, {}]
        kinds: dict[str, Any] = {}
        for tensor in self._weights:
            if not (target := names.get(tensor.name) or names.get(tensor.name.rpartition(".")[0])):
                raise UnsupportedError(f"transformers has no place for its weight {tensor.name!r}")
            if kinds.setdefault(target, tensor.tensor_type) is not tensor.tensor_type:
                raise UnsupportedError(f"the parts of its weight {target!r} differ in type")
            for into, plane in zip(found, gguf_blocks.planes(tensor), strict=False):
                context = {"tensor_key_mapping": names, "parsed_parameters": {"tensors": into}}
                if (result := processor.process(plane, tensor.name, **context)).name:
                    into[target] = torch.from_numpy(result.weights)
        return {name: [_typed(x[name]) for x in found if name in x] for name in found[0]}


def _typed(plane: torch.Tensor) -> torch.Tensor:
    return plane.view(torch.bfloat16) if plane.dtype is torch.int16 else plane


def _require_fit(weights: dict[str, list[torch.Tensor]], model: Any) -> None:
    wanted = model.state_dict(keep_vars=True)
    filled = {id(wanted[name]) for name in weights}
    for name, tensor in wanted.items():
        if id(tensor) not in filled:
            raise ModelError(f"it lacks the weight {name!r}")
        if name in weights and (shape := weights[name][0].shape) != tensor.shape:
            raise ModelError(
                f"its weight {name!r} is {list(shape)}, but its settings ask for {[*tensor.shape]}"
            )


def _dequantized(planes: list[torch.Tensor], rounds: bool, graph: Graph, name: str) -> Value:
    levels, scales, *zeros = (graph.shared_constant(as_array(x), name) for x in planes)
    axis = next(at for at, size in enumerate(levels.shape) if size != scales.shape[at])
    block = planes[0].shape[axis] // planes[1].shape[axis]
    weight: Value = dequantize_weights(levels, scales, next(iter(zeros), None), axis, block, rounds)
    return weight
