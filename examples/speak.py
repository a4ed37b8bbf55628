"""Speech synthesis with a Piper voice, to speech.wav.

The voice reads phonemes. For other text, pass what `espeak-ng -q --ipa -v en-us TEXT` prints.
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import onnxjit

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# "The first sentence takes a while, but every later one is quick."
PHONEMES = "ðə fˈɜːst sˈɛntəns tˈeɪks ɐ wˈaɪl, bˌʌt ˈɛvɹi lˈeɪɾɚ wˈʌn ɪz kwˈɪk."  # noqa: RUF001


def main(phonemes: str = PHONEMES) -> None:
    model = onnxjit.compile(hf_hub_download(REPOSITORY, VOICE))
    voice = json.loads(Path(hf_hub_download(REPOSITORY, f"{VOICE}.json")).read_bytes())

    # The voice expects marks for the start, for the end, and between the sounds.
    marked = "_".join(f"^{' '.join(phonemes.split())}$")
    ids = [number for sound in marked for number in voice["phoneme_id_map"][sound]]
    scales = [voice["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    sound, rate = model([ids], [len(ids)], scales).ravel(), voice["audio"]["sample_rate"]

    with wave.open("speech.wav", "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((sound / np.abs(sound).max() * 30000).astype(np.int16).tobytes())
    print(f"wrote {len(sound) / rate:.1f} seconds to speech.wav")


if __name__ == "__main__":
    main(*sys.argv[1:])
