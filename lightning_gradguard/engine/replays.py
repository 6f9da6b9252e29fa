"""Decides whether a kept step can run again, and sets that replay up."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_gradguard import compat
from lightning_gradguard.compat import compiler
from lightning_gradguard.engine.gradients import loss_scale
from lightning_gradguard.engine.host import Host, Rerun
from lightning_gradguard.engine.options import Options
from lightning_gradguard.engine.parameters import ParameterIndex
from lightning_gradguard.engine.steps import Step
from lightning_gradguard.record.intercept import Interceptor
from lightning_gradguard.repair.patcher import Patcher, Repair, applied
from lightning_gradguard.replay.runner import NoReplay, Replay
from lightning_gradguard.replay.unsharded import cast, compute_dtypes

# A replay of a sharded model gathers it on every rank: this is 2 GB in float32.
_MAX_GATHERED_ELEMENTS = 500_000_000
_FORBIDDEN = NoReplay("`replay=False` forbids the replay that would test it")
_NOT_GATHERED = NoReplay("the sharded model cannot be gathered here for the replay that would test it")


class Replayer:
    """Makes the replays of one fit, with the repairs that are in force."""

    def __init__(self, host: Host, index: ParameterIndex, repairs: list[Repair], options: Options) -> None:
        self._host, self._index, self._repairs = host, index, repairs
        #: Why no step of this fit can be replayed, if that is so.
        self.refusal = None if options.replay else _FORBIDDEN
        if self.refusal is None and host.can.replay_disturbs and options.only_warns:
            self.refusal = NoReplay(f"no replay tested it, since {host.can.replay_disturbs}")
        #: Why no step can even be recorded, if that is so.
        self.untraceable = None
        if library := host.can.flat_parameters:
            self.untraceable = f"{library} keeps its own flat parameters, which cannot be traced"
        elif part := compat.lacking_for_tracing():
            self.untraceable = f"this release of torch lacks `{part}`, without which nothing can be traced"
        if self.untraceable:
            self.refusal = NoReplay(self.untraceable)
        self._has_compiled_module, self._graphs_before = compiler.is_compiled(host.model), compiler.compiled_graphs()
        #: The whole value of each sharded parameter by `id`, or why there is none; None until `gather`.
        self._gathered: Mapping[int, Tensor] | NoReplay | None = None
        #: The last replay that was recorded for each step, by its `id`, whose outcome a proof can use.
        self._recorded: dict[int, Replay | NoReplay] = {}

    @property
    def is_compiled(self) -> bool:
        """Compiled code is traced in a replay: run eagerly in a real step, it would round differently."""
        return self._has_compiled_module or compiler.compiled_graphs() != self._graphs_before

    def gather(self) -> None:
        """Fetch what replays need from the other ranks, until `release`. Every rank must call it."""
        if self.refusal is not None or self._gathered is not None or not self._host.can.sharded:
            return
        sharded: list[Any] = [tensor for tensor in self._index.by_name.values() if compat.is_sharded(tensor)]
        self._gathered = _NOT_GATHERED
        if sum(tensor.numel() for tensor in sharded) > _MAX_GATHERED_ELEMENTS:
            return
        try:
            dtypes = compute_dtypes(self._host.model)
            self._gathered = {id(each): cast(dtypes.get(id(each)), each.detach().full_tensor()) for each in sharded}
        except RuntimeError as error:
            self._gathered = NoReplay(f"gathering the sharded model for a replay failed with {error!r}")

    def release(self) -> None:
        self._gathered = None
        self._recorded.clear()

    def of(self, step: Step, scale: float | None = None, for_use: bool = False) -> Replay | NoReplay:
        """A replay of the step, at the scaler's own loss scale unless another is given."""
        gathered = self.refusal or self._gathered or (_NOT_GATHERED if self._host.can.sharded else {})
        if isinstance(gathered, NoReplay):
            return gathered
        assert step.rng is not None
        how = Rerun(loss_scale(self._host) if scale is None else scale, step.fails_in_backward, for_use)
        return Replay(self._host.model, self._host.rerun(step, how), step.rng, self.with_repairs, gathered, for_use)

    def for_record(self, step: Step, scale: float | None) -> Replay | NoReplay:
        replay = self._recorded[id(step)] = self.of(step, scale)
        return replay

    def for_proof(self, step: Step) -> Replay | NoReplay:
        known = self._recorded.get(id(step))
        return known if isinstance(known, Replay) else self.for_record(step, None)

    def with_repairs(self, *trial: Repair) -> Sequence[Interceptor]:
        """The interceptors for a replay. Call it behind the shield, since it sets the layers' modes."""
        patcher = applied([*self._repairs, *trial], Patcher(self._host.model))
        return [patcher] if patcher.treatments else []
