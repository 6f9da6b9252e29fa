"""Legal but unusual batches, attributes and hooks, on which the guard must neither crash nor change the run."""

import argparse
import collections
import copy
import dataclasses
import itertools
import pickle
import types

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD
from torch.utils.data import DataLoader
from training import (
    Each,
    ManualNet,
    Net,
    assert_same,
    data,
    fit,
    is_finite,
    leaky_root,
    rounded,
    safe_root,
    warnings_in,
)

from lightning_gradguard import DiscretizationWarmup, GradGuard, GradientError, GradientMonitor
from lightning_gradguard.nn import Sign


def assert_traced_and_unchanged(make, loader=data, certainty="confirmed", **options):
    """Returns the watched and the bare model of a run with a rounding in it."""
    watched, bare, guard = make(), make(), GradGuard()
    fit(watched, guard, loader=loader(), **options)
    fit(bare, loader=loader(), **options)
    assert [(finding.cause.op, finding.certainty) for finding in warnings_in(guard)] == [("round", certainty)]
    assert_same(watched, bare)
    return watched, bare


class Pair(tuple):
    def __new__(cls, x, target):
        return super().__new__(cls, (x, target))


class ReadOnly(dict):
    def __init__(self, x, target):
        super().__init__({0: x, 1: target})

    __setitem__ = clear = update = None


class Wrapping(collections.abc.MutableMapping):
    def __init__(self, x, target):
        self.inner = {0: x, 1: target}

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return 2

    __delitem__ = None


@dataclasses.dataclass
class Cyclic:
    x: torch.Tensor
    target: torch.Tensor
    parent: object = None

    def __post_init__(self):
        self.parent = self

    def __getitem__(self, index):
        return (self.x, self.target)[index]


@pytest.mark.parametrize("kind", [Pair, ReadOnly, Wrapping, Cyclic, collections.namedtuple("Named", "x target")])
def test_batch_types(kind):
    class Indexing(Net):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return kind(*batch)

        def training_step(self, batch):
            return self.loss((batch[0], batch[1]))

    assert_traced_and_unchanged(lambda: Indexing(rounded))


def test_arrays_and_objects_in_a_batch_are_edited_once():
    class Editing(Net):
        def training_step(self, batch):
            batch[2] += 1
            batch[3].seen += 1
            return self.loss(batch[:2])

    rows = [[*batch, torch.zeros(1).numpy(), argparse.Namespace(seen=0)] for batch in data()]
    fit(Editing(rounded), GradGuard(), loader=DataLoader(rows, batch_size=None, collate_fn=list))
    assert [(row[2][0], row[3].seen) for row in rows] == [(1, 1)] * 8


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


@pytest.mark.parametrize("holder", [types.SimpleNamespace, argparse.Namespace, Slotted])
def test_counters_on_attribute_objects(holder):
    class Counting(Net):
        def __init__(self):
            super().__init__(rounded)
            self.holder = holder(count=0)

        def training_step(self, batch):
            self.holder.count += 1
            return self.loss(batch)

    watched, _ = assert_traced_and_unchanged(Counting)
    assert watched.holder.count == 8


def test_an_iterator_on_the_model_is_not_advanced_and_the_repair_is_judged_by_real_steps():
    class Drawing(Net):
        def __init__(self):
            super().__init__(rounded)
            self.weights = (1 + index / 10 for index in itertools.count())

        def training_step(self, batch):
            return self.loss(batch) * next(self.weights)

    assert_traced_and_unchanged(Drawing, certainty="suspected")
    model = Drawing()
    fit(model, GradGuard(on_dead="straight_through"))
    assert model.first.weight.grad.any()


def test_features_collected_by_a_hook():
    class Hooked(Net):
        def __init__(self):
            super().__init__()
            self.features = features = []
            self.first.register_forward_hook(lambda module, args, output: features.append(output))

        def forward(self, x):
            self.first(x)
            return self.head(rounded(self.features[-1], x))

    watched, _ = assert_traced_and_unchanged(Hooked)
    assert len(watched.features) == 8


