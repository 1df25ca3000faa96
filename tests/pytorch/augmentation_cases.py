"""`crop_and_flip` on whichever device KIT_DEVICE names."""

import warnings

import torch

from kit.pytorch import Accelerator, crop_and_flip
from tests.crops import IMAGES, moves

X = torch.from_numpy(IMAGES).permute(0, 3, 1, 2).contiguous()


def moves_in(result, padding=1):
    return tuple(moves(result.cpu().permute(0, 2, 3, 1), padding))


def case_each_image_gets_its_own_move_from_one_program_that_resumes():
    acc = Accelerator(precision="fp32", seed=0)
    step = acc.compile(lambda x: crop_and_flip(x, padding=1))

    # XLA counts these for the whole process, in which other cases may have run.
    fallbacks = acc.device.type == "xla" and acc._strategy.backend.fallbacks()

    def three_steps():
        return [step(acc.shard(X)) for _ in range(3)]

    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)  # that a step is not replayed
        first, state = three_steps(), acc.state_dict()
        before = acc._strategy.backend.compiles()
        later = three_steps()
        acc.load_state_dict(state)
        again = three_steps()
    if acc.device.type == "xla":
        assert acc._strategy.backend.compiles() == before
        assert acc._strategy.backend.fallbacks() == fallbacks
        assert "devices=[8,1,1,1]" in acc._strategy.programs.shardings(later)[0]
    first, later, again = (list(map(moves_in, results)) for results in (first, later, again))
    assert len(set(first[0])) == 18
    assert len(set(first + later)) == 6
    assert again == later
