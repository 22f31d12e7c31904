"""Published models as PyTorch modules that take and return plain tensors, ready for export."""

import torch
import transformers
from torch import nn


class Classifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, data: torch.Tensor) -> torch.Tensor:
        return self.model(data).logits


class Encoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_features: torch.Tensor) -> torch.Tensor:
        return self.model(input_features).last_hidden_state


class CachedDecoder(nn.Module):
    """One step of generation. `past` and the outputs after the logits are key, value, key..."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        result = self.model(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
        )
        present = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        return result.logits, *present


def classifier(repository: str) -> nn.Module:
    return Classifier(transformers.AutoModelForImageClassification.from_pretrained(repository))


def seeded_mobilenet_v2() -> nn.Module:
    """The published architecture with seeded weights: good for speed and agreement, not labels."""
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.MobileNetV2ForImageClassification(config).train()
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.bias.uniform_(0.0, 1.0)
        # Without real statistics the activations fade to zero, and any answer would agree.
        model(torch.randn(4, 3, 224, 224))
    return Classifier(model)


def cached_decoder(repository: str) -> nn.Module:
    return CachedDecoder(transformers.AutoModelForCausalLM.from_pretrained(repository))


def speech_encoder(repository: str) -> nn.Module:
    return Encoder(transformers.AutoModel.from_pretrained(repository).encoder)
