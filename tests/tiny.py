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
BOS, EOS, END_OF_TURN, VOCAB = 0, 1, 2, 320
SPECIAL = ["<s>", "</s>", "<|end|>"]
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
    pieces = [
        *SPECIAL,
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁theofx",
        "▁t",
        "he",
        "▁the",
        "▁f",
        "ox",
        "▁fox",
    ]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "f"), ("o", "x"), ("▁f", "ox")]
    tokenizer = Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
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


def make_model(folder, family="llama", shard_size="1GB", **settings):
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
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **shape | settings)
    )
    # transformers starts biases at 0, norms at 1 and attention nearly flat, all of which would hide mistakes.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(
                1 if "norm" in name else 0,
                0.3 if parameter.ndim == 1 else 1.5 * parameter.shape[1] ** -0.5,
            )
    model.save_pretrained(folder, max_shard_size=shard_size)
    return write_tokenizer(folder, byte_level_tokenizer())


def edit_json(path, drop=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in values.items() if name not in drop}))


def reference_model(model, dtype=torch.float32, device="cpu"):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device).eval()


@torch.inference_mode()
def reference_logits(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0].float().cpu()


def reference_logprobs(model, ids):
    """Of ids[1:]."""
    return (
        reference_logits(model, ids)[:-1]
        .log_softmax(1)
        .gather(1, torch.tensor(ids[1:])[:, None])[:, 0]
    )


def random_ids(rng, count):
    return [rng.randrange(3, 280) for _ in range(count)]


def make_scripted_model(folder, script, template=TEMPLATE):
    """A model that answers any prompt with the tokens of ``script``, which must all differ, and then ends its turn."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<think>", "</think>"])
    chain = [*tokenizer.encode(script).ids, END_OF_TURN]
    assert len(set(chain)) == len(chain)
    make_model(folder)
    edit_json(folder / "generation_config.json", eos_token_id=[EOS, END_OF_TURN])
    tensors = {
        name: torch.ones_like(t) * ("norm" in name)
        for name, t in load_file(folder / "model.safetensors").items()
    }
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    embedding[:, 0] = 1
    for step, token in enumerate(chain):
        head[token, step] = 5
        embedding[token] = torch.eye(embedding.shape[1])[step + 1]
    save_file(tensors, folder / "model.safetensors")
    return write_tokenizer(folder, tokenizer, template)


if __name__ == "__main__":  # For the benchmarks that time the host: python tests/tiny.py FOLDER
    make_model(Path(sys.argv[1]))