def test_frozen_parameters_that_have_no_norm():
    def make():
        model = Net(rounded)
        model.packed = nn.Parameter(torch.ones(4, dtype=torch.uint8), requires_grad=False)
        return model

    assert_traced_and_unchanged(make)
    model, guard = make(), GradGuard()
    fit(model, guard, loader=data(nan_in=[1]))
    assert [finding.cause.kind for finding in guard.findings] == ["nonfinite_input"]


def test_gradients_that_cannot_be_read_cost_one_message(said):
    class Frozen(torch.optim.SGD):
        def step(self, closure):
            closure()

    class Tiny(Net):
        def on_after_backward(self):
            self.tiny.grad = torch.ones_like(self.tiny)

    model, guard = Tiny(optimizer=Frozen), GradGuard()
    model.tiny = nn.Parameter(torch.ones(2).to(torch.float8_e4m3fn))
    assert fit(model, guard).global_step == 8
    assert ([message[:39] for message in said()], guard.findings) == (["GradGuard: the gradients cannot be read"], ())


def test_scripted_submodules():
    def make():
        model = Net(rounded)
        model.norm = torch.jit.script(nn.Sequential(nn.BatchNorm1d(8)))
        return model

    assert_traced_and_unchanged(make)


def test_a_step_that_reads_the_optimizer_and_the_logger(tmp_path):
    class Reading(Net):
        def training_step(self, batch):
            assert self.logger.log_dir.startswith(str(tmp_path))
            assert not self.global_step or self.optimizers().state[self.head.weight]["step"]
            return self.loss(batch)

    assert_traced_and_unchanged(lambda: Reading(rounded), logger=CSVLogger(tmp_path, version=0))


def test_a_compiled_function_is_not_recompiled():
    graphs = []
    torch.compiler.reset()
    guard = GradGuard()
    fit(Net(torch.compile(rounded, backend=lambda graph, inputs: graphs.append(graph) or graph)), guard)
    assert (len(graphs), guard.findings[0].cause.op) == (1, "round")


def test_a_module_with_its_own_backward_may_return_a_plain_loss(said):
    class Own(Net):
        def training_step(self, batch):
            self.kept = self.loss(batch)
            return self.kept.detach()

        def backward(self, loss):
            self.kept.backward()

    fit(Own(), GradGuard(on_dead="raise"))
    assert (said(), Net.calls) == ([], 8)


