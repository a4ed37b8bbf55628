"""Seeded kernels of every kind, with operands of odd sizes for them."""

import itertools
import math
from dataclasses import replace

import numpy as np

from onnxjit.lowering.cpu.epilogue import Apply, Epilogue, Number, Operand
from onnxjit.lowering.cpu.kernel import FLOAT32
from onnxjit.lowering.cpu.kernels.addresses import Border, Geometry
from onnxjit.lowering.cpu.kernels.attention import Attention
from onnxjit.lowering.cpu.kernels.block_panels import BlockPanels, Record, pack_blocks
from onnxjit.lowering.cpu.kernels.block_product import BlockDense, panel_width
from onnxjit.lowering.cpu.kernels.channelwise import Depthwise, FewFilters, Pool
from onnxjit.lowering.cpu.kernels.convolution import Convolution, Dense
from onnxjit.lowering.cpu.kernels.cumulative import CumSum
from onnxjit.lowering.cpu.kernels.dots import FLOATS, HALVES, WIDENED, byte_dot
from onnxjit.lowering.cpu.kernels.forest import Forest
from onnxjit.lowering.cpu.kernels.grid_sample import GridSample
from onnxjit.lowering.cpu.kernels.group_norm import GroupNorm
from onnxjit.lowering.cpu.kernels.lookups import Lookup, Pick, PickRows
from onnxjit.lowering.cpu.kernels.matmul import MatMul
from onnxjit.lowering.cpu.kernels.noise import Noise
from onnxjit.lowering.cpu.kernels.paired_panels import PairedPanels
from onnxjit.lowering.cpu.kernels.panels import Panels, pack
from onnxjit.lowering.cpu.kernels.positions import Append, Rotary
from onnxjit.lowering.cpu.kernels.recurrence import Recurrence
from onnxjit.lowering.cpu.kernels.reductions import (
    REDUCERS,
    Extremes,
    GlobalPool,
    RowProduct,
    RowReduction,
    ShortRowReduction,
)
from onnxjit.lowering.cpu.kernels.resample import AxisResample, RegionResample, Resample
from onnxjit.lowering.cpu.kernels.rows import (
    Elementwise,
    Join,
    Norm,
    ResponseNorm,
)
from onnxjit.lowering.cpu.kernels.samples import Attributes, Samplewise
from onnxjit.lowering.cpu.kernels.selection import FirstExtreme, TopK
from onnxjit.lowering.cpu.kernels.sliding import SlidingMax
from onnxjit.lowering.cpu.kernels.softmax import ColumnSoftmax, LogSoftmax, Softmax
from onnxjit.lowering.cpu.kernels.suppression import Suppression
from onnxjit.lowering.cpu.kernels.tilings import Lines, Squares
from onnxjit.lowering.cpu.kernels.transforms import transform_weights
from onnxjit.lowering.cpu.kernels.transpose import Interleave, Transpose
from onnxjit.lowering.cpu.kernels.winograd import Winograd
from onnxjit.lowering.ops.block_products import BLOCK_SIZES
from onnxjit.lowering.ops.cells import CELLS
from onnxjit.lowering.ops.ml.forests import Trees
from onnxjit.lowering.ops.recurrent import BACKWARDS

UINT8 = np.dtype(np.uint8)


