"""Runs a decoder through transformers' own code for it. Only its attention is ours.

A step's tokens go through the model as one sequence, each with its own position. That is right
only if attention is the one place where tokens meet, so the model is first tried on two
interleaved texts.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from radixlm_kernels import reference
from radixlm_kernels.attention.interface import Spans, Variant
from radixlm_kernels.attention.plain import TorchAttention
from radixlm_kernels.choose import Kernels
from radixlm_kernels.experts.interface import Experts

from ...checkpoint.config import refuse
from ..base import Places
from ..specs.model import ModelSpec
from .hooks import PROBING, SERVING, AttentionCall, attending, find_decoder

TRIAL_TEXTS = 2
TRIAL_LENGTH = 6
SCORE_ADDITIONS = ("s_aux", "position_bias", "alibi")


class TransformersModel:
    def __init__(self, spec: ModelSpec, kernels: Kernels, model: Any) -> None:
        self.spec = spec
        self.kernels = kernels
        self.dtype = model.dtype
        self.device = model.device
        self.kernel_names = {"linear": "transformers", "norm, RoPE, activation": "transformers"}
        self.experts: Sequence[Experts] = ()
        self._model = model

        texts = self._trial_texts()
        wanted = model(input_ids=texts, use_cache=False).logits
        decoder = find_decoder(model)
        output_type = type(decoder(input_ids=texts, use_cache=False))
        self._windows = self._read_windows(texts)

        # From here on the decoder is called by itself. The whole model is left as its head alone,
        # with whatever scaling or capping it does there.
        model.set_attn_implementation(SERVING)
        self._decode = decoder.forward
        decoder.forward = lambda *_, inputs_embeds, **__: output_type(
            last_hidden_state=inputs_embeds
        )
        self._check_interleaved(texts, wanted)

    @property
    def module(self) -> Any:
        """transformers' own model, for its weights. Called, it is only the head."""
        return self._model

    def forward(self, tokens: Tensor, places: Sequence[Places], kv: Sequence[Tensor]) -> Tensor:
        layers = zip(places, kv, self._windows, strict=True)

        def attend_next_layer(call: AttentionCall) -> Tensor:
            own_places, cache, window = next(layers)
            return self._attend(call, own_places, cache, window)

        with attending(attend_next_layer):
            output = self._decode(
                input_ids=tokens[None].long(),
                position_ids=places[0].positions[None].long(),
                use_cache=False,
            )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.contiguous() if out is None else out.copy_(logits)

    def _attend(self, call: AttentionCall, places: Places, cache: Tensor, window: int) -> Tensor:
        """Store one layer's keys and values in the pool, and attend over it."""
        self._check_call(call)
        keys, values = cache
        reference.store(keys, places.slots, _by_token(call.key))
        reference.store(values, places.slots, _by_token(call.value))

        # Our kernels scale scores by the head size's root. Any other scale goes on the queries.
        queries = _by_token(call.query)
        scaling = call.options.get("scaling")
        ratio = scaling * self.spec.attention.head_size**0.5 if scaling else 1
        if abs(ratio - 1) >= 1e-6:
            queries = queries * ratio
        queries = queries.to(self.dtype).contiguous()

        attended = torch.empty_like(queries)
        variant = Variant(window, softcap=call.options.get("softcap") or 0.0)
        places.attention(queries, keys, values, attended, variant)
        return attended[None]

    def _check_call(self, call: AttentionCall) -> None:
        """Refuse a layer that asks for more than our attention does."""
        spec = self.spec.attention
        family = self.spec.family
        for tensor, heads in (
            (call.query, spec.heads),
            (call.key, spec.kv_heads),
            (call.value, spec.kv_heads),
        ):
            _, own_heads, _, own_size = tensor.shape
            if own_heads != heads or own_size != spec.head_size:
                refuse(f"has attention heads of another shape than config.json gives ({family})")
        for name in SCORE_ADDITIONS:
            if call.options.get(name) is not None:
                refuse(f"adds {name} to its attention scores")
        if call.mask is not None or (call.options.get("softcap") and not spec.softcap):
            refuse(f"masks or caps its attention in a way of its own ({family})")

    def _trial_texts(self) -> Tensor:
        shape = (TRIAL_TEXTS, min(TRIAL_LENGTH, self.spec.positions))
        generator = torch.Generator().manual_seed(0)
        return torch.randint(self.spec.vocab, shape, generator=generator).to(self.device)

    def _read_windows(self, texts: Tensor) -> list[int]:
        """Each layer's window, from its mask: config.json may name one that the code ignores."""
        family = self.spec.family
        windows = []

        def note_window(call: AttentionCall) -> Tensor:
            if call.mask is not None and call.mask.numel() > 1:
                refuse(f"masks its attention in a way of its own ({family})")
            windows.append(0 if call.mask is None else int(call.mask))
            return call.query.transpose(1, 2)

        self._model.set_attn_implementation(PROBING)
        with attending(note_window):
            self._model(input_ids=texts, use_cache=False)
        if len(windows) != len(self.spec.layers):
            refuse(f"does not call transformers' attention interface once in each layer ({family})")
        # Kernels were chosen for the windows in the spec.
        expected = {mixer.window for mixer in self.spec.attentions} | {0}
        if not expected.issuperset(windows):
            refuse(f"slides a window that its config.json does not give ({family})")
        return windows

    def _check_interleaved(self, texts: Tensor, wanted: Tensor) -> None:
        """Run the texts mixed and backwards, each token a span of its own, and compare logits."""
        count, length = texts.shape
        table = torch.arange(count * length, dtype=torch.int32, device=self.device)
        table = table.view(count, length)
        slots = table.T.flatten().flip(0)
        positions = slots % length
        starts = positions.cpu().numpy()
        spans = Spans(rows=(slots // length).cpu().numpy(), starts=starts, ends=starts + 1)
        attention = TorchAttention(self.dtype, table, share=False)
        attention.plan(spans, (), len(slots))
        cache = self.spec.attention.cache
        shape = (2, len(slots), cache.heads, cache.head_size)
        kv = [table.new_zeros(shape, dtype=self.dtype) for _ in self.spec.layers]
        places = [Places(positions, slots, attention)] * len(kv)

        hidden = self.forward(texts.flatten()[slots], places, kv)
        ours = self.logits(hidden).float()
        theirs = wanted.flatten(0, 1)[slots].float()
        errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
        tolerance = 1e-3 if self.dtype == torch.float32 else 0.1
        # The median, since in 16 bits rounding may send a token to another expert. NaN fails too.
        if not errors.median() <= tolerance:
            refuse(f"mixes tokens outside ordinary causal attention ({self.spec.family})")


def _by_token(tensor: Tensor) -> Tensor:
    """From transformers' ``[1, head, token, :]`` to ``[token, head, :]``."""
    return tensor[0].transpose(0, 1)
