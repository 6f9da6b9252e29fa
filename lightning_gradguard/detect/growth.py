"""Tells sustained growth of the loss and the gradient from spikes, jumps and noise."""

from dataclasses import dataclass

# The level at which a run began is the highest of its first steps, unless those are growing already.
_FIRST_STEPS = 5
# A loss is high at this many times that level, and may be diverging at the next factor. Noisy batches reach neither.
_HIGH, _DIVERGED = 10.0, 100.0
# A spike is over sooner than this. A loss that jumps to a new level, as with new data, does not
# then grow by this factor.
_SUSTAINED_STEPS, _STILL_GROWING = 3, 10.0
# After each further factor of ten, the weights are watched for this many steps.
_WATCHED_STEPS = 8


@dataclass
class Growth:
    """The course of one optimizer's loss. Losses may be negative, so growth is counted in multiples of `scale`."""

    steps: int = 0
    start_loss: float = 0.0
    scale: float = 0.0
    start_norm: float = 0.0
    #: The loss above which a step is worth more than a comparison, and the last step at the starting level.
    high: float = float("-inf")
    began: int = 0
    #: The steps in a row with a high loss, the first of those losses, the last two, and the last gradient norm.
    streak: int = 0
    first: float = 0.0
    previous: float = 0.0
    last: float = 0.0
    norm: float = 0.0
    next_level: float = _DIVERGED
    watched: int = 0

    def add(self, step: int, loss: float, norm: float) -> None:
        """Count a finite step."""
        self.steps += 1
        if not self.scale or (self.steps <= _FIRST_STEPS and loss <= self.high):
            self.start_loss = loss if self.steps == 1 else max(self.start_loss, loss)
            self.scale, self.start_norm = max(self.scale, abs(loss)), max(self.start_norm, norm)
            self.high = self.start_loss + (_HIGH - 1) * self.scale
        if loss <= self.high:
            self.began, self.streak, self.watched, self.next_level = step, 0, 0, _DIVERGED
            return
        self.first = self.first if self.streak else loss
        self.streak, self.previous, self.last, self.norm = self.streak + 1, self.last, loss, norm
        self.watched = max(self.watched - 1, 0)
        if self.factor >= self.next_level:
            self.next_level, self.watched = 10 * self.factor, _WATCHED_STEPS

    @property
    def quiet_up_to(self) -> float:
        """The highest loss with which a step would change nothing but `began`."""
        return self.high if not self.streak and self.steps >= _FIRST_STEPS and self.scale > 0 else float("-inf")

    @property
    def factor(self) -> float:
        return 1 + (self.last - self.start_loss) / self.scale

    @property
    def is_sustained(self) -> bool:
        is_growing = self.last > self.previous and self.last - self.start_loss >= _STILL_GROWING * (
            self.first - self.start_loss
        )
        return self.streak >= _SUSTAINED_STEPS and is_growing and self._is_far

    @property
    def led_to_overflow(self) -> bool:
        """Whether an overflow in the next step continues it. One high step is enough only as the run begins."""
        return self._is_far and (self.streak > 1 or (self.streak == 1 and self.steps <= _FIRST_STEPS))

    @property
    def _is_far(self) -> bool:
        return self.streak > 0 and self.factor >= _DIVERGED and self.norm >= _HIGH * self.start_norm
