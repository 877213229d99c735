"""Small checkpoints whose heads have their published sizes, and so take a GPU's tuned path."""

from families import make_kind
from quantizers import LARGE_PROJECTIONS, quantize_layers

WINDOW = 128
WIDE = {"hidden_size": 256, "intermediate_size": 384}
GEMMA4 = {"head_dim": 256, "global_head_dim": 512, "sliding_window": WINDOW}
HYBRID = {
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# The heads of a published model of each kind, or one KV head's share of them.
SHAPES = {
    "mixtral": {
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "sliding_window": WINDOW,
    },
    "qwen3_moe": {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128},
    "gpt_oss": {
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "sliding_window": WINDOW,
    },
    "gemma3": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 1024,  # Its norms' weights are near 2.
        "sliding_window": WINDOW,
    },
    "gemma4_experts": {"num_attention_heads": 8, "num_key_value_heads": 4, **GEMMA4},
    "gemma4_small": {"num_attention_heads": 8, "num_key_value_heads": 1, **GEMMA4},
    "qwen3_5": HYBRID | {"num_key_value_heads": 2, "linear_num_value_heads": 6},
    "qwen3_5_moe": HYBRID,
    "qwen3_next": HYBRID | {"num_experts": 512, "num_experts_per_tok": 10},
}


def make_with_real_heads(folder, kind, format_name=None):
    """Returns the folder of the same model in floats, which transformers can load."""
    make_kind(folder, kind, **WIDE | SHAPES[kind])
    return quantize_layers(folder, format_name, LARGE_PROJECTIONS) if format_name else folder
