"""English speech in a WAV file as text, with Whisper-tiny as Optimum exports it.

`python3 tasks.py export-optimum` writes the model.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import signal
from scipy.io import wavfile
from tokenizers import Tokenizer

import onnxjit

FOLDER = Path(__file__).parents[1] / "build/models/whisper"
TASK = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
RATE, WINDOW, HOP, BANDS, FRAMES, MOST_TOKENS = 16000, 400, 160, 80, 3000, 448


def read_sound(path: str) -> np.ndarray:
    rate, samples = wavfile.read(path)
    sound = samples.reshape(len(samples), -1).mean(1)
    sound -= sound.mean()
    return signal.resample_poly(sound / max(np.abs(sound).max(), 1e-9), RATE, rate)


def mel_filters() -> np.ndarray:
    """Triangles of equal area, evenly spaced up to 1 kHz and logarithmically above."""
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    bins = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(bins, x, [0, 2 / (x[2] - x[0]), 0]) for x in corners])


def features(sound: np.ndarray) -> np.ndarray:
    """The log-mel spectrogram of at most half a minute."""
    padded = np.pad(np.pad(sound, (0, FRAMES * HOP - len(sound))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:FRAMES]
    power = np.abs(np.fft.rfft(frames * signal.get_window("hann", WINDOW))) ** 2
    levels = np.log10(np.maximum(mel_filters() @ power.T, 1e-10))
    return (np.maximum(levels, levels.max() - 8)[None] + 4) / 4


def main(path: str) -> None:
    encoder = onnxjit.compile(FOLDER / "encoder_model.onnx")
    decoder = onnxjit.compile(FOLDER / "decoder_model_merged.onnx").stateful()
    tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json")).compile()
    *task, end = tokenizer.encode(f"{TASK}<|endoftext|>", add_special_tokens=False).ids

    sound = read_sound(path)
    for start in range(0, len(sound), FRAMES * HOP):
        heard, text, unread = encoder(features(sound[start:][: FRAMES * HOP])), [], task
        decoder.reset()
        while unread != [end] and len(task) + len(text) < MOST_TOKENS:
            logits = decoder(input_ids=[unread], encoder_hidden_states=heard)
            # The tokens after the end mark are tasks and times.
            text += (unread := [int(logits[0, -1, : end + 1].argmax())])
        print(tokenizer.decode([token for token in text if token != end]).strip())


if __name__ == "__main__":
    main(*sys.argv[1:])
