"""The command line: a file of flags, several names, and the flags of other servers."""

import re

import pytest

from radixlm_srt.commands.arguments import parse
from radixlm_srt.commands.flags import make_parser
from radixlm_srt.commands.peers_flags import ADVICE


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as exit_info:
        parse([str(word) for word in words])
    assert exit_info.value.code == 2
    return capsys.readouterr().err.partition("error: ")[2]


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit):
        parse(["--version"])
    assert re.fullmatch(r"radixlm \S+\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    "line",
    [
        "model --served-model-name a b",
        "--served-model-name a b model",
        "--served-model-name a model --served-model-name=b",
    ],
)
def test_the_model_is_found_beside_its_names(line):
    args = parse(["serve", *line.split()])
    assert (args.model, args.served_model_name, args.other_model_names) == ("model", "a", ("b",))


def test_a_peers_command_line_is_answered_flag_by_flag(capsys):
    line = "serve --model-path m -tp 2 --max_model_len=9 --kv-token 5 --xyz --lease-seconds -1"
    assert refusal(capsys, *line.split()).splitlines()[1:] == [
        "  --model-path: give the model with no flag before it",
        "  -tp: use --tp",
        "  --max_model_len: use --context-length",
        "  --kv-token: did you mean --kv-tokens?",
        "  --xyz",
    ]


def test_advice_names_only_our_flags_and_hides_none():
    commands = {}
    make_parser(commands)
    ours = set(commands["serve"]._option_string_actions)
    assert set(re.findall(r"--[a-z-]+", " ".join(ADVICE.values()))) <= ours
    assert not ours & ADVICE.keys()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_flags_and_the_command_line_wins(tmp_path, encoding):
    lines = [
        "model: from-file  # a comment",
        "port: 1",
        "kv_tokens: 64",
        "served-model-name: [1.10, no]",
        "allow-origin: [a]",
        "overlap: false",
        "no-cuda-graphs: True",
        "prefix-cache: true",
        "quiet: false",
        "tokenizer: null",
    ]
    path = tmp_path / "flags.yaml"
    path.write_bytes("\r\n".join(lines).encode(encoding))
    args = parse(["serve", "--config", str(path), "--port", "2", "--allow-origin=b"])
    assert (args.model, args.port, args.kv_tokens, args.allow_origin) == ("from-file", 2, 64, ["b"])
    assert (args.served_model_name, args.other_model_names) == ("1.10", ("no",))
    assert (args.overlap, args.cuda_graphs, args.prefix_cache) == (False, False, True)
    assert (args.quiet, args.tokenizer) == (False, None)
    assert parse(["serve", "given", "--config", str(path)]).model == "given"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max-model-len: 5", "--max-model-len: use --context-length"),
        ("model: m\nport: many", "--port: invalid int value"),
        ("model: m\napi-key:", "api-key in --config needs a value"),
        ("model: m\nimage-hosts: [a, b]", "image-hosts in --config takes one value"),
        ("model: m\napi-key: [a, b]", "api-key in --config takes one value"),
        ("model: m\nlora: a=x\nlora: b=y", "lora is in --config twice"),
        ("model: m\nkv-tokens: 1\nkv_tokens: 2", "kv-tokens is in --config twice"),
        ("speculative-config.method: ngram", "use --speculate"),
        ("model: m\nquiet: maybe", "must be true or false"),
        ("- port", "must hold lines such as"),
        ("a: [", "cannot be read as YAML"),
        ("", "required: MODEL"),
    ],
)
def test_a_bad_file_is_named(tmp_path, capsys, text, cause):
    path = tmp_path / "flags.yaml"
    path.write_text(text)
    assert cause in refusal(capsys, "serve", "--config", path)


def test_a_missing_file_is_named(tmp_path, capsys):
    assert "cannot be opened: No such file" in refusal(capsys, "serve", "--config", tmp_path / "x")


def test_a_file_may_give_lists_and_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / "flags.yaml"
    path.write_text("model: m\nlora: [a=x, b=y]\nallow-origin: [c, d]\nprofile-dir: ~/traces")
    args = parse(["serve", "--config", str(path)])
    assert (args.lora, args.allow_origin) == ({"a": "x", "b": "y"}, ["c", "d"])
    assert args.profile_dir == tmp_path / "traces"
