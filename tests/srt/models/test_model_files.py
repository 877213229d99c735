"""Older formats of weights and tokenizers, settings that must not be ignored, and revisions."""

import fnmatch
import json
import math
import os
import shutil

import huggingface_hub
import pytest
import sentencepiece
import torch
import transformers
from llguidance import LLMatcher
from safetensors.torch import load_file
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models

from driver import job
from harness import load, read_spec_here
from lora import make_adapter
from radixlm_srt import Engine, SamplingParams, StartupError
from radixlm_srt.checkpoint.defaults import read_defaults
from radixlm_srt.checkpoint.hub import find_weights
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.common.messages import Change
from radixlm_srt.frontend import model_files
from radixlm_srt.frontend.model_files import read_model_files
from radixlm_srt.grammar.vocabulary import Vocabulary
from radixlm_srt.models.bridge.convert_tokenizer import convert
from radixlm_srt.models.families import FAMILIES
from radixlm_srt.models.read import read_spec
from radixlm_srt.models.rope import rotation_table
from radixlm_srt.models.weights.open import open_weights
from radixlm_srt.text.tokenizer import Tokenizer
from tiny import (
    CORPUS,
    EOS,
    SPECIAL,
    byte_level_tokenizer,
    edit_json,
    make_model,
    sentencepiece_tokenizer,
    write_tokenizer,
)

CPU = torch.device("cpu")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
TEXTS = ["the lazy fox", "The  other\ndog's 12 é海", "fox</s>"]


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def converting_here(monkeypatch):
    """A second interpreter would take seconds to import transformers."""
    monkeypatch.setattr(model_files, "convert_tokenizer", convert)


def greedy_tokens(folder):
    (result,) = load(folder).run(job(0, [5, 60, 70], 8))
    return result.tokens


def pickle_weights(folder, shards=1, **options):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    if shards == 1:
        torch.save(tensors, folder / "pytorch_model.bin", **options)
        return
    file_of = {name: f"pytorch_model-{at % shards}.bin" for at, name in enumerate(tensors)}
    for file in set(file_of.values()):
        torch.save(
            {name: tensors[name] for name in tensors if file_of[name] == file}, folder / file
        )
    index = {"metadata": {}, "weight_map": file_of}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def split_tokenizer(folder):
    """Leave the tokenizer only as vocab.json and merges.txt."""
    Backend.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    settings = {"tokenizer_class": "GPT2Tokenizer", "unk_token": "</s>", "add_bos_token": True}
    edit_json(folder / "tokenizer_config.json", **settings, additional_special_tokens=SPECIAL)


# Weights


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"shards": 3}),
        ("llama", {"_use_new_zipfile_serialization": False}),
        ("olmo2", {"shards": 2}),  # transformers' code
    ],
)
def test_pickled_weights_give_the_same_text(tmp_path, family, options):
    folder = make_model(tmp_path, family)
    wanted = greedy_tokens(folder)
    pickle_weights(folder, **options)
    assert greedy_tokens(folder) == wanted


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_no_code_in_pickled_weights_runs(tmp_path, family):
    folder = make_model(tmp_path, family)
    pickle_weights(folder)
    torch.save({"a": MakesFolder(tmp_path / "made")}, folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="objects other than tensors"):
        load(folder)
    assert not (tmp_path / "made").exists()


def test_pickled_weights_that_are_cut_or_are_no_model_are_refused(folder):
    pickle_weights(folder)
    path = folder / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(StartupError, match=r"pytorch_model\.bin is damaged"):
        load(folder)
    torch.save({"step": 3, "model": {}}, path)
    with pytest.raises(StartupError, match="only a model's tensors"):
        load(folder)


