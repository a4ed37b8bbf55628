"""Decoders of one layer, in the forms that exporters write."""

import numpy as np

from tests.helpers import parse, random

_WEIGHTS = {
    "table": random(50, 64),
    "wq": random(64, 64) / 8,
    "wk": random(64, 32) / 8,
    "wv": random(64, 32, seed=1) / 8,
    "cos": np.cos(random(5000, 8)),
    "sin": np.sin(random(5000, 8)),
}
_PROJECTED = "x = Gather(table, ids) q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"
_SIZES = """<int64[1] one = {1}, int64[1] two = {2}, int64[4] four_heads = {0, 0, 4, 16},
    int64[4] two_heads = {0, 0, 2, 16}, int64[5] twice = {1, 1, 2, 1, 1}, int64 first = {0},
    int64[4] repeated = {0, 4, -1, 16}, int64[3] merged = {0, 0, 64}, int64 second = {1}>"""


def _named(model):
    """The text form has no dots in names."""
    graphs = [model.graph, *(a.g for node in model.graph.node for a in node.attribute)]
    for graph in graphs:
        for info in (*graph.input, *graph.output):
            info.name = info.name.replace("__", ".")
        for names in (side for node in graph.node for side in (node.input, node.output)):
            names[:] = [name.replace("__", ".") for name in names]
    return model


def _decoder(body, *, mask="", size=16, kind="float", opset=23):
    pasts, presents = (
        ", ".join(f"{kind}[batch,2,{length},{size}] {name}__0__{part}" for part in ("key", "value"))
        for name, length in (("past_key_values", "past"), ("present", "total"))
    )
    text = f"g (int64[batch,length] ids, {mask} {pasts}) => ({kind}[batch,length,?] y, {presents})"
    weights = {
        k: x.astype(np.float16 if kind == "float16" else x.dtype) for k, x in _WEIGHTS.items()
    }
    return _named(parse(f"{text} {_SIZES} {{ {_PROJECTED} {body} }}", opset, **weights))


_PASTS = "past_key_values__0__key, past_key_values__0__value"
_RESULTS = "y, present__0__key, present__0__value"


def grouped(window=-1, kind="float"):
    """As onnxruntime-genai's builder writes it."""
    body = f"""
        packed = Concat<axis=2>(q, k, v)
        counts = ReduceSum<keepdims=0>(mask, one) less = Sub(counts, one) last = Cast<to=6>(less)
        shape = Shape(mask) columns = Gather(shape, second) total = Cast<to=6>(columns)
        {_RESULTS} = com.microsoft.GroupQueryAttention
            <num_heads=4, kv_num_heads=2, do_rotary=1, local_window_size={window}>
            (packed, , , {_PASTS}, last, total, cos, sin)"""
    return _decoder(body, mask="int64[batch,total] mask,", size="size", kind=kind)


def standard():
    attrs = "q_num_heads=4, kv_num_heads=2, is_causal=1"
    return _decoder(f"{_RESULTS} = Attention<{attrs}>(q, k, v, , {_PASTS})")


def multi_head():
    attrs = "num_heads=2, unidirectional=1"
    return _decoder(
        f"{_RESULTS} = com.microsoft.MultiHeadAttention<{attrs}>(k, k, v, , , , {_PASTS})"
    )


def _in_heads(name, shape="two_heads"):
    return f"{name}r = Reshape({name}, {shape}) {name}h = Transpose<perm=[0,2,1,3]>({name}r)"


def _attended(q, k, v, result):
    def repeated(x, name):
        return f"""{name}u = Unsqueeze({x}, two) {name}e = Expand({name}u, twice)
            {name} = Reshape({name}e, repeated)"""

    return f"""{repeated(k, result + "k")} {repeated(v, result + "v")}
        {result}t = Transpose<perm=[0,1,3,2]>({result}k) {result}s = MatMul({q}, {result}t)
        {result}w = Softmax({result}s) {result}h = MatMul({result}w, {result}v)
        {result}m = Transpose<perm=[0,2,1,3]>({result}h) {result} = Reshape({result}m, merged)"""


_HEADS = f"{_in_heads('q', 'four_heads')} {_in_heads('k')} {_in_heads('v')}"


def concatenated():
    """As PyTorch exports it."""
    return _decoder(f"""{_HEADS}
        present__0__key = Concat<axis=-2>(past_key_values__0__key, kh)
        present__0__value = Concat<axis=-2>(past_key_values__0__value, vh)
        {_attended("qh", "present__0__key", "present__0__value", "y")}""")


def merged():
    """As Optimum writes an encoder's decoder: a first step, and the later ones, in one If."""
    first = f"""g1 () => (y1, kk, vv, ekh, evh) {{
        kk = Identity(kh) vv = Identity(vh) ek = MatMul(encoded, wk) ev = MatMul(encoded, wv)
        {_in_heads("ek")} {_in_heads("ev")}
        {_attended("qh", "kh", "vh", "a")} {_attended("qh", "ekh", "evh", "b")} y1 = Add(a, b) }}"""
    later = f"""g2 () => (y2, k2, v2, none1, none2) <float[0,2,1,16] none = {{}}> {{
        k2 = Concat<axis=2>(past_key_values__decoder__key, kh) none1 = Identity(none)
        v2 = Concat<axis=2>(past_key_values__decoder__value, vh) none2 = Identity(none)
        {_attended("qh", "k2", "v2", "c")}
        {_attended("qh", "past_key_values__encoder__key", "past_key_values__encoder__value", "d")}
        y2 = Add(c, d) }}"""
    slots = [f"{side}__{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
    pasts = (f"float[batch,2,{slot[:7]},16] past_key_values__{slot}" for slot in slots)
    outputs = ", ".join(["y", *(f"present__{slot}" for slot in slots)])
    text = f"""g (int64[batch,length] ids, float[batch,encoder,64] encoded, {", ".join(pasts)},
        bool[1] use_cache_branch) => ({outputs}) {_SIZES} {{ {_PROJECTED} {_HEADS}
        {outputs} = If<then_branch = {later}, else_branch = {first}>(use_cache_branch) }}"""
    return _named(parse(text, **_WEIGHTS))
