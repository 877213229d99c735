"""Each family that takes images, against transformers: cold, cached, in chunks and in graphs."""

import random
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from msgspec.structs import replace

from driver import job
from families import edit_tensors
from harness import fake_graphs, load, record_logits
from radixlm_srt.common.messages import Change
from radixlm_srt.frontend.images import ImageReader, PromptImages
from radixlm_srt.models.weights.in_place import tensors_in
from radixlm_srt.text.tokenizer import Tokenizer
from seeing import (
    IMAGE,
    SEEING,
    image_processor,
    make_seeing,
    picture,
    seeing_logits,
    seeing_reference,
)

CAT = picture(0, width=24, height=16)
DOG = picture(1, width=24, height=16)
TOWER = picture(2, width=9, height=30)
OPENING = "the quick brown fox jumps over a lazy dog: "


class Asker:
    """Puts prompts to a model in this process, by way of the frontend's own code for images."""

    def __init__(self, folder, kind, **options):
        self.driver = load(folder, step_tokens=80, **options)
        self.tokenizer = Tokenizer(folder)
        self.tower = self.driver.runner.images.tower
        self._kind = kind
        self.reference = seeing_reference(folder)
        self._logits = record_logits(self.driver)
        core = SimpleNamespace(ready=self.driver.ready, call=self._lay_out)
        self._reader = ImageReader(core, self.tokenizer, frozenset())

    def _lay_out(self, command, size):
        return self.tower.sight.lay_out(*map(int, size.split()))

    def prompt(self, *parts):
        images = PromptImages(self._reader, "", "prompt")
        text = "".join(part if isinstance(part, str) else images.add(part) for part in parts)
        (ids,) = self.tokenizer.encode([images.expand(text)])
        return images.placed(ids)

    def check(self, *parts, tolerance=2e-3):
        """Compare the logits of three draws. Returns how many tokens were cached."""
        prompt = self.prompt(*parts)
        self._logits.clear()
        asked = job(0, prompt, 3, images=prompt.images, logit_bias={IMAGE: -100})
        (result,) = self.driver.run(asked)
        pictures = [part for part in parts if not isinstance(part, str)]
        wanted = seeing_logits(self.reference, self._kind, prompt + result.tokens[:-1], pictures)
        torch.testing.assert_close(torch.cat(self._logits), wanted[-3:], atol=tolerance, rtol=0)
        return result.cached


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    folders = {}

    def folder(kind):
        if kind not in folders:
            folders[kind] = make_seeing(tmp_path_factory.mktemp(kind), kind)
        return folders[kind]

    return folder


@pytest.mark.parametrize("kind", SEEING)
def test_logits_equal_those_of_transformers_cold_and_cached(kind, folder_of, monkeypatch):
    asker = Asker(folder_of(kind), kind)
    encoded = []
    encode = asker.tower.encode
    monkeypatch.setattr(asker.tower, "encode", lambda pixels: encoded.append(1) or encode(pixels))
    cat = asker.prompt(OPENING, CAT).images[0]

    assert asker.check(OPENING, CAT, " and ", TOWER, " what?") == 0
    assert asker.check(OPENING, CAT, " and ", TOWER, " what?") > cat.end
    assert asker.check(OPENING, DOG, " and ", TOWER, " what?") <= cat.start
    asker.check("again ", TOWER, " and ", CAT, " why?")
    assert len(encoded) == 3


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_prompt_goes_on_from_the_middle_of_an_image(kind, folder_of):
    asker = Asker(folder_of(kind), kind)
    asker.check(OPENING, CAT, " what?")
    cache = asker.driver.scheduler.cache
    cat = asker.prompt(OPENING, CAT).images[0]
    cache.give_back(cache.tree.evict(cache.tree.evictable - cat.start - 5))
    cached = asker.check(OPENING, CAT, " what?")
    assert cached == cat.start + 5 or kind == "qwen3_5"  # It has no state there.


def test_graphs_decode_after_an_image_beside_text(folder_of, monkeypatch):
    asker = Asker(folder_of("qwen3_5"), "qwen3_5")
    prompt = asker.prompt(OPENING * 3, CAT, " what?")
    asked = [job(0, prompt, 6, images=prompt.images), job(1, [5, 6, 7], 9)]
    wanted = [asker.driver.run(each)[0].tokens for each in asked]
    asker.driver.scheduler.flush()

    runner = asker.driver.runner
    attention = runner.attention
    plan = runner.recurrence.plan  # In torch it would refuse a graph.
    monkeypatch.setattr(runner.recurrence, "plan", lambda runs, size, _: plan(runs, size, False))
    monkeypatch.setattr(runner.recurrence, "suits_graph", lambda runs: True)
    replayed = fake_graphs(runner, monkeypatch)
    runner.attention = attention  # for the steps with an image's positions
    assert [result.tokens for result in asker.driver.run(*asked)] == wanted
    assert len(replayed) >= 6


def test_an_image_cut_by_chunks_keeps_its_rows_and_columns(folder_of):
    asker = Asker(folder_of("qwen3_5"), "qwen3_5")
    opening = "q" * 70
    cat = asker.prompt(opening, CAT).images[0]
    assert cat.start < 80 < cat.end
    asker.check(opening, CAT, " what?")


