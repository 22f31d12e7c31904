"""Checks a checkpoint or a GGUF file against transformers, in float32."""

from __future__ import annotations

import json
from functools import cached_property
from typing import Any

import numpy as np

from tensorsmith.measure.checking.output_check import OutputCheck, Report
from tensorsmith.measure.comparison import Arrays
from tensorsmith.measure.random_inputs import Shapes, random_array, with_shapes, with_sizes
from tensorsmith.runtime.description import Parameter
from tensorsmith.text.model import Model, text_metadata
from tensorsmith.text.session import Session
from tensorsmith.text.transcriber import Transcriber

# A decoder gets a prompt, and then so many tokens one by one, over the end of a page.
_PROMPT, _STEPS = 60, 8
_SAMPLES = 16000
_OF_8_BITS = 5e-2


class TransformersCheck(OutputCheck):
    reference = "transformers"
    needs = (("torch", "transformers"), ("transformers", "transformers"))

    @cached_property
    def _gguf(self) -> Any:
        from tensorsmith.frontends.transformers.from_transformers import open_gguf

        return open_gguf(str(self.path))

    @cached_property
    def _model(self) -> Any:
        from tensorsmith.frontends.transformers.checkpoint import load_model
        from tensorsmith.frontends.transformers.encoders import give_tensors

        model = self._gguf.widened() if self._gguf else load_model(str(self.path), "float32")
        if model.can_generate() != bool(self._text):
            raise self.foreign("only one of the two is a language model")
        if not self._text:
            give_tensors(str(self.path), model)
        return model

    @cached_property
    def _text(self) -> dict[str, Any]:
        return dict(json.loads(text_metadata(self.module) or "{}"))

    @property
    def parameters(self) -> list[Parameter]:
        if not self._text:
            return super().parameters
        shape = 1, min(_PROMPT + _STEPS, self._text["context"])
        if "speech" not in self._text:
            return [Parameter("input_ids", "int64", shape)]
        frames, bands = self.module["encode"].inputs[0].shape or ()
        features = Parameter("input_features", "float32", (1, bands, frames))
        return [features, Parameter("decoder_input_ids", "int64", shape)]

    def index_limits(self) -> dict[str, int]:
        config = self._model.config.get_text_config()
        words, types = (getattr(config, key, 0) for key in ("vocab_size", "type_vocab_size"))
        return {"input_ids": words, "decoder_input_ids": words, "token_type_ids": types}

    def usual_tolerance(self) -> float:
        return _OF_8_BITS if self._gguf and self._gguf.rounded_types else super().usual_tolerance()

    def expected(self, inputs: Arrays) -> Arrays:
        import torch

        tensors = {name: torch.tensor(x) for name, x in inputs.items()}
        with torch.no_grad():
            if self._text:
                logits = self._model(**tensors, use_cache=False).logits
                return {"logits": logits[:, -_STEPS - 1 :].numpy()}
            return {name: x.numpy() for name, x in self._model(**tensors).items()}

    def actual(self, inputs: Arrays) -> Arrays:
        if not self._text:
            return super().actual(inputs)
        rows = []
        for at, tokens in enumerate(inputs[self.parameters[-1].name]):
            if "speech" in self._text:
                heard = Transcriber(self.module)._hear(inputs["input_features"][at].T)
                session = Session(heard._cache)
            else:
                session = Model(self.module).session()
            calls = np.split(tokens, range(max(len(tokens) - _STEPS, 1), len(tokens)))
            rows.append([session.feed(call) for call in calls])
        return {"logits": np.array(rows)}

    def run(
        self, given: Arrays, shapes: Shapes, tolerance: float | None = None, seed: int = 0
    ) -> Report:
        if self._model.main_input_name == "input_values" and not (given or shapes):
            open_ended = (p for p in self.parameters if p.shape and p.shape[-1] == "length")
            shapes = {p.name: (2, _SAMPLES) for p in open_ended}
        report = super().run(self._with_ends(given, shapes, seed), shapes, tolerance, seed)
        if self._gguf and (types := self._gguf.rounded_types):
            report.notes.append(f"weights of {' and '.join(types)} were rounded to 8 bits")
        return report

    def _with_ends(self, given: Arrays, shapes: Shapes, seed: int) -> Arrays:
        """A classifier such as BART's answers at the token that ends each text."""
        config, drawn = self._model.config, with_sizes(with_shapes(self.parameters, shapes), given)
        for parameter in drawn if config.is_encoder_decoder else ():
            if parameter.name == "input_ids":
                words = range(config.eos_token_id + 1, config.vocab_size)
                tokens = random_array(parameter, np.random.default_rng(seed), words)
                tokens[:, -1] = config.eos_token_id
                return {**given, parameter.name: tokens}
        return given
