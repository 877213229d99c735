"""Images in programs: on each backend, across forks and turns, and in a saved state."""

import json
import pickle

import pytest
from short_programs import run

import radixlm as rl
from radixlm.backends import native
from radixlm_srt.api.image_store import ImageStore
from radixlm_srt.text.image_references import Reference
from seeing import data_url, file_of, picture
from serving import KEY

CAT = file_of(picture(0))
WORD = {"regex": "[a-z]{6}", "temperature": 0}


@pytest.fixture
def posted(monkeypatch):
    """The names of the calls that go over HTTP."""
    names = []
    post = native._post_by_http

    def recording(client, name, fields, on_event):
        names.append(name)
        return post(client, name, fields, on_event)

    monkeypatch.setattr(native, "_post_by_http", recording)
    return names


@pytest.fixture
def endpoint(seeing_server, posted):
    with rl.RuntimeEndpoint(seeing_server.url, api_key=KEY) as backend:
        yield backend


@rl.function
def ask(s, page):
    s += rl.user("Is " + rl.image(page) + " a fox?")
    s += rl.assistant(rl.gen("answer", 8, temperature=0, heal=False))


@rl.function
def interview(s, first, second):
    s += rl.user(rl.image(first) + "Look.")
    forks = s.fork(4)
    forks += lambda index: rl.assistant(f"{index}" + rl.gen("word", **WORD))
    s += rl.assistant(rl.select("pick", ["yes", "no"]))
    s += rl.user("And " + rl.image(second) + rl.image(first))
    s += rl.assistant(rl.select("other", ["yes", "no"]) + rl.gen("last", **WORD))
    forks.join()


def test_the_three_backends_agree(seeing_engine, seeing_server, endpoint, tmp_path):
    path = tmp_path / "cat.png"
    path.write_bytes(CAT)
    wanted = ask.run(CAT, backend=endpoint)
    assert wanted.get_meta_info("answer")["prompt_tokens"] > 40
    with rl.Engine(seeing_engine) as engine:
        for page in (path, str(path), picture(0), data_url(CAT)):
            assert ask.run(page, backend=engine)["answer"] == wanted["answer"]
        assert ask.run(picture(1), backend=engine)["answer"] != wanted["answer"]

    @rl.function
    def ask_plainly(s):
        s += wanted.messages()[0]
        s += rl.assistant(rl.gen("answer", 8, temperature=0))

    with rl.OpenAI("m", base_url=f"{seeing_server.url}/v1", api_key=KEY) as api:
        assert ask_plainly.run(backend=api)["answer"] == wanted["answer"]
        assert "outside a role" in str(run(api, rl.image(CAT) + rl.gen()).error())


def test_forks_turns_and_runs_send_each_image_once(endpoint, posted, seeing_server):
    pages = (picture(5), picture(6))
    state = interview.run(*pages, backend=endpoint)
    compiled = interview.compile().run(*pages, backend=endpoint)
    assert compiled.text() == state.text()
    assert posted.count("image") == 2

    # The ids that were settled call by call are those of the whole text.
    reply = seeing_server.post("/tokenize", messages=state.messages()[:-1])
    assert state.get_meta_info("other")["prompt_tokens"] == pytest.approx(reply["count"], abs=2)


@pytest.mark.parametrize("form", ["json", "pickle"])
def test_a_saved_state_keeps_its_image(form, endpoint):
    @rl.function
    def go_on(s):
        s += rl.user("Why?") + rl.assistant(rl.gen("why", **WORD))

    state = ask.run(CAT, backend=endpoint)
    assert json.loads(state.to_json())["version"] == 2
    if form == "json":
        saved = rl.State.from_json(state.to_json())
    else:
        saved = pickle.loads(pickle.dumps(state))
    assert saved.messages() == state.messages()
    assert saved.messages()[0]["content"][1]["image_url"]["url"] == data_url(CAT)
    ours, wanted = (
        go_on.run_from(each, backend=endpoint, cache_salt=form) for each in (saved, state)
    )
    assert ours.text() == wanted.text()
    assert (
        ours.get_meta_info("why")["prompt_tokens"] == wanted.get_meta_info("why")["prompt_tokens"]
    )


def test_text_that_looks_like_an_image_stays_text(endpoint, posted):
    lookalike = str(Reference.to("0" * 64))
    state = run(endpoint, rl.user(lookalike + rl.image(CAT)), rl.assistant(rl.gen("x", 1)))
    assert state.error() is None
    assert state.messages()[0]["content"][0] == {"type": "text", "text": lookalike}


def test_what_is_no_image_or_cannot_be_seen_is_refused(backend):
    for source in (b"text", "https://example.invalid/a.png", 5):
        with pytest.raises(ValueError, match=r"not a PNG|fetches no URL|must be given"):
            rl.image(source)
    for prompt in (rl.image(CAT), rl.user(rl.image(CAT))):
        assert "takes no images" in str(run(backend, prompt, rl.gen("x", 1)).error())


def test_the_store_keeps_salts_apart_and_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr("radixlm_srt.api.image_store.MOST_BYTES", 2 * len(CAT))
    (reference,) = rl.image(CAT).terms
    store = ImageStore()
    store.put(CAT, "a")
    assert (store.get(reference, "a"), store.get(reference, "b")) == (CAT, None)
    store.put(CAT, "b")
    assert (store.get(reference, "a"), store.get(reference, "b")) == (None, CAT)
