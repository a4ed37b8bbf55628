"""Damaged models must run or raise onnxjit.Error: `python -m tests.mutations FIRST COUNT`.

It prints the seeds of those that do neither. A hang ends it with a traceback.
"""

import contextlib
import faulthandler
import random
import resource
import sys
import traceback
import warnings

import onnx
from google.protobuf.message import Message

import onnxjit
from onnxjit.tools.samples import seeded_feeds
from tests.compiler.test_validation import calling_chain, nested_loops
from tests.helpers import parse
from tests.passes.test_rewrites import CASES, CONSTANTS
from tests.runtime.test_export import POSITIONS
from tests.runtime.test_segments import COUNTED
from tests.runtime.test_transformations import LOOKUP, NETWORK

MOST_SECONDS = 60
MOST_BYTES = 8 * 2**30
NUMBERS = [0, 1, -1, 2, 3, 5, 7, 9, -7, 100, 2**31 - 1, 2**40, -(2**63)]
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


def originals():
    models = [NETWORK, LOOKUP, POSITIONS, nested_loops(2), calling_chain(2, 2)] * 3
    models.append(parse(COUNTED, w=CONSTANTS["width"]))
    for _, inputs, nodes, *_ in CASES:
        used = {name: data for name, data in CONSTANTS.items() if name in nodes}
        models.append(parse(f"g ({inputs}) => (y) {{ {nodes} }}", 24, 11, **used))
    return models


def fields(message):
    for field, value in message.ListFields():
        yield message, field, value
        for item in value if field.is_repeated else [value]:
            if isinstance(item, Message):
                yield from fields(item)


def mutate_field(model, rng):
    everything = list(fields(model))
    message, field, value = rng.choice(everything)
    names = [text for _, _, text in everything if isinstance(text, str)]

    def other(item):
        if isinstance(item, bytes):
            return (
                item[:-1]
                if rng.random() < 0.3
                else rng.choice(NUMBERS).to_bytes(8, "little", signed=True) + item[8:]
            )
        if isinstance(item, str):
            return rng.choice(OPERATORS if field.name == "op_type" else ["", *names])
        return type(item)(rng.choice(NUMBERS))

    if rng.random() < 0.15 or isinstance(value, Message):
        message.ClearField(field.name)
    elif not field.is_repeated:
        setattr(message, field.name, other(value))
    elif (choice := rng.random()) < 0.2:
        value.append(rng.choice(value))
    elif choice < 0.4 or field.message_type:
        del value[rng.randrange(len(value))]
    else:
        value[rng.randrange(len(value))] = other(value[0])


def mutant(model, rng):
    data = bytearray(model.SerializeToString())
    if rng.random() < 0.3:
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        return bytes(data)
    model = onnx.ModelProto.FromString(bytes(data))
    for _ in range(rng.randint(1, 3)):
        # Protobuf refuses a number that does not fit its field.
        with contextlib.suppress(ValueError):
            mutate_field(model, rng)
    return model.SerializeToString()


def exercise(data, original):
    with contextlib.suppress(onnxjit.Error):
        str(onnxjit.optimize(onnxjit.load(data)).to_onnx())
    with contextlib.suppress(onnxjit.Error):
        model = onnxjit.compile(data)
        model.run(seeded_feeds(onnxjit.load(original).inputs, {}, other_size=3))


def main(first, count):
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    models, failures = originals(), 0
    for seed in range(first, first + count):
        faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
        original = (rng := random.Random(seed)).choice(models)
        try:
            exercise(mutant(original, rng), original)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(seed, f"{place.filename}:{place.lineno}", repr(error)[:200], flush=True)
            failures += 1
    print(f"{failures} of {count} mutants failed")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
