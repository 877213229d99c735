"""The routing policy, without Ray."""

import random
from collections import Counter

import pytest

from radixlm_srt.replicas import policy as rules
from radixlm_srt.replicas.routing_key import read_routing_key


@pytest.fixture
def policy():
    policy = rules.Policy()
    policy.set_replicas("abcd")
    return policy


def text(seed, length):
    return random.Random(seed).randbytes(length // 2).hex()


def send(policy, finish=True, avoid=(), **fields):
    """Route a request, and return its replica's name. Without ``finish`` it stays open."""
    key = read_routing_key(fields)
    replica = policy.route(key, avoid)
    if finish:
        policy.finish(key, replica)
    return replica.name


def test_documents_under_one_system_prompt_fill_all_pools_and_their_questions_follow(policy):
    documents = [text("system", 1000) + text(i, 4000) for i in range(40)]
    homes = [send(policy, prompt=document + "Why?") for document in documents]
    assert set(Counter(homes).values()) <= {9, 10, 11}
    assert [send(policy, text=[document + text(0, 200)]) for document in documents] == homes


def test_a_conversation_stays_where_it_is_however_little_of_the_prompt_it_is(policy):
    system = {"role": "system", "content": text("system", 8000)}
    chats = [[system, {"role": "user", "content": f"I am number {i}"}] for i in range(40)]
    homes = [send(policy, finish=False, messages=chat) for chat in chats]
    for replica in policy.replicas.values():
        replica.load = 0
    turns = [{"content": "Hello", "role": "assistant"}, {"role": "user", "content": "Who am I?"}]
    assert len(set(homes)) > 2
    assert [send(policy, messages=chat + turns) for chat in chats] == homes


def anthropic_turn(document, turns):
    """A request as Claude Code sends it, with a first line and a cache mark that move each turn."""
    *earlier, last = ["Read it", "Done", "Why?"][:turns]
    marked = [{"type": "text", "text": last, "cache_control": {"type": "ephemeral"}}]
    contents = zip(["user", "assistant", "user"], [*earlier, marked], strict=False)
    return {
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={turns}"},
            {"type": "text", "text": document},
        ],
        "messages": [{"role": role, "content": content} for role, content in contents],
    }


def responses_turn(document, turns):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": document}]},
        {"type": "function_call", "id": "fc_1", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "Nothing"},
    ]
    return {"instructions": "Be brief", "input": items[:turns] if turns > 1 else document}


@pytest.mark.parametrize("turn", [anthropic_turn, responses_turn])
def test_the_other_chat_apis_are_routed_by_prefix(policy, turn):
    documents = [text(i, 4000) for i in range(12)]
    homes = [send(policy, **turn(document, 1)) for document in documents]
    assert len(set(homes)) == 4
    assert [send(policy, **turn(document, 3)) for document in reversed(documents)] == homes[::-1]

    first, later = (read_routing_key(turn(documents[0], turns)) for turns in (1, 3))
    assert first.marks[-1].length == first.size
    assert first.marks[-1] in later.marks


STORED = "resp_abc1_" + "0" * 32


@pytest.mark.parametrize(
    ("fields", "store"),
    [
        ({"previous_response_id": STORED, "input": "a"}, "abc1"),
        ({"input": [{"role": "user"}, {"type": "item_reference", "id": f"{STORED}_0"}]}, "abc1"),
        ({"input": [{"id": f"{STORED}_0"}]}, "abc1"),
        ({"input": [{"id": f"{STORED}_0", "role": "assistant", "content": "a"}]}, None),
        ({"previous_response_id": "resp_123", "input": [1, {"id": 5}]}, None),
        ({"previous_response_id": [STORED], "system": [{"text": 1}, 2], "messages": 3}, None),
    ],
)
def test_only_a_request_that_needs_a_stored_response_names_its_store(fields, store):
    assert read_routing_key(fields).store == store


def test_the_only_replica_that_can_answer_is_chosen_however_it_fares(policy):
    policy.replicas["c"].load = 1000
    assert policy.route(read_routing_key({"input": "a"}), avoid={"c"}, only="c").name == "c"


