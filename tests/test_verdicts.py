"""One step's verdicts."""

import pytest
import torch
from training import (
    Net,
    fit,
)

from lightning_gradguard.verdicts import LIVE, MISSING, NONFINITE, ZERO, read


def test_verdicts_are_exact_where_a_norm_is_not(device):
    grads = {
        LIVE: [torch.full((9,), 1e-30), torch.full((9,), 1e30), torch.full((9,), 6e4).half()],
        ZERO: [torch.zeros(3), torch.zeros(0)],
        NONFINITE: [torch.tensor([1.0, torch.nan]), torch.tensor([0.0, -torch.inf])],
    }
    if device == "cpu":
        grads[LIVE] += [torch.eye(3).to_sparse(), torch.tensor([1e-30j]), torch.eye(3).double()]
        grads[ZERO] += [torch.zeros(3).to_sparse()]
        grads[NONFINITE] += [torch.tensor([torch.nan]).to_sparse()]
    if device == "lazy":
        fit(Net(), device=device, steps=1)
    expected = [verdict for verdict in grads for _ in grads[verdict]]
    present = [grad.to(device) for verdict in grads for grad in grads[verdict]]
    assert read([*present, None]).verdicts == [*expected, MISSING]
    assert [read([grad]).verdicts[0] for grad in present] == expected
    assert read(present[:2]).norms == pytest.approx([3e-30, 3e30], rel=1e-5, abs=0)
