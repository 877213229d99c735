"""Triton's attentions in tiles so small that a few tokens fill several."""

import torch

from radixlm_kernels.attention.prompt import PromptAttention
from radixlm_kernels.attention.tiles import PromptTiles, Tile, TreeTiles
from radixlm_kernels.attention.tree import TreeAttention


def small_tree_attention(heads, table, kv_dtype=None, window=0, dtype=torch.float32):
    narrow = Tile(lines=8, keys=32 if kv_dtype else 16, stages=2)
    wide = Tile(lines=32, keys=16, stages=2)
    tiles = TreeTiles(narrow, wide, warps=4, blocks=2 * heads.kv, wide_cost=1.0)
    return TreeAttention(heads, dtype, tiles, table, most_tokens=64, window=window)


def small_prompt_attention(heads, table):
    return PromptAttention(heads, PromptTiles(Tile(lines=32, keys=16, stages=2), warps=4), table)
