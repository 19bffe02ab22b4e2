import numpy as np
import pytest

from replay.engine.state.slots import Slots


@pytest.mark.parametrize("stride", [1, 3, 16, 17, 2**32, -1])
def test_slots_agree_with_a_dict(stride):
    rng, slots, known = np.random.default_rng(abs(stride)), Slots(), {}
    every_id = np.arange(400) * stride
    for _ in range(300):
        start = rng.integers(len(every_id))
        ids = rng.choice(every_id, 12) if rng.random() < 0.5 else every_id[start : start + 20]
        if rng.random() < 0.4:
            for each, slot in zip(ids.tolist(), slots.assign(ids).tolist(), strict=True):
                assert known.setdefault(each, slot) == slot
        else:
            slots.release(slots.find(ids))
            known = {each: slot for each, slot in known.items() if each not in ids}
        assert slots.find(every_id).tolist() == [known.get(each, 0) for each in every_id.tolist()]
        assert len(slots) == len(set(known.values())) == len(known)
