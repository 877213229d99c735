"""Teaches a new, tiny model to add, from its own rollouts: python examples/train.py"""

import tempfile

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM

from radixlm_srt import Engine, SamplingParams

SYMBOLS = "0123456789+=."
SUMS = {f"{a}+{b}=": str(a + b) for a in range(3) for b in range(3)}
ROLLOUTS = 32  # of each prompt
STEPS = 20


def new_model(folder):
    vocab = {symbol: index for index, symbol in enumerate(SYMBOLS)}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[]))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")
    config = LlamaConfig(
        vocab_size=len(vocab),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=vocab["."],
    )
    model = LlamaForCausalLM(config)
    model.save_pretrained(folder)
    return model


def learn(model, optimizer, ids, rewards):
    """One step of REINFORCE. A rollout's baseline is the mean reward of its prompt."""
    advantages = rewards - rewards.mean(1, keepdim=True)
    logprobs = model(ids[:, :-1]).logits[:, -1].log_softmax(1)
    of_answers = logprobs.gather(1, ids[:, -1:]).view_as(rewards)
    optimizer.zero_grad()
    (-advantages * of_answers).mean().backward()
    optimizer.step()


torch.manual_seed(0)
with tempfile.TemporaryDirectory() as folder:
    model = new_model(folder)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    with Engine(folder, kv_tokens=1024, quiet=True) as engine:
        prompts = [engine.tokenize(text) for text in SUMS]
        means = []
        for step in range(STEPS):
            params = [
                SamplingParams(n=ROLLOUTS, max_tokens=1, temperature=1, seed=step * len(SUMS) + i)
                for i in range(len(SUMS))
            ]
            outputs = engine.generate(prompts, params)
            ids = torch.tensor([prompts[out.index // ROLLOUTS] + out.token_ids for out in outputs])
            answers = list(SUMS.values())
            right = [out.text == answers[out.index // ROLLOUTS] for out in outputs]
            rewards = torch.tensor(right).float().view(len(SUMS), ROLLOUTS)
            means.append(rewards.mean().item())
            print(f"Version {outputs[0].weight_version}: reward {means[-1]:.2f}")

            engine.sleep()  # On a GPU, the trainer could now have the engine's memory.
            learn(model, optimizer, ids, rewards)
            engine.update_weights(model.state_dict())
            engine.wake()

print(f"The reward went from {means[0]:.2f} to {means[-1]:.2f}.")