def test_pickles_are_read_only_where_asked_for(folder):
    pickle_weights(folder)
    with pytest.raises(StartupError, match=r"has no model\.safetensors\."):
        find_weights(str(folder), folder, quiet=True)

    files = [str(folder / "pytorch_model.bin")]
    weights = open_weights(read_spec(folder), files, torch.float32, CPU, None, quiet=True)
    with pytest.raises(StartupError, match="is damaged"), weights:
        pass

    index = {"weight_map": {"a": "pytorch_model.bin"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(StartupError, match="of another format"):
        find_weights(str(folder), folder, quiet=True, allow_pickle=True)


def test_a_model_that_started_from_pickles_is_not_updated_from_them(folder):
    pickle_weights(folder)
    driver = load(folder)
    change = Change(0, "update_weights", [str(folder / "pytorch_model.bin")], str(folder))
    assert "header" in str(driver.changes.make(change))  # safetensors' own complaint


# Tokenizers


def test_an_engine_starts_from_the_older_files_and_with_tokens_past_the_embedding(
    folder, tiny_engine
):
    pickle_weights(folder)
    split_tokenizer(folder)
    first = byte_level_tokenizer().get_vocab_size()
    (folder / "added_tokens.json").write_text(
        json.dumps({f"<extra_{token}>": token for token in range(first, 330)})
    )
    params = SamplingParams(regex="(the|fox|[a-z]){8}", temperature=0)
    with Engine(folder, device="cpu", kv_tokens=256, quiet=True) as engine:
        assert engine.tokenize("<extra_329>")[-1] == 329
        for text in TEXTS:
            assert engine.tokenize(text) == tiny_engine.tokenize(text)
        assert engine.generate("the", params).text == tiny_engine.generate("the", params).text


def test_a_tokenizer_model_encodes_as_sentencepiece_does(folder, converting_here):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        num_threads=1,
    )
    (folder / "tokenizer.json").unlink()
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    edit_json(folder / "tokenizer_config.json", **settings)
    tokenizer = read_model_files(EngineConfig(model=str(folder))).tokenizer
    original = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    for text in TEXTS[:2]:
        (ids,) = tokenizer.encode([text])
        assert ids == original.encode(text, add_bos=True)
        assert tokenizer.decode(ids, skip_special_tokens=True) == text


def test_a_class_that_does_not_read_the_files_is_refused(folder):
    split_tokenizer(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    with pytest.raises(ValueError, match="does not read them"):
        convert(folder, trust_remote_code=False)


def unigram_tokenizer():
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theofx", "the", "fox"]
    backend = Backend(models.Unigram([(piece, -1.0) for piece in pieces], 0, True))
    backend.add_special_tokens(SPECIAL)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return backend


@pytest.mark.parametrize("make", [byte_level_tokenizer, sentencepiece_tokenizer, unigram_tokenizer])
@pytest.mark.parametrize("pieces_without_rows", [0, 2])
def test_constraints_leave_out_the_tokens_that_have_no_row(tmp_path, make, pieces_without_rows):
    backend = make()
    rows = backend.get_vocab_size() - pieces_without_rows
    backend.add_special_tokens(["<image_soft_token>"])
    vocabulary = Vocabulary(Tokenizer(write_tokenizer(tmp_path, backend)), rows, [EOS])
    assert vocabulary.tokens.vocab_size == rows

    text = f"{CORPUS[0]} <image_soft_token>"
    matcher = LLMatcher(vocabulary.tokens, LLMatcher.grammar_from_regex(text))
    tokens = vocabulary.tokenize(list(text.encode()))
    assert max(tokens) < rows
    assert matcher.consume_tokens(tokens)
    assert matcher.is_accepting()


# Settings


def test_attn_factor_multiplies_yarn_s_scale(folder):
    def table(**settings):
        edit_json(folder / "config.json", rope_parameters=YARN | settings)
        return rotation_table(read_spec(folder).attention.rope, 16, 64, CPU)

    # As DeepSeek-R1-0528-Qwen3-8B does, to undo the scale.
    undone = table(attn_factor=1 / (1 + 0.1 * math.log(4)))
    torch.testing.assert_close(undone, table(attention_factor=1.0))
    assert not torch.allclose(undone, table())


@pytest.mark.parametrize("family", ["qwen2", "olmo2"])
def test_dual_chunk_attention_ends_the_context_at_its_first_chunk(folder, family):
    dual = {"chunk_size": 1024, "local_size": 64, "original_max_position_embeddings": 2048}
    changes = {"model_type": family, "dual_chunk_attention_config": dual}
    edit_json(folder / "config.json", drop=["architectures"], **changes)
    assert read_spec_here(folder).positions == 960


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"logit_scale": 0.5}, "logit_scale"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"per_layer_config": {"0": {"hidden_act": "gelu"}}}, "per_layer_config"),
        ({"rope_parameters": YARN | {"extrapolation_factor": 0.5}}, "extrapolation_factor"),
        ({"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_parameters": YARN | {"made_up": 2}}, "made_up"),
        ({"rope_parameters": {"attn_factor": 2}}, "attn_factor"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "olmo2", "rope_parameters": YARN | {"attn_factor": 2}}, "attn_factor"),
        ({"model_type": "olmo2", "is_causal": False}, "is_causal"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_by_name(folder, changes, name):
    edit_json(folder / "config.json", drop=["architectures"], **changes)
    with pytest.raises(StartupError, match=f"{name}.*does not support"):
        read_spec(folder)


def test_neutral_values_are_taken(folder):
    rope = YARN | {"attn_factor": 1.0, "extrapolation_factor": 1.0, "finetuned": True}
    neutral = {"is_causal": True, "logit_scale": 1.0, "dual_chunk_attention_config": None}
    edit_json(folder / "config.json", rope_parameters=rope, **neutral)
    assert read_spec(folder).positions == 8192


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_reads_every_setting_that_transformers_gives_it(family):
    inert = {
        *transformers.PreTrainedConfig().to_dict(),
        *("bos_token_id", "pad_token_id", "use_cache", "pretraining_tp", "_sliding_window_pattern"),
        *("attention_dropout", "initializer_range"),  # These are for training.
        *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    }
    read_elsewhere = {"eos_token_id", "rope_parameters", "attn_logit_softcapping"}
    settings = transformers.AutoConfig.for_model(family).get_text_config().to_dict()
    assert settings.keys() - inert - read_elsewhere <= set(FAMILIES[family].__struct_fields__)


@pytest.mark.parametrize(
    ("name", "value"), [("suppress_tokens", [7]), ("stop_strings", ["a"]), ("min_new_tokens", 5)]
)
def test_a_default_that_is_not_applied_is_named(folder, caplog, name, value):
    edit_json(folder / "generation_config.json", num_beams=1, **{name: value})
    read_defaults(folder, 320, None)
    (message,) = caplog.messages
    assert f"sets {name}" in message


def test_an_end_token_is_found_in_the_text_half_of_a_config(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 7}}')
    assert read_defaults(tmp_path, 320, tokenizer_eos=8).eos_ids == {7, 8}


