"""Any other decoder, through transformers' own code for it. Only its attention is ours.

A step's tokens go through the model as one sequence with their own positions. That is right only if attention is
the one place where tokens meet, so the model is tried on two interleaved texts before it serves any.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch import Tensor

from radixlm_kernels import reference
from radixlm_kernels.attention.interface import Attention, Spans, Variant
from radixlm_kernels.attention.plain import TorchAttention
from radixlm_kernels.choose import Kernels

from ..checkpoint.config import ModelConfig, refuse
from ..common.config import EngineConfig
from ..common.errors import StartupError

NAME, PROBE = "radixlm", "radixlm_probe"
# The model's attention calls find the step that they belong to here. Not all models pass keywords down.
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


def _attention_interface(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    return _attend.get()(query, key, value, attention_mask, options), None


@contextmanager
def _attending(attend: Callable[..., Tensor]) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def _window_as_mask(*_: Any, local_size: int | None = None, **__: Any) -> Tensor:
    return torch.full((1, 1, 1, 1), local_size or 0)


def find_decoder(model: Any) -> Any:
    """All of the model but its head."""
    decoder = model.get_decoder()
    if decoder is model or not isinstance(decoder, transformers.PreTrainedModel):
        return next(child for child in model.children() if isinstance(child, transformers.PreTrainedModel))
    return decoder


def load_with_transformers(
    shape: ModelConfig, folder: str, config: EngineConfig, kernels: Kernels, dtype: torch.dtype, device: torch.device
) -> "TransformersModel":
    random, trust = config.random_weights, config.trust_remote_code
    for name in (NAME, PROBE):
        transformers.AttentionInterface.register(name, _attention_interface)
    transformers.AttentionMaskInterface.register(PROBE, _window_as_mask)  # Under NAME, no mask is made.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust, "attn_implementation": "eager"}
    auto: Any = transformers.AutoModelForCausalLM
    try:
        if random:
            with device:
                model = auto.from_config(
                    transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust), **options
                )
        else:
            model, report = auto.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Its loader lets many kinds through.
        raise StartupError(f"transformers could not load the model ({type(error).__name__}: {error})") from error
    for kind, fault in () if random else (("missing_keys", "lacks"), ("unexpected_keys", "does not use")):
        # Old GPT checkpoints store their causal mask.
        if names := sorted(name for name in report[kind] if not name.endswith((".attn.bias", ".masked_bias"))):
            whose = "checkpoint" if fault == "lacks" else "model"
            raise StartupError(f"The {whose} {fault} the tensor {names[0]}. Check config.json, or download it again.")
    try:
        return TransformersModel(shape, kernels, model.to(device).eval().requires_grad_(False))
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        refuse(f"fails outside transformers' own cache ({shape.family}: {type(error).__name__}: {error})")


class TransformersModel:
    def __init__(self, config: ModelConfig, kernels: Kernels, model: Any) -> None:
        self.config, self.kernels, self.dtype, self.device = config, kernels, model.dtype, model.device
        self.names = {"linear": "transformers", "norm, RoPE, activation": "transformers"}
        texts = torch.randint(config.vocab, (2, min(6, config.positions)), generator=torch.Generator().manual_seed(0))
        texts = texts.to(self.device)
        wanted = model(input_ids=texts, use_cache=False).logits
        decoder = find_decoder(model)
        output_type = type(decoder(input_ids=texts, use_cache=False))
        self._windows = self._read_windows(model, texts)
        model.set_attn_implementation(NAME)
        self._model, self._decode = model, decoder.forward
        # From here on the whole model is its head alone, with whatever scaling or capping it does there.
        decoder.forward = lambda *_, inputs_embeds, **__: output_type(last_hidden_state=inputs_embeds)
        self._check(texts, wanted)

    def forward(self, tokens: Tensor, positions: Tensor, slots: Tensor, kv: Tensor, attention: Attention) -> Tensor:
        config, layers = self.config, iter(zip(kv, self._windows, strict=True))

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
            (keys, values), window = next(layers)
            q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
            if q.shape[1:] != (config.heads, config.head_size) or not k.shape[1:] == v.shape[1:] == keys.shape[1:]:
                refuse(f"has attention heads of another shape than config.json gives ({config.family})")
            for name in ("s_aux", "position_bias", "alibi"):
                if options.get(name) is not None:
                    refuse(f"adds {name} to its attention scores")
            if mask is not None or (options.get("softcap") and not config.capped):
                refuse(f"masks or caps its attention in a way of its own ({config.family})")
            reference.store(keys, slots, k)
            reference.store(values, slots, v)
            ratio = (options.get("scaling") or config.head_size**-0.5) * config.head_size**0.5
            q = (q if abs(ratio - 1) < 1e-6 else q * ratio).to(self.dtype).contiguous()
            attention(q, keys, values, out := torch.empty_like(q), Variant(window, options.get("softcap") or 0.0))
            return out[None]

        with _attending(attend):
            output = self._decode(input_ids=tokens[None].long(), position_ids=positions[None].long(), use_cache=False)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.contiguous() if out is None else out.copy_(logits)

    def _read_windows(self, model: Any, texts: Tensor) -> list[int]:
        """From the mask that each layer is given. config.json may name a window that the model's code ignores."""
        config, windows = self.config, []

        def note(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
            if mask is not None and mask.numel() > 1:
                refuse(f"masks its attention in a way of its own ({config.family})")
            windows.append(0 if mask is None else int(mask))
            return query.transpose(1, 2)

        model.set_attn_implementation(PROBE)
        with _attending(note):
            model(input_ids=texts, use_cache=False)
        if len(windows) != config.layers:
            refuse(f"does not call transformers' attention interface once in each layer ({config.family})")
        if not set(windows) <= {0, *config.windows}:  # Kernels were chosen by those.
            refuse(f"slides a window that its config.json does not give ({config.family})")
        return windows

    def _check(self, texts: Tensor, wanted: Tensor) -> None:
        """Each token is a span of its own here, the last ones first."""
        config, (count, length) = self.config, texts.shape
        table = torch.arange(count * length, dtype=torch.int32, device=self.device).view(count, length)
        slots = table.T.flatten().flip(0)
        rows, positions = (slots // length).cpu().numpy(), slots % length
        attention = TorchAttention(self.dtype, table, share=False)
        attention.plan(Spans(rows, positions.cpu().numpy(), positions.cpu().numpy() + 1), (), len(slots))
        kv = table.new_zeros(config.layers, 2, len(slots), config.kv_heads, config.head_size, dtype=self.dtype)
        logits = self.logits(self.forward(texts.flatten()[slots], positions, slots, kv, attention))
        ours, theirs = logits.float(), wanted.flatten(0, 1)[slots].float()
        # The median, since in 16 bits rounding may send a token to another expert.
        errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
        if not errors.median() <= (1e-3 if self.dtype == torch.float32 else 0.1):
            refuse(f"mixes tokens outside ordinary causal attention ({config.family})")
