"""Finding the groups in a batch."""

import numpy as np

from replay.engine.jit import POSITIONS, Array, grown, kernel, new_positions, writes

_CODE, _FIRST_ROW, _LAST_ROW = range(3)


@kernel((POSITIONS, writes(np.int32), writes(np.int32, 2)))
def _ends(codes: Array, seen_at: Array, found: Array) -> int:
    """Fill `found` from the back, and return where the groups start in it. `seen_at` is left all zero.

    Every row is written to the next place, which is kept only for a new code. That avoids a branch, and needs a spare.
    """
    start = stop = found.shape[1]
    for row in range(len(codes) - 1, -1, -1):
        code = np.uint32(codes[np.uint64(row)])
        found[_LAST_ROW, np.uint32(start - 1)] = row
        start -= seen_at[code] == 0
        seen_at[code] = row + 1
    for position in range(start, stop):
        code = np.uint32(codes[found[_LAST_ROW, position]])
        found[_CODE, position], found[_FIRST_ROW, position] = code, seen_at[code] - 1
        seen_at[code] = 0
    return start  # type: ignore[no-any-return]


class GroupFinder:
    def __init__(self) -> None:
        self._seen_at = np.zeros(0, np.int32)

    def ends(self, codes: Array, size: int) -> tuple[Array, Array, Array]:
        """The distinct codes (all below `size`), and the first and last row of each.

        They are in order of their last rows, so that fetching those reads memory in one direction.
        """
        self._seen_at = grown(self._seen_at, size)
        found = new_positions(3 * (min(len(codes), size) + 1)).reshape(3, -1)
        start = _ends(codes, self._seen_at, found)
        return found[_CODE, start:], found[_FIRST_ROW, start:], found[_LAST_ROW, start:]
