import jax
import numpy as np
import pytest

import onnxjit
from tests.helpers import (
    assert_close,
    assert_matches_ort,
    needs_kernels,
    one_node,
    random,
    run,
    run_ort,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, WIDTH, HIDDEN = 5, 3, 4, 6


def operands(op, sides, lengths):
    rows, state = GATES[op] * HIDDEN, (sides, BATCH, HIDDEN)
    weights = random(sides, rows, WIDTH), random(sides, rows, HIDDEN) / 2, random(sides, 2 * rows)
    extras = [random(*state, seed=1), random(sides, 3 * HIDDEN)] if op == "LSTM" else []
    return [
        random(STEPS, BATCH, WIDTH),
        *weights,
        lengths and np.int32(lengths),
        random(*state),
        *extras,
    ]


def layer(op, direction="forward", lengths=None, **attrs):
    inputs = operands(op, 1 + (direction == "bidirectional"), lengths)
    return one_node(
        op, *inputs, outputs=2 + (op == "LSTM"), hidden_size=HIDDEN, direction=direction, **attrs
    )


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [5, 0, 2]])
def test_directions_and_lengths(op, direction, lengths):
    assert_matches_ort(*layer(op, direction, lengths))


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        *((op, {"clip": 0.5}) for op in GATES),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu"]}),
        (
            "GRU",
            {
                "activations": ["HardSigmoid", "Softsign"],
                "activation_alpha": [0.3],
                "activation_beta": [0.4],
            },
        ),
        (
            "LSTM",
            {
                "activations": ["Sigmoid", "LeakyRelu", "ScaledTanh"],
                "activation_alpha": [0.3, 0.7],
                "activation_beta": [0.4],
            },
        ),
    ],
)
def test_attributes(op, attrs):
    assert_matches_ort(*layer(op, **attrs), rtol=1e-4)


@pytest.mark.parametrize("op", GATES)
def test_batch_first_layout(op):
    y, *states = run_ort(*layer(op, "bidirectional", [5, 1, 2]))
    inputs = operands(op, 2, [5, 1, 2])
    swapped = [x.swapaxes(0, 1) if index in (0, 5, 6) else x for index, x in enumerate(inputs)]
    model, feeds = one_node(
        op, *swapped, outputs=1 + len(states), direction="bidirectional", layout=1
    )
    assert_close(run(model, feeds), [y.transpose(2, 0, 1, 3), *(s.swapaxes(0, 1) for s in states)])


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamically_quantized(per_channel):
    x, w, r, *rest = operands("LSTM", 2, None)
    shape = (2, 4 * HIDDEN)[: 1 + per_channel]
    scale, zero = np.abs(random(*shape)) / 200 + 0.01, np.zeros(shape, np.int8)
    codes = [np.clip(m.swapaxes(1, 2) * 20, -60, 60).astype(np.int8) for m in (w, r)]
    inputs = x, *codes, *rest, scale, zero, scale, zero
    attrs = {"hidden_size": HIDDEN, "direction": "bidirectional"}
    assert_matches_ort(*one_node("com.microsoft::DynamicQuantizeLSTM", *inputs, outputs=3, **attrs))


def stored_layer(op, direction="forward", lengths=None, states=True, layout=0, **attrs):
    """With its weights in the file, and no peepholes."""
    inputs = operands(op, 1 + (direction == "bidirectional"), lengths)[: 7 if states else 5]
    inputs = [x.swapaxes(0, layout) if i in (0, 5, 6) else x for i, x in enumerate(inputs)]
    attrs |= {"hidden_size": HIDDEN, "direction": direction, "layout": layout}
    return one_node(op, *inputs, outputs=2 + (op == "LSTM"), stored=(1, 2, 3), **attrs)


