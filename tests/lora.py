"""Made-up LoRA adapters, written and run by PEFT itself."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from families import reference

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]


@torch.no_grad()
def make_adapter(folder, base, seed=0, **settings):
    """Write an adapter for a model's folder, or for a model, which it changes."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "target_modules": ATTENTION + MLP} | settings)
    model = get_peft_model(base if isinstance(base, torch.nn.Module) else reference(base), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # PEFT starts it at zero.
            parameter.normal_(0, 0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def adapted_reference(base, adapter, dtype=torch.float32, device="cpu"):
    """The model with an adapter as PEFT loads it, or without one for None."""
    model = reference(base, dtype, device)
    return PeftModel.from_pretrained(model, adapter).eval() if adapter else model
