"""Images in the scheduler, over a fake model. test_scheduler.py mixes them with all else."""

from fake_runner import IMAGE_TOKEN, expected, fake

from driver import job
from radixlm_srt.common.images import PlacedImage
from radixlm_srt.scheduler import image_keys


def about(job_id, name, question, before=(1, 2), both_ways=False):
    start = len(before)
    image = PlacedImage(name, ((start, start + 10),), both_ways=both_ways, file=name)
    return job(job_id, [*before, *[IMAGE_TOKEN] * 10, *question], 3, images=(image,))


def test_questions_that_arrive_together_decode_and_prefill_their_image_once():
    driver = fake(step_tokens=8, image_tokens=10)
    jobs = [about(number, b"cat", [number]) for number in range(5)]
    results = driver.run(*jobs)
    assert [result.tokens for result in results] == list(map(expected, jobs))
    assert sorted(result.cached for result in results) == [0, 12, 12, 12, 12]
    assert driver.runner.decoded == [b"cat"]


def test_an_image_whose_kv_is_cached_needs_no_embeddings():
    driver = fake(image_tokens=10)
    driver.run(about(0, b"cat", [0]))
    (other,) = driver.run(about(1, b"dog", [0]))
    (again,) = driver.run(about(2, b"cat", [1]))
    assert (other.cached, again.cached) == (2, 12)
    assert driver.runner.decoded == [b"cat", b"dog"]
    assert list(driver.runner.embeddings) == [b"dog"]


def test_an_image_after_other_text_is_not_encoded_again():
    driver = fake(image_tokens=10)
    driver.run(about(0, b"cat", [0]))
    moved = about(1, b"cat", [0], before=[3])
    assert driver.run(moved)[0].tokens == expected(moved)
    assert driver.runner.decoded == [b"cat"]


def test_text_goes_on_while_an_image_is_decoded_and_its_steps_gain_nothing():
    driver = fake(image_tokens=10)
    driver.scheduler.images.wait = lambda seconds: None
    driver.add(about(0, b"cat", [0]), job(1, [1, 2, 3], 4))
    for _ in range(8):
        driver.step()
    assert (driver.results[0].finish, driver.results[1].finish) == (None, "length")
    assert not any(step.images for step in driver.runner.steps)


def test_a_forgotten_image_misses_and_never_takes_another_ones_key(monkeypatch):
    monkeypatch.setattr(image_keys, "REMEMBERED", 1)
    driver = fake(image_tokens=10)
    for name in (b"cat", b"dog", b"cat"):
        each = about(0, name, [0])
        (result,) = driver.run(each)
        assert result.tokens == expected(each)
        assert result.cached <= 2


def test_a_flush_forgets_the_image_of_a_request_that_has_just_ended():
    driver = fake(step_tokens=4, image_tokens=10)
    driver.add(about(0, b"cat", [0]))
    while not driver.runner.steps:
        driver.step()
    driver.scheduler.abort(0)
    driver.scheduler.flush()
    assert not driver.scheduler.images.entries


def test_images_that_could_never_run_are_refused():
    for driver in (fake(image_tokens=9), fake(image_tokens=10, step_tokens=9)):
        assert driver.run(about(0, b"cat", [0], both_ways=True))[0].finish == "error"


def test_with_states_the_third_question_hits_the_image_though_the_first_two_open_alike():
    driver = fake(image_tokens=10, states=20)
    alike = [8] * 16
    driver.run(about(0, b"cat", [*alike, 5, 5]))
    driver.run(about(1, b"cat", [*alike, 6, 6]))
    third = about(2, b"cat", [9, 9])
    (result,) = driver.run(third)
    assert (result.cached, result.tokens) == (12, expected(third))
