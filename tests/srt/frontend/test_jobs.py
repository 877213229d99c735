"""Token ids are packed as they were given, or refused with the cause."""

import numpy as np
import pytest

from radixlm_srt.common.errors import RequestError
from radixlm_srt.frontend.jobs import check_ids


@pytest.mark.parametrize("ids", [[0, 1, 99], (0, 1, 99), np.array([0, 1, 99])])
def test_ids_are_kept(ids):
    packed = check_ids(ids, 100, "prompt")
    assert (packed.typecode, packed.tolist()) == ("i", [0, 1, 99])


@pytest.mark.parametrize("outside", [-1, -(2**31), 100, 2**31 - 1])
def test_an_id_outside_the_vocabulary_is_named(outside):
    with pytest.raises(RequestError, match=f"holds the token id {outside},"):
        check_ids([5, outside], 100, "prompt")


@pytest.mark.parametrize("other", [2**31, 2**32 - 1, 2**32 + 5, True, False, 1.0, "1", None])
def test_nothing_else_is_taken_for_an_id(other):
    with pytest.raises(RequestError, match="must hold only token ids, from 0 to 99"):
        check_ids([5, other], 100, "prompt")
