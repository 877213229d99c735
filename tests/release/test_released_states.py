"""States that were saved in each format version open whole. Never write the files again."""

import base64
import datetime
import io
import pickle
from pathlib import Path

import pytest
from PIL import Image

import radixlm as rl

FOLDER = Path(__file__).parent / "state"


@rl.function
def thank(s):
    s += rl.user("Thanks") + rl.assistant(rl.gen("last", max_tokens=1))


@pytest.mark.parametrize(
    ("name", "load"), [("version1.json", rl.State.from_json), ("version1.pickle", pickle.loads)]
)
def test_a_saved_state_opens_and_goes_on(tiny_engine, name, load):
    state = load((FOLDER / name).read_bytes())
    assert state.text().startswith("Prefaceuser: One more than 1?\n")
    assert state["answer"] == "Two"
    assert state.get_meta_info("answer")["steps"] == 1
    assert state["days"] == ['["2030-01-02"]']
    assert state.value("days") == [[datetime.date(2030, 1, 2)]]
    assert state["own"] == {1: (2, 3)}
    assert state.ret_value == {"done"}
    assert state.messages()[1]["tool_calls"][0]["function"]["name"] == "add"

    with rl.Engine(tiny_engine) as backend:
        longer = thank.run_from(state, backend=backend)
    assert longer.messages()[:-2] == state.messages()
    assert longer.text().startswith("Preface")
    assert longer.value("days") == state.value("days")


def test_a_saved_state_has_its_image():
    state = rl.State.from_json((FOLDER / "version2.json").read_bytes())
    assert state["answer"] == "Red"
    text, image = state.messages()[0]["content"]
    assert text["text"] == "Colour?"
    _, _, encoded = image["image_url"]["url"].partition(",")
    assert Image.open(io.BytesIO(base64.b64decode(encoded))).getpixel((1, 0)) == (255, 0, 0)
