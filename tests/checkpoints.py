"""Tiny seeded checkpoints of transformers' decoders."""

import torch
import transformers

SIZES = {
    "vocab_size": 211,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def checkpoint(folder, architecture="llama", dtype=torch.float32, **settings):
    """Saves one to `folder`, and gives the model as transformers reads that in float32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # The usual small weights, and norms of 1, would hide most mistakes.
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.15
    model.to(dtype).save_pretrained(folder)
    read = transformers.AutoModelForCausalLM.from_pretrained
    return read(folder, dtype=torch.float32, attn_implementation="eager").eval()


def expected_logits(model, tokens):
    with torch.no_grad():
        return model(torch.as_tensor(tokens)[None]).logits[0].numpy()
