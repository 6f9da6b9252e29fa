"""The engine under a third host, a plain loop with no Lightning in it."""

from functools import partial

import torch
from torch import nn

from lightning_gradguard.checks.base.view import Position
from lightning_gradguard.engine.engine import Engine
from lightning_gradguard.engine.host import Host
from lightning_gradguard.engine.options import Options
from lightning_gradguard.engine.state import GuardState


class Loop(Host):
    def __init__(self):
        self.model, self.steps = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), 0
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

    position = property(lambda self: Position(0, self.steps, self.steps))
    optimizers = property(lambda self: [self.optimizer])

    def loss(self, x):
        return (self.model[1](self.model[0](x).round()) - 3).square().mean()

    def rerun(self, step, how):
        return lambda run: run.backward(run.forward(partial(self.loss, *step.args)))

    def fit(self, engine, batches):
        engine.start()
        for batch in batches:
            loss = engine.run_step(self.loss, (batch,))
            self.optimizer.zero_grad()
            engine.before_backward(loss)
            loss.backward()
            engine.before_optimizer_step(self.optimizer)
            self.optimizer.step()
            engine.end_step()
            self.steps += 1
        engine.close(completed=True)


def test_a_plain_loop_gets_its_gradient_repaired_and_its_bad_step_skipped():
    loop, state, batches = Loop(), GuardState(), torch.randn(8, 16, 4)
    batches[5, 0, 0] = torch.nan
    loop.fit(Engine(loop, Options(on_dead="straight_through", on_nonfinite="skip"), state), batches)
    assert [(finding.step, finding.certainty, finding.action) for finding in state.log.findings] == [
        (3, "confirmed", "straight_through"),
        (5, "confirmed", "skip"),
    ]
    assert loop.model[0].weight.grad.any()
    assert loop.model[0].weight.isfinite().all()
