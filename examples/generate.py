"""A chat with SmolLM2, as onnxruntime-genai's builder writes it. Each line of input is a question.

`python3 tasks.py export-genai` writes the model. An argument names another folder, such as
build/models/smol_int4, which is faster and answers worse.
"""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import onnxjit

FOLDER = Path(__file__).parents[1] / "build/models/smol_fp32"
OPENING = "<|im_start|>system\nYou are a helpful assistant."
TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
LONGEST_ANSWER = 200


class Chat:
    def __init__(self, folder: Path) -> None:
        self._step = onnxjit.compile(folder / "model.onnx").stateful()
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        (self._end,), self._length = self._tokenizer.encode("<|im_end|>").ids, 0

    def answer(self, question: str) -> Iterator[str]:
        """Piece by piece."""
        prompt = ("" if self._length else OPENING) + TURN.format(question)
        tokens, shown = [self._next_token(self._tokenizer.encode(prompt).ids)], ""
        while tokens[-1] != self._end and len(tokens) < LONGEST_ANSWER:
            # A character may take several tokens.
            text = self._tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")
            yield text[len(shown) :]
            shown = text
            tokens.append(self._next_token(tokens[-1:]))

    def _next_token(self, unread: list[int]) -> int:
        self._length += len(unread)
        mask = np.ones((1, self._length), np.int64)
        return int(self._step(input_ids=[unread], attention_mask=mask)[0, -1].argmax())


def main(folder: str | Path = FOLDER, questions: Iterable[str] = sys.stdin) -> None:
    chat = Chat(Path(folder))
    for question in questions:
        for piece in chat.answer(question.strip()):
            print(piece, end="", flush=True)
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