# Revisions


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Every repository holds ``folder``'s files. Gives the commit of each file that is fetched.

    The branch "v1" moves as soon as it has been read.
    """
    commits = {"v1": iter(["old", "new"]), None: iter(["main"])}
    fetched = {}

    def snapshot_download(name, revision, allow_patterns):
        commit = next(commits[revision]) if revision in commits else revision
        if commit == "gone":
            raise OSError("404")
        snapshot = tmp_path / name / commit
        if name == "a/lora":  # A test has put its files there.
            return snapshot
        snapshot.mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for file in fnmatch.filter(os.listdir(folder), pattern):
                shutil.copy(folder / file, snapshot)
                fetched[f"{name}/{file}"] = commit
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return fetched


def test_every_file_comes_from_the_commit_that_a_revision_first_named(folder, hub, converting_here):
    pickle_weights(folder, shards=2)
    split_tokenizer(folder)
    read_model_files(EngineConfig(model="a/b", tokenizer="a/b", revision="v1"))
    assert hub == {f"a/b/{file}": "old" for file in os.listdir(folder)}


def test_a_revision_holds_for_the_tokenizer_and_no_second_copy_is_fetched(folder, hub):
    for unwanted in ("pytorch_model.bin", "tokenizer.model"):
        (folder / unwanted).touch()
    read_model_files(EngineConfig(model="a/b", tokenizer="c/d", revision="abc"))
    assert set(hub.values()) == {"abc"}
    assert {"a/b/model.safetensors", "c/d/tokenizer.json"} <= hub.keys()
    assert not [file for file in hub if file.endswith((".bin", ".model"))]


@pytest.mark.parametrize(("recorded", "of_base"), [(None, "abc"), ("def", "def")])
def test_a_revision_holds_for_an_adapter_and_its_base(folder, hub, tmp_path, recorded, of_base):
    adapter = make_adapter(tmp_path / "a" / "lora" / "abc", folder)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="a/b", revision=recorded)
    files = read_model_files(EngineConfig(model="a/lora", revision="abc"))
    assert files.folder == tmp_path / "a" / "b" / of_base
    assert len(files.adapters.by_name) == 1

    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/moved/away")
    with pytest.raises(StartupError, match="serve BASE --lora NAME="):
        read_model_files(EngineConfig(model=str(adapter)))
    shutil.copytree(folder, adapter, ignore=lambda *_: ["model.safetensors"], dirs_exist_ok=True)
    with pytest.raises(StartupError, match=r"no model\.safetensors.*serve BASE --lora NAME="):
        read_model_files(EngineConfig(model=str(adapter)))


def test_a_revision_that_cannot_hold_is_refused(folder, hub):
    edit_json(folder / "config.json", auto_map={"AutoConfig": "c/d--code.Config"})
    for options, message in [
        ({"model": "a/b", "revision": "gone"}, "at the revision gone"),
        ({"model": "a/b", "revision": ""}, "not empty"),
        ({"model": str(folder), "revision": "v1"}, "is a folder"),
        ({"model": "a/b", "revision": "v1", "trust_remote_code": True}, "another repository"),
    ]:
        with pytest.raises(StartupError, match=message):
            read_model_files(EngineConfig(**options))
