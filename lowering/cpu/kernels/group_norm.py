"""Group normalisation of a channels-last image.

Threads split the pixels, and so read whole lines of memory. They go through an image twice: for
the moments of each channel, and then to normalise it.
"""

from dataclasses import dataclass

from jax import Array

from ...ops.normalization import group_norm_channels_last
from ..codegen.elementary import sqrt, square
from ..codegen.emit import F32, Value, minimum, product
from ..codegen.flow import blocks, cases, loop, spans
from ..codegen.memory import Pointer
from ..codegen.parameters import parameter
from ..kernel import WORK_PER_ELEMENT, Buffer, Job, Kernel, Output, Sizes, require
from ..pool import equal_share
from .sums import sum_along, sum_down
from .tile import Matrix

# So many pixels are still in the cache once their mean is known.
_BLOCK = 128


@dataclass(frozen=True)
class _Moments:
    """Of some pixels, for each channel: the mean, and the sum of the squared deviations from it."""

    means: Pointer
    squares: Pointer
    channels: Value

    def measure(self, x: Matrix, pixels: Value) -> None:
        sum_down(self.means, pixels, self.channels, x.read)
        for span in spans(self.channels):
            self.means[span] /= pixels.cast("sitofp", F32)
        sum_down(
            self.squares, pixels, self.channels, lambda at, s: square(x[at][s] - self.means[s])
        )

    def clear(self) -> None:
        for span in spans(self.channels):
            self.means[span] = self.squares[span] = 0

    def merge(self, other: _Moments, had: Value, added: Value) -> None:
        """Take in those of further pixels, by Chan's formula."""
        share = added.cast("sitofp", F32) / (had + added).cast("sitofp", F32)
        for span in spans(self.channels):
            gap = other.means[span] - self.means[span]
            between = gap * (share * had.cast("sitofp", F32)) * gap
            self.means[span] += gap * share
            self.squares[span] += other.squares[span] + between

    def of_seat(self, job: Job, seat: Value) -> _Moments:
        return _Moments(
            job.of_seat(seat, self.means), job.of_seat(seat, self.squares), self.channels
        )


@dataclass(frozen=True, kw_only=True)
class GroupNorm(Kernel):
    """Mean 0 and variance 1 in each run of `group_size` channels of each image."""

    kind = "norm"
    channels: int
    group_size: int
    epsilon: float

    def rule(self, x: Array) -> Array:
        groups = self.channels // self.group_size
        return group_norm_channels_last(x, epsilon=self.epsilon, num_groups=groups)

    def shape(self, x: Sizes) -> Sizes:
        require(len(x) > 2 and x[-1] == self.channels and self.channels % self.group_size == 0)
        return x

    def work(self, *shapes: Sizes) -> int:
        return 2 * WORK_PER_ELEMENT

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        shared, own = (
            _Moments(job.scratch(F32, self.channels), job.scratch(F32, self.channels), x.columns)
            for _ in range(2)
        )
        rows, pixels = Matrix(x.data, x.columns), product(x.shape[1:-1])
        shares = minimum(job.size, pixels)
        for round, share in job.rounds(2 * x.shape[0], shares):
            first, count = equal_share(pixels, share, shares)
            first += round // 2 * pixels
            for is_measured in cases(round % 2, (0, 1)):
                if not is_measured:
                    (part := shared.of_seat(job, share)).clear()
                    for done, length in blocks(count, _BLOCK):
                        own.measure(rows.at(first + done), length)
                        part.merge(own, done, length)
                    continue
                own.clear()
                for seat in loop(shares):
                    own.merge(shared.of_seat(job, seat), *equal_share(pixels, seat, shares))
                means, factors = self._by_groups(own, pixels)
                for pixel in loop(first + count, first):
                    target = y.row(pixel)
                    for span in spans(x.columns):
                        target[span] = (rows[pixel][span] - means[span]) * factors[span]

    def _by_groups(self, moments: _Moments, pixels: Value) -> tuple[Pointer, Pointer]:
        """In their place, for each channel the mean and the inverse deviation of its group."""
        means, squares, count = moments.means, moments.squares, pixels.cast("sitofp", F32)
        for span in spans(moments.channels):
            squares[span] /= count
        if self.group_size > 1:
            size = parameter(self.group_size)
            for first in loop(moments.channels, step=size):
                _pool(means + first, squares + first, size)
        for span in spans(moments.channels):
            squares[span] = 1 / sqrt(squares[span] + self.epsilon)
        return means, squares


def _pool(means: Pointer, variances: Pointer, size: Value) -> None:
    """Give each channel of a group those of them all."""
    count = size.cast("sitofp", F32)
    mean = sum_along(size, means.__getitem__) / count
    variance = sum_along(size, lambda at: variances[at] + square(means[at] - mean)) / count
    for span in spans(size):
        means[span], variances[span] = mean, variance