@pytest.mark.parametrize("kind", ["idefics3", "gemma4", "qwen3_5"])
def test_a_layout_has_as_many_tokens_as_the_processor_gives(kind, folder_of):
    sight = load(folder_of(kind)).runner.images.tower.sight
    rng = random.Random(0)
    sizes = [(1, 1), (3, 1), (1, 3), (100, 1), (2, 150)]
    sizes += [(rng.randint(1, 90), rng.randint(1, 90)) for _ in range(25)]
    for size in sizes:
        assert sight.pixels(picture(0, *size))[1] == sight.lay_out(*size).tokens, size


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_the_text_around_an_image_is_that_of_transformers(kind, folder_of):
    """The other families' whole processors need torchvision."""
    asker = Asker(folder_of(kind), kind)
    names = {"image_token": "<image>", "boi_token": "<begin>", "eoi_token": "<finish>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder_of(kind) / "tokenizer.json"), extra_special_tokens=names
    )
    if kind == "gemma3":
        whole = transformers.Gemma3Processor(image_processor(kind), tokenizer, image_seq_length=16)
    else:
        whole = transformers.Idefics3Processor(image_processor(kind), tokenizer, image_seq_len=4)
    text = f"a {whole.image_token} b {whole.image_token}"
    (wanted,) = whole(text=[text], images=[[CAT, picture(3, 20, 20)]])["input_ids"]
    assert asker.prompt("a ", CAT, " b ", picture(3, 20, 20)) == list(wanted)


def test_a_processor_that_transformers_does_not_export_is_found(folder_of, monkeypatch):
    folder = folder_of("idefics3")
    monkeypatch.setattr(transformers, "Idefics3ImageProcessorPil", None)  # as good as in 5.17
    assert load(folder).runner.images


def test_a_failure_to_process_an_image_fails_its_request_alone(folder_of):
    asker = Asker(folder_of("idefics3"), "idefics3")
    prompt = asker.prompt(OPENING, CAT)
    broken = job(0, prompt, 2, images=(replace(prompt.images[0], file=b"no image"),))
    results = asker.driver.run(broken, job(1, [5, 6], 2))
    assert [result.finish for result in results] == ["error", "length"]
    asker.check(OPENING, CAT, " what?")


def update(asker, folder):
    files = [str(folder / "model.safetensors")]
    return asker.driver.changes.make(Change(0, "update_weights", files, str(folder)))


@pytest.mark.parametrize("is_asleep", [False, True])
def test_new_weights_reach_the_tower_and_its_old_embeddings_go(
    is_asleep, folder_of, tmp_path, monkeypatch
):
    monkeypatch.setattr("radixlm_srt.worker.sleep.MOVED_FROM", ("cpu",))  # as from a GPU
    asker = Asker(folder_of("idefics3"), "idefics3")
    asker.check(OPENING, CAT, " what?")
    trained = shutil.copytree(folder_of("idefics3"), tmp_path / "trained")
    edit_tensors(trained, lambda name, tensor: {name: -tensor if "connector" in name else tensor})
    if is_asleep:
        assert asker.driver.changes.make(Change(0, "sleep")) is None
        held = tensors_in([asker.tower, asker.driver.runner.images.embeddings])
        assert {tensor.untyped_storage().nbytes() for tensor in held} == {0}
    assert update(asker, trained) is None
    assert asker.driver.changes.make(Change(0, "wake")) is None
    asker.driver.scheduler.flush()
    asker.reference = seeing_reference(trained)
    asker.check(OPENING, CAT, " what?")


def test_a_tower_that_has_diverged_is_refused(folder_of, tmp_path):
    asker = Asker(folder_of("idefics3"), "idefics3")
    trained = shutil.copytree(folder_of("idefics3"), tmp_path / "trained")
    edit_tensors(trained, lambda name, tensor: {name: tensor / (0 if "connector" in name else 2)})
    assert "proj.weight is not finite" in update(asker, trained)
    asker.check(OPENING, CAT, " what?")


def test_a_tower_that_is_unwanted_or_damaged_leaves_a_text_model(tmp_path):
    folder = make_seeing(tmp_path, "idefics3")
    driver = load(folder, images=False)
    assert (driver.runner.images, driver.scheduler.images) == (None, None)
    assert "--no-images" in driver.ready.sight

    edit_tensors(folder, lambda name, tensor: {} if "connector" in name else {name: tensor})
    driver = load(folder)
    assert "lacks the tensor connector." in driver.ready.sight
    assert driver.scheduler.images is None
    assert driver.run(job(0, [5, 6], 2))[0].finish == "length"


@pytest.mark.parametrize(("room", "sees"), [(2**30, True), (2**20, False)])
def test_the_tower_is_planned_before_the_pool(room, sees, folder_of, monkeypatch):
    free = 2**32
    monkeypatch.setattr("radixlm_srt.worker.startup.free_memory", lambda device: free)
    monkeypatch.setattr("radixlm_srt.models.bridge.tower.Tower.weight_bytes", free - room)
    ready = load(folder_of("idefics3")).ready
    assert bool(ready.limits.image_tokens) == sees
    assert sees or "does not fit" in ready.sight


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "gemma4", "qwen3_5"])
def test_the_tuned_path_takes_images(kind, folder_of):
    asker = Asker(folder_of(kind), kind, device="cuda", dtype="bfloat16")
    for _ in range(2):
        asker.check(OPENING, CAT, " and ", TOWER, " what?", tolerance=0.4)
