"""Made-up models and tokenizers, written by transformers and tokenizers themselves."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

REAL_MODEL = os.environ.get("RADIXLM_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
VOCAB = 320
SPECIAL = ["<s>", "</s>", "<|end|>"]
BOS, EOS, END_OF_TURN = range(len(SPECIAL))
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CORPUS = ["the quick brown fox jumps over the lazy dog, and then the other fox sleeps there"] * 4


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def sentencepiece_tokenizer():
    """Llama 2's layout: a space mark before each word, and byte tokens for the rest."""
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "f"), ("o", "x"), ("▁f", "ox")]
    merged = [left + right for left, right in merges]
    pieces = [*SPECIAL, *byte_tokens, *"▁theofx", *merged]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    mark_spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(mark_spaces)
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def write_tokenizer(folder, tokenizer, template=TEMPLATE):
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@torch.no_grad()
def _randomise(model):
    """Draw every weight anew.

    transformers starts biases at 0, norms at 1 and attention nearly flat, which hides mistakes.
    """
    for name, parameter in model.named_parameters():
        mean = 1 if "norm" in name else 0
        spread = 0.3 if parameter.ndim == 1 else 1.5 * parameter.shape[1] ** -0.5
        parameter.normal_(mean, spread)


def make_model(folder, family="llama", shard_size="1GB", **settings):
    """Write a seeded model and its tokenizer to ``folder``, and return the folder."""
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 8192,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    _randomise(model)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return write_tokenizer(folder, byte_level_tokenizer())


def edit_json(path, drop=(), **changes):
    values = json.loads(path.read_text()) | changes
    kept = {name: value for name, value in values.items() if name not in drop}
    path.write_text(json.dumps(kept))


def reference_model(model, dtype=torch.float32, device="cpu"):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    return loaded.to(device).eval()


@torch.inference_mode()
def reference_logits(model, ids):
    batch = torch.tensor([ids], device=model.device)
    return model(batch).logits[0].float().cpu()


def reference_logprobs(model, ids):
    """The logprob of each token but the first."""
    logprobs = reference_logits(model, ids)[:-1].log_softmax(1)
    next_ids = torch.tensor(ids[1:])
    return logprobs.gather(1, next_ids[:, None])[:, 0]


def random_ids(rng, count):
    return [rng.randrange(3, 280) for _ in range(count)]


def make_scripted_model(folder, script, template=TEMPLATE, tags=("<think>", "</think>")):
    """A model that answers any prompt with ``script``, and then ends its turn.

    The script's tokens must all differ, since each one alone decides the next.
    """
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(list(tags))
    chain = [*tokenizer.encode(script).ids, END_OF_TURN]
    assert len(set(chain)) == len(chain)
    make_model(folder)
    edit_json(folder / "generation_config.json", eos_token_id=[EOS, END_OF_TURN])

    # With every layer at zero, the head sees only the last token's embedding.
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        tensors[name] = torch.full_like(tensor, 1 if "norm" in name else 0)
    embedding = tensors["model.embed_tokens.weight"]
    head = tensors["lm_head.weight"]
    embedding[:, 0] = 1
    for step, token in enumerate(chain):
        head[token, step] = 5
        embedding[token] = torch.eye(embedding.shape[1])[step + 1]
    save_file(tensors, folder / "model.safetensors")
    return write_tokenizer(folder, tokenizer, template)


if __name__ == "__main__":  # For the benchmarks that time the host: python tests/tiny.py FOLDER
    make_model(Path(sys.argv[1]))
    edit_json(Path(sys.argv[1]) / "config.json", max_position_embeddings=2**17)