def test_pruning_renames_parameters_mid_run():
    class Pruned(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 2:
                prune.l1_unstructured(self.first, "weight", 0.25)

    guard = GradGuard()
    fit(Pruned(rounded), guard, steps=16)
    assert [(f.cause.op, set(f.parameters)) for f in guard.findings] == [("round", {"first.bias", "first.weight_orig"})]


@pytest.mark.parametrize("replay", [True, False])
def test_an_idle_parameter_of_one_optimizer_does_not_hide_a_dead_one_of_another(replay):
    model, guard = ManualNet(rounded), GradGuard(replay=replay)
    model.head.spare = nn.Parameter(torch.ones(1))
    fit(model, guard, steps=16)
    assert [finding.cause.kind for finding in guard.findings] == ["discretization", "unused"]


def test_skipping_with_an_expanded_buffer_and_a_hook_that_reads_gradients():
    class Logging(Net):
        def on_before_optimizer_step(self, optimizer):
            self.log("norm", self.head.weight.grad.norm())

    model = Logging()
    model.register_buffer("positions", torch.arange(8.0).expand(4, 8))
    fit(model, GradGuard(on_nonfinite="skip"), loader=data(nan_in=[2]))
    assert is_finite(model)
    assert "on_before_optimizer_step" not in vars(model)


def test_a_parameter_swapped_into_the_optimizer_is_protected():
    class Swapping(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 1:
                self.head.bias = self.optimizers().param_groups[0]["params"][-1] = nn.Parameter(torch.zeros(1))

    model = Swapping()
    fit(model, GradGuard(on_nonfinite="skip"), loader=data(nan_in=[4]))
    assert is_finite(model)


@pytest.mark.parametrize(
    ("base", "options"), [(ManualNet, {"on_nonfinite": "skip"}), (Net, {"on_nonfinite": "stop", "ignore": "first.*"})]
)
def test_skipping_is_never_unlimited(base, options):
    with pytest.raises(GradientError, match="skipped 3 steps in a row"):
        fit(base(leaky_root), GradGuard(max_skips=3, **options), loader=data(zero_in=range(8)))


class Clipping(Net):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.clip_gradients(self.optimizers(), 0.01, "norm")
        self.optimizers().step()


class Accumulating(Clipping):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            self.clip_gradients(self.optimizers(), 0.01, "norm")
            self.optimizers().step()
            self.optimizers().zero_grad()


class Masking(Net):
    def __init__(self, *args):
        super().__init__(*args)
        self.first.bias.register_hook(lambda grad: grad * 0.5)

    def on_after_backward(self):
        self.first.weight.grad[0] = 0


@pytest.mark.parametrize("base", [Clipping, Accumulating, Masking])
def test_a_redone_step_passes_the_users_own_gradient_edits(base):
    repaired, fixed = base(leaky_root, SGD), base(safe_root, SGD)
    fit(repaired, GradGuard(on_nonfinite="safe_backward"), loader=data(zero_in=[2]))
    fit(fixed, loader=data(zero_in=[2]))
    torch.testing.assert_close(repaired.state_dict(), fixed.state_dict())


def test_a_step_is_skipped_when_the_replay_cannot_reach_a_spoilt_parameter():
    outside = nn.Parameter(torch.ones(()))
    model = Net(lambda h, x: leaky_root(h * outside, x), lambda parameters, lr: SGD([*parameters, outside], lr))
    guard = GradGuard(on_nonfinite="safe_backward")
    fit(model, guard, loader=data(zero_in=[2]))
    assert (guard.findings[0].action, outside.isfinite()) == ("skip", True)


def test_testing_an_early_checkpoint_keeps_later_findings(tmp_path):
    class Tested(Net):
        def test_step(self, batch):
            pass

    model, guard, saver = Tested(), GradGuard(), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    model.middle = lambda h, x: h.round() if model.current_epoch else h
    trainer = fit(model, guard, saver, steps=16, enable_checkpointing=True)
    trainer.test(model, data(), ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    assert len(guard.findings) == 1


def test_copies_of_used_callbacks_start_afresh_on_another_model():
    used, guard, warmup = Net(rounded), GradGuard(), DiscretizationWarmup(until_step=2)
    fit(used, guard, warmup)
    guard, modes = pickle.loads(pickle.dumps(guard)), Each(lambda trainer, model: model.middle.mode)
    assert len(guard.findings) == 1
    fit(Net(Sign()), guard, copy.deepcopy(warmup), modes, steps=3)
    assert (guard.findings, modes.seen) == ((), ["soft", "soft", "straight_through"])


class Pickling(GradGuard):
    def on_after_backward(self, trainer, pl_module):
        self.copied = pickle.loads(pickle.dumps(trainer.strategy)).training_step


def test_the_strategy_can_be_pickled_on_a_recorded_step():
    guard = Pickling()
    fit(Net(rounded), guard, steps=4)
    assert isinstance(guard.copied, types.MethodType)


def test_two_monitors_share_the_guards_reading_and_stop_leaves_the_trainer_as_it_was():
    monitors = [GradientMonitor(), GradientMonitor(max_modules=1)]
    trainer = fit(Net(rounded), GradGuard(on_dead="stop"), *monitors, min_epochs=3)
    assert [len(monitor.plot().axes[0].get_yticks()) for monitor in monitors] == [2, 2]
    assert (trainer.global_step, trainer.min_epochs) == (4, 3)
