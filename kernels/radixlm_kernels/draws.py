"""The layout of a draw: what the host tells `pick` about each token to be drawn.

Draws are an array of int32 indexed ``[draw, field]``, so that one copy takes them to the device.
"""

import numpy as np

from .arrays import Ints

CELL = 0  # where the token goes, as a flat index into the table of tokens
POSITION = 1  # the token's position in its row
SEED_LOW = 2  # the two words of a 64-bit seed
SEED_HIGH = 3
TEMPERATURE = 4  # the bits of a float32. Zero is greedy.
FIELDS = 5


def pack_draws(
    cells: list[int], positions: list[int], seeds: list[int], temperatures: list[float]
) -> Ints:
    draws = np.empty((len(cells), FIELDS), np.int32)
    draws[:, CELL] = cells
    draws[:, POSITION] = positions
    draws[:, SEED_LOW : SEED_HIGH + 1] = np.array(seeds, np.uint64).view(np.int32).reshape(-1, 2)
    draws[:, TEMPERATURE] = np.array(temperatures, np.float32).view(np.int32)
    return draws
