"""--weights-dir needs a key, and no request's path leads out of it."""

import pytest

from radixlm_srt import RequestError, StartupError
from radixlm_srt.api.weights_folder import WeightsFolder
from radixlm_srt.commands.flags import make_parser
from radixlm_srt.server.config import ServerConfig


@pytest.fixture
def root(tmp_path):
    """A root with good and bad folders in it, beside a folder whose name starts as its own."""
    root = tmp_path / "runs"
    outside = tmp_path / "runs-private"
    for folder in (root / "step1", outside):
        folder.mkdir(parents=True)
        (folder / "model.safetensors").touch()
    (root / "latest").symlink_to("step1")
    (root / "escape").symlink_to(outside)
    (root / "loop").symlink_to("loop")
    (root / "linked").mkdir()
    (root / "linked/model.safetensors").symlink_to(outside / "model.safetensors")
    (root / "pickled").mkdir()
    (root / "pickled/pytorch_model.bin").touch()
    return root


def test_a_path_is_resolved_under_the_root(root):
    for path in ("step1", "latest", "linked/../step1", str(root / "step1")):
        assert WeightsFolder(root).find(path, "model_path") == root.resolve() / "step1"


def test_what_is_outside_looks_like_what_is_missing(root):
    outside = [str(root) + "-private", "../runs-private", "escape"]
    missing = ["step2", "step1/model.safetensors", "loop", "a\0b", "x" * 5000]
    for path in outside + missing:
        with pytest.raises(RequestError, match="is not a folder under --weights-dir") as caught:
            WeightsFolder(root).find(path, "model_path")
        assert caught.value.param == "model_path"


@pytest.mark.parametrize(
    ("path", "cause"), [("linked", "a link that leads out"), ("pickled", "no .safetensors file")]
)
def test_a_folders_files_are_checked(root, path, cause):
    with pytest.raises(RequestError, match=cause):
        WeightsFolder(root).find(path, "model_path")


def test_the_flag_needs_a_key_a_folder_and_one_engine(root):
    assert ServerConfig(weights_dir=root, api_key="k").weights_dir == root
    with pytest.raises(StartupError, match="needs a key"):
        ServerConfig(weights_dir=root)
    with pytest.raises(StartupError, match="is not a folder"):
        ServerConfig(weights_dir=root / "missing", api_key="k")
    with pytest.raises(StartupError, match="with replicas"):
        ServerConfig(weights_dir=root, api_key="k", replicas=2)
    with pytest.raises(SystemExit):
        make_parser().parse_args(["serve", "m", "--weights-dir", ""])
