"""Every operator on NaN, infinities, denormals, signed zeros and the ends of each type's range.

The operands are given once as inputs and once as constants. Each element of a result must be what
onnxruntime computes, or else what ONNX's reference does in float64.
"""

import re
import zlib

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnxjit
from onnxjit.compiler.ir.schemas import find_schema
from onnxjit.compiler.ir.types import is_float
from onnxjit.compiler.read.expansions import EXPANSIONS
from onnxjit.lowering.registry import DATA_SIZED, RULES, static_operands
from tests.helpers import RefusalError, run, run_ort
from tests.lowering.specimens import FORMULAS, SPECIMENS, retyped

F16, F32, F64 = map(np.dtype, ("float16", "float32", "float64"))


def nonfinite(x, rng, dtype):
    special = rng.permuted(np.resize([np.nan, np.inf, -np.inf, 0.0, -0.0], x.size))
    chosen = rng.permutation(x.size) < max(x.size // 4, min(x.size, 3))
    return np.where(chosen, special, x.ravel()).reshape(x.shape).astype(dtype)


def tiny(x, rng, dtype):
    steps = rng.choice([0.0, -0.0, 3e4, -5e4, 7e4, 1e5, -2e5, 4e6], x.shape)
    return np.asarray(steps * np.finfo(dtype).smallest_subnormal, dtype)


def huge(x, rng, dtype):
    shares = rng.choice([1, -1, 0.9, 0.75, -0.6, 0.5], x.shape)
    return np.asarray(shares * float(ml_dtypes.finfo(dtype).max), dtype)


def extreme(x, rng, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.asarray(
        rng.choice(np.array([low, low + 1, high, high - 1, 1, 2, 64], dtype), x.shape)
    )


KINDS = {
    "nonfinite": (nonfinite, F32),
    "denormal": (tiny, F32),
    "denormal64": (tiny, F64),
    "float16": (huge, F16),
    **{name: (extreme, np.dtype(name)) for name in ("int64", "int32", "int8", "uint8", "uint64")},
}


def data_operands(op, model, feeds, dtype):
    """The names of the operands that get this type, and of those that get special values."""
    node, schema = model.graph.node[0], find_schema(op)
    sizing = {v.name for n in onnxjit.load(model).nodes for v in static_operands(n)}
    names = [
        name for name in node.input if name and name not in sizing and feeds[name].dtype != bool
    ]
    if not names:
        return [], []
    if op.endswith("EmbedLayerNormalization"):
        names = names[1:]
    own = feeds[names[0]].dtype
    if schema is None:
        fits = own == dtype or (own == F32 and dtype == F16)
        group = [name for name in names if feeds[name].dtype == own] if fits else []
    else:
        formals = {name: schema.input(index) for index, name in enumerate(node.input)}
        first = formals[names[0]]
        fits = dtype in first.dtypes and own.kind in "fiu"
        group = [k for k in formals if k and formals[k].variable == first.variable and fits]
    return group, [name for name in group if name in names]


def widened(feeds, dtype, to):
    return {name: x.astype(to) if x.dtype == dtype else x for name, x in feeds.items()}


def by_onnxruntime(model, feeds):
    """At the newest opset that has a kernel for it."""
    model = retyped(model, feeds)
    model.ir_version = 11
    standard = [entry for entry in model.opset_import if not entry.domain]
    for version in range(min(standard[0].version, 25), 6, -1) if standard else [None]:
        for entry in standard:
            entry.version = version
        try:
            return run_ort(model, feeds)
        except RefusalError:
            continue
    return None


def by_reference(model, feeds):
    try:
        return ReferenceEvaluator(retyped(model, feeds)).run(None, feeds)
    except RuntimeError, TypeError, ValueError, OverflowError, IndexError:
        return None


def oracles(op, model, feeds, dtype):
    wide = widened(feeds, dtype, F64) if is_float(dtype) else feeds
    if op in FORMULAS:
        return [[FORMULAS[op](*wide.values())]]
    single = widened(feeds, F16, F32)
    results = by_onnxruntime(model, single), by_onnxruntime(model, wide), by_reference(model, wide)
    # The reference fails in another type where an attribute or a subgraph names the specimen's own.
    return [each for each in results if each is not None] or [by_reference(model, feeds)]


def matches(got, want):
    """Element by element. A float is within a few roundings of the largest finite one."""
    want = np.asarray(want)
    if got.shape != want.shape:
        return np.zeros(got.shape, bool)
    if not is_float(got.dtype):
        return got == want
    with np.errstate(all="ignore"):
        info, want = ml_dtypes.finfo(got.dtype), want.astype(got.dtype).astype(F64)
        got, finite = got.astype(F64), np.isfinite(want)
        share = 4 * float(info.eps) if info.bits < 32 else 1e-4
        limit = share * np.abs(want[finite]).max(initial=0) + 4 * float(info.smallest_subnormal)
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        return same | (finite & (np.abs(got - want) <= limit))


def tensors(outputs):
    return [np.asarray(x) for y in outputs for x in (y if isinstance(y, list) else [y])]


# Operators and kinds of values on which a comparison would say nothing, and why.
LEFT_OUT = {
    "(Bernoulli|Multinomial|Random.*) .*": "it draws from another stream than the oracles",
    "(MelWeightMatrix|Pack) u?int.*": "the integers are sizes or codes",
    "(BitCast|.*FlexAttention) (?!nonfinite|denormal$).*": "the specimen names its own type",
    ".*(DynamicQuantize.*|MurmurHash3|QLinearConcat) float16": "it takes no float16",
    "(GridSample|Resize|.*Regressor|.*Normalizer) u?int.*": "no oracle computes them in float64",
    "(Erf|GlobalLpPool|MaxRoiPool|OneHot|.*Normalizer) denormal64": "no oracle does, either",
    "ReduceMean u?int64": "the oracles round; test_numerics has the exact values",
    "(Shrink u?int64|ReduceL2 uint64)": "the result does not fit, and the oracles overflow",
}

# Where a NaN or an infinity meets a sum with zero weights, or a maximum, runtimes differ in which
# results it spoils. Here it may spoil more, or fewer, but those that both leave finite agree.
SPREADING = (
    "DFT|STFT|MaxPool|MaxRoiPool|.*DynamicQuantize(MatMul|LSTM)|.*(GroupQuery|Flex)Attention"
)

UNTRIED = {
    "logic": "And Not Or Xor If",
    "sizes": "BlackmanWindow HammingWindow HannWindow ConstantOfShape ConstantFill GivenTensorFill"
    " MelWeightMatrix Range",
    "text": "RegexFullMatch StringConcat StringNormalizer StringSplit Tokenizer",
    "containers": "ConcatFromSequence Optional SequenceAt SequenceEmpty SequenceErase"
    " SequenceInsert SequenceLength SequenceMap CastMap DictVectorizer ZipMap",
    "codes, which have no special values": "GatherBlockQuantized QEmbedLayerNormalization"
    " QLinearReduceMean",
    "refused": "BeamSearch GreedySearch Sampling WhisperBeamSearch",
    "no oracle": "DetectionOutput Erfc Multinomial RandomNormal RandomNormalLike RandomUniform"
    " RandomUniformLike Bernoulli Pack Gradient-of-body",
}

TRIALS = [
    (op, kind)
    for op, (model, feeds) in sorted(SPECIMENS.items())
    for kind, (_, dtype) in KINDS.items()
    if data_operands(op, model, feeds, dtype)[1]
    if not any(re.fullmatch(pattern, f"{op} {kind}") for pattern in LEFT_OUT)
]


def test_every_operator_is_tried():
    untried = {*RULES, *EXPANSIONS, *DATA_SIZED} - {op for op, _ in TRIALS}
    names = {op.rpartition("::")[2] for op in untried if not op.startswith("onnxjit::")}
    assert names == set(" ".join(UNTRIED.values()).split())


@pytest.mark.special
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("op", "kind"), TRIALS)
def test_special_values(op, kind):
    (model, plain), (draw, dtype) = SPECIMENS[op], KINDS[kind]
    group, data = data_operands(op, model, plain, dtype)
    rng = np.random.default_rng(zlib.crc32(f"{op} {kind}".encode()))
    feeds = {name: np.asarray(x, dtype if name in group else None) for name, x in plain.items()}
    # Special weights would only hide what becomes of the data.
    for name in (name for name in data if feeds[name].shape == feeds[data[0]].shape):
        feeds[name] = draw(plain[name], rng, dtype)
    if op in ("Div", "Mod") and dtype.kind == "u":
        feeds[data[1]] = np.maximum(feeds[data[1]], 1)
    expected = list(map(tensors, oracles(op, model, feeds, dtype)))
    # Most rules fold through the same XLA code, which could differ only in what it flushes.
    folds_apart = op not in RULES or RULES[op].numpy or kind.startswith("denormal")
    for stored in (False, True)[: 1 + folds_apart]:
        actual = tensors(run(retyped(model, feeds, stored), {} if stored else feeds))
        for got, *wanted in zip(actual, *expected, strict=True):
            right = np.any([matches(got, want) for want in wanted], 0)
            if kind == "nonfinite" and re.fullmatch(SPREADING, op):
                assert not np.isfinite(got).all()
                right |= ~np.isfinite(got) | ~np.isfinite(wanted[0])
            assert right.all(), f"{stored=}: {got[~right]} among {got}, and not {wanted}"
