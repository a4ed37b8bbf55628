"""Checks that need a process of their own, since JAX fixes its devices when it starts."""

import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestRegressor

import onnxjit
from onnxjit.lowering.cpu.codegen import native
from onnxjit.runtime.devices import to_host
from tests.helpers import assert_close, codes, parse, random, run_ort
from tests.runtime.test_transformations import LOOKUP, NETWORK

LOOPS = parse(
    """g (float[n,3,2] x) => (y) <int64 three = {3}, bool go = {1}, float limit = {99}> {
        t = Transpose<perm=[1,0,2]>(x) all, h = RNN<hidden_size=2>(t, w, w)
        s = Shape(h) zero = ConstantOfShape(s) top = ReduceMax<keepdims=0>(h) low = Less(top, limit)
        a = Loop(three, go, zero)
            <body = b (int64 i, bool c, float[] u) => (c, v) { v = Add(u, h) }>
        d = Loop(three, low, zero)
            <body = e (int64 j, bool k, float[] p) => (k, q) { q = Add(p, a) }>
        f = If(low) <then_branch = l () => (m) { m = Neg(d) },
                     else_branch = o () => (r) { r = Abs(zero) }>
        y = Transpose<perm=[1,0,2]>(f) }""",
    w=random(1, 2, 2),
)


BYTES = parse(
    """g (float[n,8,60] x) => (y) <float step = {0.25}> {
        q = QuantizeLinear(x, step) m = ConvInteger(q, codes) f = Cast<to=1>(m)
        y = Conv<group=2>(f, long) }""",
    codes=codes(2, 8, 2),
    long=np.abs(random(2, 1, 50)),
)