def test_a_hot_prefix_spreads_only_under_load(policy):
    ids = list(range(2000))
    assert len({send(policy, input_ids=[*ids, i]) for i in range(100)}) == 1
    loads = Counter(send(policy, finish=False, input_ids=[*ids, i]) for i in range(400))
    assert sorted(loads.values()) == [100] * 4


@pytest.mark.parametrize(
    ("fields", "rows"),
    [
        ({"prompt": [1, 2, 3]}, 1),
        ({"messages": [{}, {}], "n": 5}, 5),
        ({"prompt": ["a", "b"], "n": 3}, 6),
        ({"input_ids": [[1], [2]], "sampling_params": {"n": 4}}, 8),
        ({"text": ["a", "b"], "sampling_params": [{"n": 4}, {"n": None}]}, 5),
        ({"prompt": "a", "n": -1}, 1),
        ({"prompt": "a", "n": 2000}, 1),
        ({"prompt": ["a"] * 1000, "n": 1000}, 1),
        ({"prompt": "a", "n": 20.0}, 20),
        ({"prompt": "a", "n": 64, "sampling_params": {"x": 1}}, 64),
        ({"text": "a", "choices": ["x", "y", "z"]}, 3),
        ({"text": "a", "choices": ["x", "y", "z"], "unconditional": True}, 6),
    ],
)
def test_a_request_weighs_as_much_as_its_choices(fields, rows):
    assert read_routing_key(fields).rows == rows


def test_one_request_of_many_choices_overloads_a_replica(policy):
    home = send(policy, prompt=text(0, 2000), n=64)
    assert send(policy, finish=False, prompt=text(0, 2000), n=64) == home
    assert send(policy, prompt=text(0, 2000)) != home


def test_salts_keep_texts_apart(policy):
    assert len({send(policy, prompt=text(0, 999), cache_salt=salt) for salt in "wxyzwxyz"}) == 4


def test_a_program_stays_on_its_replica_until_that_fails(policy):
    (home,) = {send(policy, finish=False, text=text(i, 500), program="p") for i in range(50)}
    moved = send(policy, text="more", program="p", avoid={home})
    assert moved != home and send(policy, text="more", program="p") == moved
    policy.set_replicas({*"abcde"} - {moved})
    assert send(policy, text="more", program="p") != moved


def test_a_new_replica_gets_its_share_and_no_more(policy):
    for i in range(400):
        send(policy, prompt=text(i, 500))
    policy.set_replicas("abce")
    homes = [send(policy, prompt=text(-i, 502) + "!", cache_salt="s") for i in range(40)]
    assert homes.count("e") == 10


def test_memory_is_bounded(policy, monkeypatch):
    monkeypatch.setattr(rules, "MARKS_PER_REPLICA", 50)
    monkeypatch.setattr(rules, "MOST_PROGRAMS", 10)
    for i in range(100):
        send(policy, text=text(i, 2000), program=str(i))
    assert (len(policy._prefixes), len(policy._programs)) == (200, 10)


def test_any_json_can_be_routed(policy):
    rng = random.Random(0)
    names = ["messages", "tools", "prompt", "input_ids", "ids", "text"]
    names += ["cache_salt", "program", "n", "sampling_params"]

    def value(depth):
        if depth and rng.random() < 0.6:
            items = [value(depth - 1) for _ in range(rng.randrange(3))]
            keys = "role", rng.choice(["content", "n"])
            return items if rng.random() < 0.7 else dict(zip(keys, items, strict=False))
        return rng.choice([None, True, -1, 2**63, 0.5, "", "é" * 99])

    for _ in range(2000):
        assert send(policy, **{name: value(3) for name in rng.sample(names, 3)}) in "abcd"


def test_a_busy_spell_does_not_keep_later_text_from_a_replica(policy):
    for i in range(200):
        send(policy, text=text(i, 500), program="p")
    shares = Counter(send(policy, prompt=text(i + 200, 500)) for i in range(40))
    assert min(shares.values()) > 7