class Draw:
    """Each kind gives a kernel, and a function that draws operands of new sizes for it."""

    def __init__(self, isa, seed):
        self.isa, self.rng = isa, np.random.default_rng(seed)

    def size(self, most, least=1):
        """Small sizes are as likely as large ones."""
        return int(math.exp(self.rng.uniform(math.log(least), math.log(most + 1))))

    def sizes(self, count, most):
        return tuple(self.size(most) for _ in range(count))

    def flip(self):
        return bool(self.rng.integers(2))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def noise(self, *shape, dtype=FLOAT32):
        if dtype.kind in "iu":
            return self.rng.integers(0, 256, shape).astype(dtype)
        return self.rng.standard_normal(shape, np.float32).astype(dtype)

    def weights(self, panels):
        matrix = self.noise(panels.depth, panels.groups * panels.columns, dtype=panels.dot.right)
        return matrix / np.float32(panels.depth**0.5) if panels.dot.left == FLOAT32 else matrix

    def geometry(self, *, transposed=False):
        rank = self.pick(1, 2, 2, 3)
        kernel, strides = self.sizes(rank, (14, 5, 3)[rank - 1]), self.sizes(rank, 3)
        borders = tuple(
            tuple(int(self.rng.integers(-transposed, side)) for _ in range(2))
            if self.flip()
            else (0, 0)
            for side in kernel
        )
        return Geometry(kernel, strides, self.sizes(rank, 2), borders, transposed)

    def pixel_type(self):
        return self.pick(FLOAT32, FLOAT32, UINT8, np.dtype(np.int8))

    def image(self, geometry, channels, dtype=FLOAT32):
        axes = zip(geometry.kernel, geometry.dilations, geometry.borders, strict=True)
        least = [
            1 + sum(map(abs, border))
            if geometry.transposed
            else max((k - 1) * d + 1 - sum(border), 1)
            for k, d, border in axes
        ]
        most = (500, 30, 8)[len(least) - 1]
        return self.noise(
            self.size(3), *(n + self.size(most) - 1 for n in least), channels, dtype=dtype
        )

    def dense(self):
        dot = self.pick(
            *(
                dot
                for dot in (FLOATS, FLOATS, *WIDENED.values(), byte_dot(self.isa), HALVES)
                if dot.is_in(self.isa)
            )
        )
        panels = Panels.choose(self.isa, self.size(700) * dot.terms, self.size(400, 3), dot=dot)
        w = pack(np, self.weights(panels), panels=panels)

        def operands():
            return self.noise(self.size(3), self.size(400), panels.depth, dtype=dot.left), w

        return Dense(isa=self.isa, panels=panels), operands

    def deep_product(self):
        """Its panels are taken in slabs."""
        geometry, groups = self.geometry(), self.pick(1, 1, 2)
        taps, dot = math.prod(geometry.kernel), self.pick(FLOATS, FLOATS, *WIDENED.values())
        depth = self.size(9000, 4200) // taps + 1
        panels = Panels.choose(
            self.isa, taps * depth, self.size(100, 20), groups, dot, in_slabs=True
        )
        w = pack(np, self.weights(panels), panels=panels)
        kernel = Convolution(isa=self.isa, panels=panels, geometry=geometry)
        return kernel, lambda: (self.image(geometry, groups * depth), w)

    def convolution(self, *, transposed=False):
        geometry, groups = self.geometry(transposed=transposed), self.size(4)
        dots = (
            FLOATS,
            FLOATS,
            *WIDENED.values(),
            *[byte_dot(self.isa), byte_dot(self.isa), HALVES] * (not transposed),
        )
        dot = self.pick(*(dot for dot in dots if dot.is_in(self.isa)))
        depth, (border, *code) = self.size(60 // dot.terms) * dot.terms, self.border(dot.terms > 2)
        panels = Panels.choose(
            self.isa, math.prod(geometry.kernel) * depth, self.size(100), groups, dot
        )
        w = pack(np, self.weights(panels), panels=panels)
        kernel = Convolution(isa=self.isa, panels=panels, geometry=geometry, border=border)
        return kernel, lambda: (self.image(geometry, groups * depth, dot.left), w, *code)

    def border(self, of_bytes):
        """And the operand that it needs, if any."""
        code = self.size(127) * of_bytes
        return (Border(None), np.array(code, np.int32)) if code and self.flip() else (Border(code),)

    def transposed_convolution(self):
        return self.convolution(transposed=True)

    def winograd(self):
        borders = tuple((self.pick(0, 1), self.pick(0, 1)) for _ in range(2))
        return self._winograd(Geometry((3, 3), (1, 1), (1, 1), borders), Squares)

    def winograd_lines(self):
        while not Lines.forms(geometry := self.geometry()):
            pass
        return self._winograd(geometry, Lines)

    def _winograd(self, geometry, tiling):
        depth, groups, form = self.size(150), self.pick(1, 1, 3), self.pick(*tiling.forms(geometry))
        panels = Panels.choose(
            self.isa, math.prod(geometry.kernel) * depth, self.size(150, 3), groups
        )
        kernel, w = (
            Winograd(isa=self.isa, panels=panels, geometry=geometry, form=form),
            self.weights(panels),
        )
        taps = w.reshape(*geometry.kernel, depth, -1)
        transformed = transform_weights(np, taps, form=form, axis=Lines.axis_of(geometry))
        packed = pack(np, w, panels=panels), pack(np, transformed, panels=kernel.transformed_panels)
        return kernel, lambda: (self.image(geometry, groups * depth), *packed)

    def paired_dense(self):
        panels = PairedPanels.of(self.isa, self.size(1500, 20), self.size(200, 3))
        w = pack(np, self.weights(panels), panels=panels)
        return Dense(isa=self.isa, panels=panels), lambda: (
            self.noise(self.size(3), self.size(400), panels.depth),
            w,
        )

    def paired_convolution(self):
        geometry, depth = self.geometry(), self.size(60)
        panels = PairedPanels.of(self.isa, math.prod(geometry.kernel) * depth, self.size(100))
        w = pack(np, self.weights(panels), panels=panels)
        kernel = Convolution(isa=self.isa, panels=panels, geometry=geometry)
        return kernel, lambda: (self.image(geometry, depth), w)

    def depthwise(self):
        geometry, channels = self.geometry(), self.size(150)
        w, dtype = self.noise(math.prod(geometry.kernel), channels), self.pixel_type()
        w, (border, *code) = (
            w if dtype == FLOAT32 else np.rint(w * 50),
            self.border(dtype != FLOAT32),
        )
        kernel = Depthwise(
            isa=self.isa, geometry=geometry, channels=channels, dtype=dtype, border=border
        )
        return kernel, lambda: (self.image(geometry, channels, dtype), w, *code)

    def few_filters(self):
        geometry, channels, filters = self.geometry(), self.size(70), self.size(4)
        w = self.noise(filters, math.prod(geometry.kernel), channels)
        kernel = FewFilters(isa=self.isa, geometry=geometry, channels=channels, filters=filters)
        return kernel, lambda: (self.image(geometry, channels, FLOAT32), w)

    def pool(self):
        geometry, channels, largest = self.geometry(), self.size(150), self.flip()
        dtype = self.pixel_type() if largest else FLOAT32
        kernel = Pool(
            isa=self.isa, geometry=geometry, channels=channels, largest=largest, dtype=dtype
        )
        return kernel, lambda: (self.image(geometry, channels, dtype),)

    def global_pool(self):
        kernel = GlobalPool(isa=self.isa, op=self.pick(*REDUCERS))
        return kernel, lambda: (self.noise(self.size(3), *self.sizes(2, 30), self.size(150)),)

    def group_norm(self):
        channels = (size := self.size(40)) * self.size(20)
        kernel = GroupNorm(isa=self.isa, channels=channels, group_size=size, epsilon=0.01)
        return kernel, lambda: (self.noise(self.size(3), self.size(900), channels) + 3,)

    def matmul(self):
        kernel = MatMul(isa=self.isa, transposed=self.flip(), is_batched=self.flip())

        def operands():
            (rows, columns), depth = self.sizes(2, 250), self.size(600)
            left, right = ([self.pick(1, size) for size in (2, 3)] for _ in range(2))
            b = self.noise(*right * kernel.is_batched, depth, columns) / np.float32(depth**0.5)
            return self.noise(*left, rows, depth), b.mT if kernel.transposed else b

        return kernel, operands

    def _rows(self):
        return (self.noise(self.size(4), self.size(30), self.size(5000)) * 3 + 2,)

    def norm(self):
        return Norm(isa=self.isa, centred=self.flip(), epsilon=0.01), self._rows

    def softmax(self):
        return Softmax(isa=self.isa), self._rows

    def column_softmax(self):
        return ColumnSoftmax(isa=self.isa), lambda: (self.noise(self.size(3), *self.sizes(2, 400)),)

    def log_softmax(self):
        return LogSoftmax(isa=self.isa), self._rows

    def row_reduction(self):
        op = self.pick(*(op for op in REDUCERS if op.startswith("Reduce")))
        return RowReduction(isa=self.isa, op=op), self._rows

    def short_row_reduction(self):
        kernel = ShortRowReduction(isa=self.isa, op=self.row_reduction()[0].op)
        return kernel, lambda: (self.noise(self.size(900), self.size(16)),)

    def row_product(self):
        depth, is_batched = self.size(3000), self.flip()

        def operands():
            x = self.noise(*self.sizes(2, 30), depth)
            return x, self.noise(*x.shape[:is_batched], depth, 1) / np.float32(depth**0.5)

        return RowProduct(isa=self.isa, is_batched=is_batched), operands

    def _lines(self, rank):
        """With ties, and both zeros."""
        sizes = self.sizes(2, 600) if rank == 2 else (self.size(3), self.size(40), self.size(600))
        return np.round(self.noise(*sizes) * self.pick(1, 3, 99))

    def first_extreme(self):
        rank, has_long_rows = self.pick((2, True), (2, False), (3, False))
        kernel = FirstExtreme(isa=self.isa, largest=self.flip(), has_long_rows=has_long_rows)
        return kernel, lambda: (self._lines(rank),)

    def top_k(self):
        kernel = TopK(isa=self.isa, largest=self.flip(), count=self.size(200))
        width = kernel.count + self.size(900) - 1
        return kernel, lambda: (np.round(self.noise(self.size(40), width) * self.pick(1, 99)),)

    def cumulative_sum(self):
        rank = self.pick(2, 3)
        return CumSum(isa=self.isa), lambda: (self._lines(rank) / 7,)

    def sliding_max(self):
        taps, dilation = self.size(13), self.size(3)
        border = self.size(taps) - 1, self.size(taps) - 1
        kernel = SlidingMax(isa=self.isa, taps=taps, dilation=dilation, border=border)
        length = taps * dilation + self.size(300)
        return kernel, lambda: (self.noise(self.size(4), length, self.size(40)),)

    def axis_resample(self):
        rank, kernel = self.pick(2, 3), AxisResample(isa=self.isa, taps=self.size(6))

        def operands():
            x, shape = self._lines(rank), (self.size(100), kernel.taps)
            return x, self.rng.integers(0, x.shape[1] + 2, shape, np.int32), self.noise(*shape)

        return kernel, operands

    def picked_rows(self):
        def operands():
            x = self.noise(self.size(4), self.size(50), self.size(70))
            return x, self.rng.integers(-2, 52, (self.pick(1, len(x)), self.size(99)), np.int32)

        return PickRows(isa=self.isa), operands

    def extremes(self):
        return Extremes(isa=self.isa), self._rows

    def elementwise(self):
        return Elementwise(isa=self.isa), self._rows

    def response_norm(self):
        channels = self.size(200)
        kernel = ResponseNorm(
            isa=self.isa, channels=channels, size=self.size(9), alpha=0.3, bias=2.0
        )
        return kernel, lambda: (self.noise(self.size(4), self.size(300), channels),)

    def join(self):
        spans = (tuple(sorted(self.sizes(2, 70))) for _ in range(self.size(4)))
        parts = tuple(self.pick(None, (first - 1, end)) for first, end in spans)

        def operands():
            rows, ends = self.sizes(2, 30), (part[1] - 1 if part else 0 for part in parts)
            return [self.noise(*rows, end + self.size(70)) for end in ends]

        return Join(isa=self.isa, parts=parts), operands

    def resample(self):
        kernel = Resample(isa=self.isa, taps=self.pick(1, 2, 4))

        def operands():
            x = self.noise(self.size(3), *self.sizes(2, 20), self.size(70))
            shapes = [(self.size(40), kernel.taps) for _ in range(2)]
            tables = ((self.rng.integers(0, 25, n, np.int32), self.noise(*n)) for n in shapes)
            return x, *itertools.chain(*tables)

        return kernel, operands

    def suppression(self):
        """With ties among the scores."""
        room = self.size(400)
        kernel = Suppression(
            isa=self.isa, most=self.size(room), room=room, has_least_score=self.flip()
        )

        def operands():
            batch, count = self.size(3), self.pick(room, self.size(room))
            low, scores = self.noise(batch, count, 2), self.noise(batch, self.size(5), count)
            bounds = np.concatenate([low, low + abs(self.noise(*low.shape))], -1)
            return np.round(scores, 1), bounds, np.float32([self.pick(0, 0.3), 0.1])

        return kernel, operands

    def regions(self):
        kernel = RegionResample(isa=self.isa, taps=self.pick(2, 4))

        def operands():
            count, x = self.size(30), self.noise(self.size(3), *self.sizes(2, 20), self.size(70))
            shapes = [(count, self.size(9), kernel.taps) for _ in range(2)]
            tables = ((self.rng.integers(0, 25, n, np.int32), self.noise(*n)) for n in shapes)
            return self.rng.integers(-1, 4, count, np.int32), *itertools.chain(*tables), x

        return kernel, operands

    def grid_sample(self):
        rank, channels = self.pick(1, 2, 2, 3), self.size(70)
        kernel = GridSample(
            isa=self.isa,
            channels=channels,
            mode=self.pick("linear", "linear", "nearest"),
            padding_mode=self.pick("zeros", "border"),
            align_corners=self.pick(0, 1),
        )

        def operands():
            batch, sizes = self.size(3), self.sizes(rank, (900, 40, 12)[rank - 1])
            return self.noise(batch, *self.sizes(rank, 12), channels), self.noise(
                batch, *sizes, rank
            )

        return kernel, operands

    def recurrence(self):
        kind, backwards = self.pick(*CELLS.values()), self.pick(*BACKWARDS.values())
        (cell,) = kind.for_each(
            1, {"linear_before_reset": self.flip(), "clip": self.pick(None, 0.8)}
        )
        size, sides = self.pick(self.size(100), self.size(300, 150)), len(backwards)
        panels = Panels.choose(
            self.isa, size, size, sides * cell.gates, self.pick(FLOATS, *WIDENED.values())
        )
        w, bias = pack(np, self.weights(panels), panels=panels), self.noise(panels.groups * size)

        def operands():
            batch, steps = self.size(20), self.size(12)
            lengths = self.rng.integers(-1, 2 * steps, batch, np.int32)
            states = (self.noise(batch, sides * size) for _ in range(cell.states))
            return self.noise(batch, steps, len(bias)), lengths, *states, w, bias

        return Recurrence(isa=self.isa, cell=cell, backwards=backwards, panels=panels), operands

    def samplewise(self):
        columns = self.size(40, 2)
        verdict = {"transform": self.pick("NONE", "LOGISTIC", "SOFTMAX"), "count": self.size(9)}
        op, attrs, output = self.pick(
            ("ArgMax", {"axis": 1, "keepdims": 0, "select_last_index": self.flip()}, 0),
            ("ai.onnx.ml::Normalizer", {"norm": self.pick("MAX", "L1", "L2")}, 0),
            ("ai.onnx.ml::Scaler", {"offset": self.noise(columns), "scale": [0.3]}, 0),
            ("onnxjit::Verdict", {**verdict, "base": self.noise(columns)}, 0),
            ("onnxjit::Verdict", {**verdict, "labels": range(7, 7 + min(columns, 32))}, 1),
        )
        columns = len(attrs.get("labels", range(columns)))
        kernel = Samplewise(
            isa=self.isa, op=op, attrs=Attributes.of(attrs), output=output, columns=columns
        )
        return kernel, lambda: (self.noise(self.size(700), columns),)

    def lookup(self):
        table = self.noise(self.size(50), self.size(300))

        def operands():
            return self.rng.integers(-2, 52, self.sizes(2, 40), np.int32), table

        return Lookup(isa=self.isa), operands

    def picked(self):
        def operands():
            rows = [self.size(3), self.size(30)]
            shape = rows[0], self.pick(1, rows[1]), self.size(100)
            return self.noise(*rows, self.size(50)), self.rng.integers(-2, 52, shape, np.int32)

        return Pick(isa=self.isa), operands

    def normal_noise(self):
        def operands():
            return self.noise(*self.sizes(2, 200)), self.rng.integers(-(2**31), 2**31, 4, np.int32)

        return Noise(isa=self.isa), operands

    def transpose(self):
        return Transpose(isa=self.isa), lambda: (self.noise(self.size(3), *self.sizes(2, 400)),)

    def interleave(self):
        channels, border = self.size(4, 2), (self.size(9) - 1, self.size(9) - 1)
        dtype, planes = self.pixel_type(), self.size(channels)
        kernel = Interleave(
            isa=self.isa, channels=channels, border=border, dtype=dtype, fill=self.size(9) - 1
        )
        return kernel, lambda: (self.noise(self.size(3), planes, *self.sizes(2, 150), dtype=dtype),)

    def block_dense(self):
        bits, depth, columns = self.pick(2, 4, 4, 8), self.size(700), self.size(300, 3)
        dot = self.pick(
            *(
                dot
                for dot in (FLOATS, byte_dot(self.isa, is_small=bits < 8))
                if dot.is_in(self.isa) and not dot.may_overflow
            )
        )
        size, has_zeros = self.pick(*BLOCK_SIZES), self.flip() and (bits < 8 or dot == FLOATS)
        record = Record(
            bits, size, panel_width(self.isa, columns), self.pick(FLOAT32, *WIDENED), has_zeros
        )
        panels = BlockPanels(depth, columns, record)
        codes, zeros = (
            self.noise(columns, panels.blocks * n, dtype=UINT8) for n in (size * bits // 8, 1)
        )
        scales = self.noise(columns, panels.blocks) / 2**bits
        w = pack_blocks(np, codes, scales, zeros, panels=panels)
        kernel = BlockDense(isa=self.isa, panels=panels, dot=dot)
        return kernel, lambda: (self.noise(self.size(3), self.size(70), depth), w)

    def forest(self):
        branches, leaves, features, targets = (
            self.size(300),
            self.size(100),
            self.size(70),
            self.size(20),
        )
        later = np.arange(branches)[:, None] + self.rng.integers(1, 9, (branches, 2))
        ends = ~self.rng.integers(leaves, size=later.shape)
        count = self.size(3 * leaves)
        trees = Trees(
            self.rng.integers(-leaves, branches, self.size(50)),
            self.rng.integers(features, size=branches),
            self.rng.integers(7, size=branches),
            np.rint(self.noise(branches)),
            np.where((later < branches) & (self.noise(branches, 2) < 1), later, ends),
            self.noise(branches) > 0,
            (
                self.rng.integers(leaves, size=count),
                self.rng.integers(targets, size=count),
                self.noise(count),
            ),
            leaves,
            list(np.rint(self.noise(branches, 3))),
        )
        *tables, depth = trees.tables(FLOAT32, targets, 0)
        kernel = Forest(
            isa=self.isa, features=features, targets=targets, depth=depth, width=tables[1].shape[1]
        )
        return kernel, lambda: (
            np.rint(self.noise(self.size(1500), features + self.size(3) - 1)),
            *tables,
        )

    def rotary(self):
        heads, pairs, first = self.size(5), self.size(70), self.size(50) - 1
        size = 2 * pairs + self.pick(0, self.size(40))
        kernel = Rotary(
            isa=self.isa, first=first, heads=heads, size=size, pairs=pairs, interleaved=self.flip()
        )

        def operands():
            rows = self.size(3), self.size(40)
            return (
                self.noise(*rows, first + heads * size + self.size(3) - 1),
                self.noise(*rows, pairs),
                self.noise(*rows, pairs),
            )

        return kernel, operands

    def append(self):
        dtype = self.pick(FLOAT32, np.dtype(np.float16))

        def operands():
            batch, heads, size, (held, count) = (
                self.size(3),
                self.size(3),
                self.size(130),
                self.sizes(2, 200),
            )
            starts = self.rng.integers(0, held + 1, batch, np.int32)
            past, new = (self.noise(batch, heads, n, size, dtype=dtype) for n in (held, count))
            return past, new, starts, np.arange(self.size(held + count + 5), dtype=np.int32)

        return Append(isa=self.isa, dtype=dtype), operands

    def cached_attention(self):
        """With NaN in the rows of the cache that it must not read."""
        shared, has_bias, are_few = self.size(3), self.flip(), self.pick(True, False, None)
        kernel = Attention(
            isa=self.isa,
            heads=shared * self.size(9),
            shared_heads=shared,
            key_size=(size := self.size(80)),
            value_size=self.size(6) * self.isa.lanes,
            scale=size**-0.5,
            softcap=self.pick(0, 0, 2.5),
            window=self.pick((-1, -1), (-1, 0), (self.size(99) - 1, 0)),
            has_past=True,
            is_guarded=self.flip(),
            has_new_keys=self.pick(True, True, False),
            has_bias=has_bias,
            bias_per_query=has_bias and self.flip(),
            cache=self.pick(FLOAT32, FLOAT32, *WIDENED),
            has_sinks=self.pick(False, False, True),
            is_stacked=self.flip(),
            are_few=are_few,
        )
        sizes = kernel.key_size, kernel.value_size

        def operands():
            batch, queries, room = self.size(3), self.size(self.pick(4, 100)), self.size(900, 20)
            starts = self.rng.integers(0, room + 1, batch, np.int32)
            is_held = np.arange(room)[:, None] < starts[:, None, None, None]
            stack = (2,) * kernel.is_stacked
            pasts = [
                np.where(is_held, self.noise(*stack, batch, shared, room, n), np.nan).astype(
                    kernel.cache
                )
                for n in sizes
            ]
            bias = self.noise(
                self.pick(1, batch),
                1,
                queries if kernel.bias_per_query else 1,
                starts.max() + queries,
            )
            bias[self.rng.random(bias.shape) < self.pick(0, 0.5, 0.99)] = -np.inf
            return (
                self.noise(batch, queries, kernel.heads * size),
                *(self.noise(batch, queries, shared * n) for n in sizes * kernel.has_new_keys),
                *[bias] * has_bias,
                *pasts,
                starts,
                *[self.noise(kernel.heads)] * kernel.has_sinks,
                *[np.int32([1, 0])] * kernel.is_stacked,
            )

        return kernel, operands

    def attention(self):
        shared, has_bias, are_few = self.size(3), self.flip(), self.pick(False, False, True)
        kernel = Attention(
            isa=self.isa,
            heads=shared * self.size(3),
            shared_heads=shared,
            key_size=(size := self.size(80)),
            value_size=self.size(5) * self.isa.lanes if are_few else self.size(80),
            are_few=are_few,
            scale=size**-0.5,
            softcap=self.pick(0, 0, 2.5),
            window=self.pick((-1, -1), (-1, -1), (-1, 0), (self.size(99), self.size(9) - 2)),
            has_past=self.flip(),
            is_guarded=self.flip(),
            has_bias=has_bias,
            bias_per_query=has_bias and self.flip(),
        )
        merged = self.flip(), self.flip()

        def operands():
            batch, queries, keys = self.size(3), self.size(5 if are_few else 200), self.size(400)

            def heads(count, length, size, side_by_side):
                shape = (length, count * size) if side_by_side else (count, length, size)
                return self.noise(batch, *shape)

            rows = queries if kernel.bias_per_query else 1
            bias = self.noise(self.pick(1, batch), self.pick(1, kernel.heads), rows, keys)
            bias[self.rng.random(bias.shape) < self.pick(0, 0.5, 0.99)] = self.pick(-np.inf, -3e38)
            if self.flip():
                bias[..., self.size(keys) :] = self.pick(-np.inf, -3e38, -1e4, -30)
            return (
                heads(kernel.heads, queries, kernel.key_size, merged[0]),
                heads(shared, keys, kernel.key_size, merged[1]),
                heads(shared, keys, kernel.value_size, merged[1]),
                *[bias] * has_bias,
            )

        return kernel, operands

    def case(self, kind):
        """With an epilogue where there can be one: two broadcast operands and an activation."""
        kernel, own_operands = getattr(self, kind)()
        if not kernel.takes_epilogue or kernel.own_dtype != FLOAT32 or self.pick(0, 1, 1) == 0:
            return kernel, own_operands
        activation = self.pick(Apply("Relu", (4,)), Apply("Clip", (4, 5)), Apply("Neg", (4,)))
        further = Operand(FLOAT32), Operand(FLOAT32)
        low = Number(FLOAT32, np.float32(-0.5).tobytes())
        steps = *further, Apply("Mul", (0, 1)), Apply("Add", (3, 2)), low, activation
        patterns = [[self.flip() for _ in range(5)] for _ in further]

        def operands():
            own = own_operands()
            shape, _ = kernel.result(own)
            shapes = (np.where(kept[: len(shape)], shape, 1) for kept in patterns)
            return *own, *(self.noise(*sizes) for sizes in shapes)

        return replace(kernel, epilogue=Epilogue(steps)), operands

    def spoil(self, x):
        """With a few elements that are not finite."""
        x = x.copy()
        for _ in range(self.size(3)):
            x[tuple(self.rng.integers(x.shape))] = self.pick(np.nan, np.inf, -np.inf)
        return x


KINDS = [
    *("dense", "convolution", "transposed_convolution", "winograd", "depthwise", "matmul"),
    *("pool", "global_pool", "group_norm", "norm", "softmax", "attention"),
    *("elementwise", "transpose", "interleave", "lookup"),
    *("block_dense", "cached_attention", "rotary", "append", "forest"),
    *("recurrence", "resample", "join", "response_norm", "extremes"),
    *("winograd_lines", "paired_dense", "paired_convolution", "few_filters"),
    *("log_softmax", "row_reduction", "row_product", "samplewise", "normal_noise", "picked"),
    *("column_softmax", "grid_sample", "regions", "suppression", "deep_product"),
    *(
        "short_row_reduction",
        "first_extreme",
        "top_k",
        "cumulative_sum",
        "axis_resample",
        "picked_rows",
        "sliding_max",
    ),
]
