"""The floors of top-p: the reference against a full sort, and Triton's against both."""

import pytest
import torch

from radixlm_kernels import nucleus, reference, sampling
from radixlm_kernels.draws import pack_draws
from tensors import DEVICE, ints, randn, seeded  # noqa: F401

ALL_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SLACK = 1e-5  # of the mass, for the rounding of its sums
LIMITS = [(0.6, 0.9), (1.0, 0.5), (2.0, 0.999), (1e-5, 0.9), (100.0, 0.3), (1.0, 1e-30)]


@pytest.fixture(params=["reference", "triton"])
def floors_of(request, monkeypatch):
    if DEVICE.type == "cpu":  # The interpreter is slow, so a small vocabulary makes two blocks.
        monkeypatch.setattr(nucleus, "BLOCK", 64)
        monkeypatch.setattr(nucleus, "LANES", 32)
    module = nucleus if request.param == "triton" else reference
    return lambda logits, limits: module.nucleus_floors(logits, as_tensor(limits))


def as_tensor(limits):
    return torch.tensor(limits, device=DEVICE)


def assert_are_floors(floors, logits, limits):
    """Each is a logit. The tokens at or over it hold top_p, and those over it do not."""
    temperature, top_p = as_tensor(limits).double().unbind(1)
    shares = (logits.double() / temperature[:, None]).softmax(1)
    distances = logits.double() - floors[:, None]
    assert (distances == 0).any(1).all()
    assert ((shares * (distances >= 0)).sum(1) >= top_p - SLACK).all()
    assert ((shares * (distances > 0)).sum(1) < top_p + SLACK).all()


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_floors_are_those_of_a_sort(floors_of, dtype):
    logits = randn(len(LIMITS), 100) * 3
    logits[1] -= 40  # all negative
    logits[2, ::2] = -torch.inf  # as a grammar leaves them
    logits[4] *= 1e-5  # as random weights give them, and subnormal in float16
    logits = logits.to(dtype)
    assert_are_floors(floors_of(logits, LIMITS), logits, LIMITS)


def test_ties_zeros_and_draws_without_a_floor(floors_of):
    logits = torch.zeros(7, 70, dtype=torch.bfloat16, device=DEVICE)
    logits[0, ::2] = -0.0
    logits[1, [3, 68, 69]] = 9  # One of these would do, but its ties pass too.
    logits[2, :-1] = -torch.inf
    logits[3, 69] = torch.nan
    logits[4, 0] = torch.inf
    logits[5] = -torch.inf
    limits = [(1.0, 0.9), (1.0, 0.1), *[(1.0, 0.9)] * 4, (0.0, 1.0)]
    assert floors_of(logits, limits).tolist() == [0, 9, 0] + [-torch.inf] * 4


def test_a_floor_depends_on_its_draws_values_alone(floors_of):
    """A neighbour's penalty turns a step's logits into float32."""
    logits = randn(3, 100, dtype=torch.bfloat16)
    together = floors_of(logits, LIMITS[:3])
    assert floors_of(logits[2:].float(), LIMITS[2:3]) == together[2]


def assert_drawing_first_changes_no_token(logits, limits, floors=None):
    """Returns the tokens, and which of them top_p changed."""
    count = len(limits)
    temperatures = [temperature for temperature, _ in limits]
    draws = ints(pack_draws(list(range(count)), [5] * count, list(range(count)), temperatures))
    tokens = ints([0] * count)
    without_top_p = sampling.pick(logits, draws, floors, tokens)
    all_floors = nucleus.nucleus_floors(logits, as_tensor(limits))
    if floors is not None:
        all_floors = all_floors.maximum(floors)
    wanted = sampling.pick(logits, draws, all_floors, tokens)

    tokens.zero_()
    picked = sampling.pick_in_nucleus(logits, draws, floors, as_tensor(limits), tokens)
    assert torch.equal(picked, wanted)
    assert torch.equal(tokens, wanted.clamp(min=0))
    return picked, picked != without_top_p


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("floor", [None, -0.5])
def test_drawing_first_changes_no_token(floor, monkeypatch):
    monkeypatch.setattr(nucleus, "BLOCK", 64)
    monkeypatch.setattr(nucleus, "LANES", 32)
    monkeypatch.setattr(sampling, "BLOCK", 32)
    limits = [*[(1.0, 0.5)] * 10, (0.0, 1.0), (1.0, 1.0), *LIMITS]
    logits = randn(len(limits), 100, dtype=torch.bfloat16)
    logits[0, 70] = torch.nan
    logits[1] = -torch.inf
    logits[2, :64] = -torch.inf
    floors = None if floor is None else torch.full((len(limits),), floor, device=DEVICE)
    picked, changed = assert_drawing_first_changes_no_token(logits, limits, floors)
    assert picked[:2].tolist() == [-1, -1]
    assert changed.sum() >= 3


def test_only_a_token_in_doubt_has_its_floor_searched_for():
    logits = as_tensor([[0.5, 0.3, 0.15, 0.05]] * 4).log()
    floors = nucleus.floors_in_doubt(logits, as_tensor([(1.0, 0.8001)] * 4), ints([0, 1, 2, 3]))
    lowest_kept = logits[0, 2].item()
    assert floors.tolist() == [-torch.inf, -torch.inf, lowest_kept, lowest_kept]


def test_the_reference_sorts_only_the_likely_tokens(monkeypatch):
    lengths = []
    sort = torch.Tensor.sort

    def recording(x, **options):
        lengths.append(x.numel())
        return sort(x, **options)

    monkeypatch.setattr(torch.Tensor, "sort", recording)
    logits = randn(1, 128_256) * 3
    assert_are_floors(reference.nucleus_floors(logits, as_tensor(LIMITS[:1])), logits, LIMITS[:1])
    assert lengths[0] < 128_256 / 20


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ALL_DTYPES)
@pytest.mark.parametrize("vocab", [50_257, 128_256, 262_144])
def test_a_full_step_is_right_and_repeats_exactly(vocab, dtype):
    limits = LIMITS * 43
    spreads = torch.logspace(-2, 1, len(limits), device=DEVICE)
    logits = (randn(len(limits), vocab) * spreads[:, None]).to(dtype)
    floors = nucleus.nucleus_floors(logits, as_tensor(limits))
    assert_are_floors(floors, logits, limits)
    assert_drawing_first_changes_no_token(logits, limits)

    for _ in range(5):  # Blocks add their masses in any order.
        assert torch.equal(nucleus.nucleus_floors(logits, as_tensor(limits)), floors)
    assert torch.equal(nucleus.nucleus_floors(logits.float(), as_tensor(limits)), floors)
    assert nucleus.nucleus_floors(logits[7:8].clone(), as_tensor(limits[7:8])) == floors[7]