@needs_kernels
@pytest.mark.parametrize(
    ("op", "options"),
    [
        *((op, {"direction": "bidirectional", "lengths": [5, 0, 2]}) for op in GATES),
        ("LSTM", {"direction": "reverse", "states": False, "input_forget": 1, "clip": 0.5}),
        ("LSTM", {"direction": "bidirectional", "layout": 1}),
        ("LSTM", {"activations": ["HardSigmoid", "Softsign", "Elu"]}),
        ("LSTM", {"activations": ["Affine", "ScaledTanh", "Softplus"], "activation_beta": [0.1]}),
        ("GRU", {"activations": ["ThresholdedRelu", "LeakyRelu"], "activation_alpha": [9.0]}),
        ("GRU", {"direction": "bidirectional", "lengths": [5, 0, 2], "linear_before_reset": 1}),
        ("RNN", {"activations": ["Relu"]}),
    ],
)
def test_the_kernel_follows_the_rule(op, options):
    proto, feeds = stored_layer(op, **options)
    model = onnxjit.compile(proto)
    assert_close(model.run(feeds).values(), run(proto, feeds, optimize=False), rtol=1e-4)
    assert model.report().kernels["recurrence"] == 1


@needs_kernels
@pytest.mark.thorough
def test_the_kernel_checks_lengths_and_is_differentiated_and_mapped():
    proto, feeds = stored_layer("LSTM", "bidirectional", [5, 1, 2])
    model, plain = onnxjit.compile(proto), onnxjit.compile(proto, optimize=False)
    with pytest.raises(onnxjit.InputError, match="sequence length"):
        model.run(feeds | {"in4": np.int32([6, 1, 2])})

    def results(each):
        def total(x):
            return sum(y.sum() for y in each.run(feeds | {"in0": x}).values())

        return jax.jit(jax.vmap(total))(xs), jax.jit(jax.grad(total))(xs[0])

    xs = random(2, STEPS, BATCH, WIDTH)
    assert_close(map(np.asarray, results(model)), results(plain), rtol=1e-4)


@needs_kernels
def test_the_kernel_serves_many_sizes_from_few_executables():
    proto, _ = stored_layer("LSTM", "bidirectional", states=False)
    for dim, name in zip(proto.graph.input[0].type.tensor_type.shape.dim, "tn", strict=False):
        dim.dim_param = name
    model = onnxjit.compile(proto)
    for steps in range(1, 30):
        feeds = {"in0": random(steps, 1 + steps % 11, WIDTH)}
        assert_close(model.run(feeds).values(), run_ort(proto, feeds))
    assert (model.report().compilations <= 6, model.report().obstacles) == (True, ())


@pytest.mark.parametrize("outputs", [["", "h"], ["", "", "c"], ["y"]])
def test_outputs_that_are_left_out(outputs):
    inputs = operands("LSTM", 1, None)[:4]
    assert_matches_ort(
        *one_node("LSTM", *inputs, outputs=outputs, stored=(1, 2, 3), hidden_size=HIDDEN)
    )


@needs_kernels
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, 0), (np.uint8, 77)])
def test_a_quantized_layer_on_one_sequence_is_a_kernel(per_channel, dtype, zero):
    x, w, r, bias, _, h, c, _ = operands("LSTM", 2, None)
    shape = (2, 4 * HIDDEN)[: 1 + per_channel]
    pair = np.abs(random(*shape)) / 200 + 0.01, np.full(shape, zero, dtype)
    codes = [(np.clip(m.swapaxes(1, 2) * 20, -60, 60) + zero).astype(dtype) for m in (w, r)]
    inputs = x[:, :1], *codes, bias, np.int32([STEPS]), h[:, :1], c[:, :1], None, *pair, *pair
    proto, feeds = one_node(
        "com.microsoft::DynamicQuantizeLSTM",
        *inputs,
        outputs=3,
        stored=(1, 2, 3, 8, 9, 10, 11),
        hidden_size=HIDDEN,
        direction="bidirectional",
    )
    model = onnxjit.compile(proto, device="cpu")
    assert_close(list(model.run(feeds).values()), run_ort(proto, feeds))
    assert "recurrence" in model.report().kernels
