"""Networks as both of PyTorch's exporters write them."""

import importlib

import jax
import numpy as np
import pytest

import onnxjit
from benchmarks.workloads import images
from tests.helpers import assert_close, assert_network_matches_ort, parse, random

pytestmark = pytest.mark.exports


@pytest.fixture(scope="module")
def exports():
    return importlib.import_module("benchmarks.exports")


@pytest.mark.parametrize("dynamo", [False, True])
def test_vit(exports, dynamo):
    assert_network_matches_ort(exports.vit(dynamo), images(1), images(3))


@pytest.mark.parametrize("dynamo", [False, True])
def test_whisper(exports, dynamo):
    tokens = np.array([[50258, 50259, 50359, 50363, 2425, 11, 1002]])
    assert_network_matches_ort(
        exports.whisper(dynamo), {"features": random(1, 80, 3000), "tokens": tokens}
    )


def layers(nn, kind):
    if kind == "cnn":
        norm = nn.BatchNorm2d(64)
        for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor, 0.5, 1.5)
        stem = nn.Conv2d(3, 64, 3), norm, nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1), nn.Tanh()
        return nn.Sequential(*stem, nn.AvgPool2d(2), nn.Conv2d(64, 64, 3, groups=64)), (
            2,
            3,
            26,
            26,
        )
    if kind == "transformer":
        layer = nn.TransformerEncoderLayer(32, 4, 64, 0, "gelu", batch_first=True)
        for tensor in layer.parameters():
            nn.init.normal_(tensor, std=0.3)
        return layer, (2, 7, 32)
    return nn.LSTM(8, 16, bidirectional=True), (7, 2, 8)


@pytest.mark.parametrize("kind", ["cnn", "transformer", "lstm"])
def test_gradients_match_pytorch(exports, kind, tmp_path):
    torch, path = exports.torch, tmp_path / "model.onnx"
    torch.manual_seed(0)
    module, shape = layers(torch.nn, kind)
    x = torch.tensor(random(*shape), requires_grad=True)
    # Without folding, the file keeps PyTorch's own parameters.
    module = torch.nn.Sequential(module)
    torch.onnx.export(module.eval(), (x,), path, dynamo=False, do_constant_folding=False)
    first = lambda outputs: outputs[0] if kind == "lstm" else outputs  # noqa: E731
    y = first(module(x))
    direction = random(*y.shape, seed=1)
    y.backward(torch.tensor(direction))

    model = onnxjit.compile(path)
    loss = lambda params, x: (first(model.apply(params, x)) * direction).sum()  # noqa: E731
    of_params, of_x = jax.grad(loss, (0, 1))(model.params, random(*shape))
    pairs = [(of_x, x), *((of_params[name], p) for name, p in module.named_parameters())]
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs.grad, 0, 1e-3 * float(theirs.grad.abs().max()))


def test_pytorch_tensors_are_inputs(exports):
    model, x = onnxjit.compile(parse("g (float[n,m] x) => (y) { y = Neg(x) }")), random(2, 3)
    tensor = exports.torch.tensor(x, requires_grad=True)
    given = tensor, tensor.detach(), tensor.T.contiguous().T, tensor.double()
    assert_close(map(model, given), [-x] * len(given))


def test_ten_training_steps_match_pytorch(tmp_path):
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)]
    layers += [nn.BatchNorm2d(8, momentum=0.3), nn.Flatten(), nn.Linear(128, 5), nn.BatchNorm1d(5)]
    network, batches = nn.Sequential(*layers), torch.randn(10, 6, 3, 8, 8)
    path, targets = tmp_path / "m.onnx", torch.randn(6, 5)
    torch.onnx.export(network, (batches[0],), path, dynamo=False, do_constant_folding=False)
    model, optimizer = onnxjit.compile(path), torch.optim.SGD(network.parameters(), lr=0.05)

    def loss(params, statistics, x):
        y, statistics = model.apply(params | statistics, x, training=True)
        return ((y - targets.numpy()) ** 2).mean(), statistics

    step, params, statistics = jax.jit(jax.value_and_grad(loss, has_aux=True)), model.params, {}
    for x in batches:
        (ours, statistics), gradients = step(params, statistics, x.numpy())
        params = jax.tree.map(lambda w, g: w - 0.05 * g, params, gradients)
        optimizer.zero_grad()
        (theirs := nn.functional.mse_loss(network(x), targets)).backward()
        optimizer.step()
        assert abs(float(ours) - theirs.item()) < 1e-5
    running = {name: x.numpy() for name, x in network.state_dict().items() if "running" in name}
    assert statistics.keys() == running.keys()
    assert_close([np.asarray(statistics[name]) for name in running], list(running.values()))
    model.save(path, params | statistics)
    expected = network.eval()(batches[0]).detach().numpy()
    assert_close([onnxjit.compile(path)(batches[0])], [expected], rtol=1e-4, atol=1e-4)


def test_a_strided_bfloat16_tensor_is_an_input():
    import torch

    model = onnxjit.compile(parse("g (bfloat16[n,2] x) => (y) { y = Neg(x) }"))
    x = torch.arange(6, dtype=torch.bfloat16, requires_grad=True).reshape(2, 3).T
    assert model(x).tolist() == (-x).tolist()