def check_quantized(mesh):
    model, x = onnxjit.compile(BYTES), random(4, 8, 60)
    mapped = jax.shard_map(model, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    rows = jax.device_put(x, NamedSharding(jax.make_mesh((4,), ("data",)), P("data")))
    results = mapped(x), jax.jit(model)(rows), onnxjit.compile(BYTES, mesh=mesh)(x)
    assert_close(map(np.asarray, results), run_ort(BYTES, {"x": x}) * 3)


def check_types_under_8_bits(mesh):
    x, w = random(5, 8), (np.arange(24).reshape(8, 3) % 7).astype(jax.numpy.int4)
    text = "g (float[n,8] x) => (y) { f = DequantizeLinear(w, step) y = MatMul(x, f) }"
    stored = onnxjit.compile(parse(text, opset=25, w=w, step=np.float32(0.5)), mesh=mesh)
    assert_close([stored(x)], [x @ w.astype(np.float32) / 2])
    moved = parse("g (int4[8,3] x) => (y) { y = Concat<axis=0>(x, x) }", opset=25)
    assert_close([onnxjit.compile(moved, mesh=mesh)(w)], [np.concatenate([w, w])])
    computed = parse("g (float[n,8] x) => (y) { [it] y = Cast<to=26>(x) }", opset=25)
    with pytest.raises(onnxjit.UnsupportedError, match=r"'it'.*stored tensor can be int2"):
        onnxjit.compile(computed, mesh=mesh)


def check_a_pad_that_leaves_no_row(mesh):
    for rows, pads in ((2, [2, 0, -2, 0]), (3, [-4, 0, 2, 1])):
        text = "g (float[n,2] x) => (y) <float fill = {7}> { y = Pad(x, pads, fill) }"
        y = onnxjit.compile(parse(text, pads=np.array(pads)), mesh=mesh)(random(rows, 2))
        assert_close([y], [np.full((rows + pads[0] + pads[2], 2 + pads[3]), 7, np.float32)])


def check_batches(mesh):
    model = onnxjit.compile(NETWORK, mesh=mesh)
    for batch in (8, 7, 1, 10, 0):
        x = random(batch, 2, 6, 6)
        assert_close([model(x)], [onnxjit.compile(NETWORK)(x)] if batch else [random(0, 3)])
    assert "on a mesh of 4 cpu devices" in str(model.report())

    x = random(8, 2, 6, 6)
    y = model(jax.device_put(x, NamedSharding(mesh, P(mesh.axis_names))))
    assert y.addressable_shards[0].data.shape == (2, 3)
    assert_close([to_host(y)], run_ort(NETWORK, {"x": x}))

    mixing = parse("g (float[3,n] x) => (y, z) { y = Softmax(x) b = Less(x, y) z = NonZero(b) }")
    model, x = onnxjit.compile(mixing, mesh=mesh, batch_axis=1), random(3, 6)
    assert_close(model(x), run_ort(mixing, {"x": x}))


def one_process():
    jax.config.update("jax_num_cpu_devices", 4)
    check_batches(jax.make_mesh((2, 2), ("a", "b")))
    mesh, x = Mesh(np.array(jax.devices()), ("data",)), random(8, 2, 6, 6)
    model, expected = onnxjit.compile(NETWORK), run_ort(NETWORK, {"x": x})

    mapped = jax.shard_map(model, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    applied = jax.shard_map(model.apply, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    results = [mapped(x), jax.jit(mapped)(x), jax.jit(applied)(model.params, x)]
    for each in (mesh, jax.make_mesh((4,), ("data",))):
        rows = NamedSharding(each, P("data"))
        params = model.params | {"w": jax.device_put(model.params["w"], rows)}
        results += [model.apply(params, x), jax.jit(model.apply)(params, x)]
        results.append(jax.jit(model)(jax.device_put(x, rows)))
    assert_close(map(np.asarray, results), expected * len(results))

    for split in (jax.jit(model), onnxjit.compile(NETWORK, mesh=each)):
        y = split(jax.device_put(x, rows))
        assert {shard.data.shape[0] for shard in y.addressable_shards} == {2}

    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        inside = onnxjit.compile(NETWORK)
        assert_close([inside(x), inside(x), np.asarray(jax.jit(inside)(x))], expected * 3)
    check_quantized(mesh)
    check_a_pad_that_leaves_no_row(mesh)
    check_types_under_8_bits(mesh)
    rows = random(4, 3, 2)
    looping = jax.shard_map(
        onnxjit.compile(LOOPS), mesh=mesh, in_specs=P("data"), out_specs=P("data")
    )
    assert_close([np.asarray(looping(rows))], run_ort(LOOPS, {"x": rows}))

    forest = to_onnx(RandomForestRegressor(3, random_state=0).fit(rows[:, 0], range(4)), rows[:, 0])
    trees = jax.shard_map(
        onnxjit.compile(forest), mesh=mesh, in_specs=P("data"), out_specs=P("data")
    )
    assert_close([np.asarray(trees(rows[:, 0]))], run_ort(forest, {"X": rows[:, 0]}))

    def gradient(model):
        return jax.jit(jax.grad(lambda p: model.apply(p, x[:7]).sum()))(model.params)["w"]

    split = gradient(onnxjit.compile(NETWORK, mesh=mesh))
    assert_close([np.asarray(split)], [np.asarray(gradient(model))])

    last = onnxjit.compile(LOOKUP, device=jax.devices()[3])
    assert last(jax.numpy.arange(2))[0].devices() == {jax.devices()[3]}
    assert last.params["table"].devices() == {jax.devices()[3]}


def two_processes(port, index):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    check_batches(Mesh(np.array(jax.devices()), ("data",)))


def cached(folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    emit = native._emitted
    native._emitted = lambda *arguments: events.append("llvm") or emit(*arguments)
    # XLA runs the Trilu, after a kernel.
    text = "g (float[n,64] x) => (y) { a = MatMul(x, w) y = Trilu(a) }"
    model = onnxjit.compile(parse(text, w=random(64, 64)))
    for batch in (2, 5, 6):
        x = random(batch, 64)
        np.testing.assert_allclose(model(x), np.triu(x @ model.params["w"]), atol=1e-4)
    kinds = "/jax/compilation_cache/cache_hits", "/jax/compilation_cache/cache_misses", "llvm"
    print(*map(events.count, kinds))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
