import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.memory import measured_on_the_cpu
from kit.errors import KitError
from kit.pytorch import check_fit


class Deep(nn.Sequential):
    def __init__(self, width, layers, recomputes=False):
        super().__init__(
            *(
                nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
                for _ in range(layers)
            )
        )
        self.recomputes = recomputes

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return x.square().mean()


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_estimate_is_near_the_measured_peak_and_changes_nothing(recomputes):
    model, x = Deep(64, 6, recomputes).eval(), torch.randn(1024, 64)
    optimizer, before = torch.optim.AdamW(model.parameters()), copy.deepcopy(model.state_dict())
    need = check_fit(model, optimizer, x, precision="fp32")["T4"].need
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert (model.training, dict(optimizer.state), model[0][0].weight.grad) == (False, {}, None)
    assert need.optimizer == pytest.approx(2 * need.weights, rel=0.001)
    assert sum(need) == pytest.approx(measured_on_the_cpu(model, optimizer, (x,)), rel=0.1)


def test_the_advice_fits_the_cause():
    def advice(width, layers, rows):
        with torch.device("meta"):
            model, x = Deep(width, layers), torch.empty(rows, width)
        report = check_fit(model, torch.optim.AdamW(model.parameters()), x)
        assert all(fit.advice in str(report) for fit in report.values())
        return report["TPU v5e-1"].advice, report["TPU v5e-8"].advice

    assert advice(64, 2, 64) == ("It fits.", "It fits.")
    one, eight = advice(8192, 4, 64)
    assert ("LoRA" in one, eight) == (True, "It fits with shard_weights=True.")
    one, eight = advice(1024, 4, 500_000)
    assert ("accumulate batches of about" in one, eight) == (True, "It fits.")
    assert "too large" in advice(32768, 16, 8)[1]


def test_a_step_that_cannot_be_estimated_says_why():
    model = nn.Linear(2, 3)
    optimizer, batch = torch.optim.SGD(model.parameters()), (torch.ones(4, 2), torch.ones(4).long())
    with pytest.raises(TypeError, match="loss_func="):
        check_fit(model, optimizer, batch[0])
    with pytest.raises(KitError, match="boolean indexing"):
        check_fit(model, optimizer, batch, lambda x, y: model(x[y > 0]).mean())
    assert check_fit(model, optimizer, batch, lambda x, y: F.cross_entropy(model(x), y))["T4"].fits


def test_check_fit_refuses_a_precision_that_it_would_misread():
    model = torch.nn.Linear(2, 1)
    with pytest.raises(ValueError, match="Unknown precision 'float32'"):
        check_fit(model, torch.optim.SGD(model.parameters()), torch.ones(4, 2), precision="float32")
