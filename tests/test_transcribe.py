"""kind = "transcribe" with the real whisper-tiny, against transformers and the words as spoken."""

import difflib
from functools import partial
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from loaded import Loaded
from sounds import FOLDER, RATE, encoded, recording, samples, words

from batchwell import InputError, ModelLoadError
from batchwell.kinds.accel import linears
from batchwell.kinds.audio.runtimes import Lean, Stock
from batchwell.kinds.audio.whisper import Decoded, Whisper
from batchwell.system import progress

SOURCE = "openai/whisper-tiny"
CALL, SPANISH, STORY = map(recording, ["call", "spanish", "story"])
CALL_TEXT = "Hello, I would like to change the address on my order."


@pytest.fixture(scope="module")
def model():
    return Loaded("transcribe", SOURCE, precision="fp32", max_batch_tokens=4 * 1500)


@pytest.fixture(scope="module")
def reference():
    made = transformers.pipeline("automatic-speech-recognition", SOURCE, dtype="float32")
    return partial(made, generate_kwargs={"num_beams": 1, "language": "es"})


def test_texts_agree_with_transformers(model, reference):
    assert model.model.choice.runtime == "onednn"
    assert model([SPANISH]) == [reference(samples(SPANISH))["text"].strip()]


def test_segments_agree_with_transformers_and_each_row_has_its_own_language(model, reference):
    english, spanish = model([CALL, SPANISH], segments=True)
    assert (english["language"], english["text"], spanish["language"]) == ("en", CALL_TEXT, "es")
    chunks = reference(samples(SPANISH), return_timestamps=True)["chunks"]
    assert [tuple(each.values()) for each in spanish["segments"]] == [
        (*each["timestamp"], each["text"].strip()) for each in chunks
    ]


def test_a_long_recording_loses_and_doubles_no_word(model):
    reports = mock.Mock()
    late = encoded(np.r_[np.zeros(40 * RATE), samples(STORY)[: round(45.5 * RATE)]])
    reset = progress.listener.set(reports)
    (found,) = model([late], verbose=True)
    progress.listener.reset(reset)
    sentences = (FOLDER / "story.txt").read_text().splitlines()[:8]
    spoken, heard = words(" ".join(sentences)), words(found["text"])
    assert abs(len(heard) - len(spoken)) <= 1
    assert difflib.SequenceMatcher(None, spoken, heard, autojunk=False).ratio() > 0.93
    times = [each[end] for each in found["segments"] for end in ("start", "end")]
    assert all(before <= after for before, after in pairwise(times))
    assert times[-1] == pytest.approx(40 + 45.3, abs=1)
    assert found["segments"][1]["start"] > 40
    assert found["duration"] == pytest.approx(85.5, abs=0.01)
    assert all(0 <= each["start"] - each["seek"] / 100 <= 30 for each in found["segments"])
    assert reports.call_count > len(heard) / 4


def test_words_that_whisper_leaves_to_the_next_window_are_kept(model):
    """The last sentence is cut short, so Whisper stops before it."""
    (found,) = model([encoded(samples(STORY)[: 30 * RATE])], segments=True)
    assert "written by a sailor" in found["text"]


def test_a_window_that_runs_out_of_room_is_halved_and_a_loop_is_cut(model):
    def decode(self, steps, languages, most_tokens, is_timed):
        loop = self._tokenizer.encode(" so" + " and on" * 20, add_special_tokens=False)
        return [Decoded(loop, 0.0, has_ended=False) for _ in languages]

    with mock.patch.object(Whisper, "decode", decode):
        assert model([encoded(samples(STORY)[: 10 * RATE])]) == ["so and on so and on"]


def test_no_words_are_invented(model):
    hiss, seconds = np.random.default_rng(0).standard_normal(9 * RATE), np.arange(9 * RATE) / RATE
    ringing = np.sin(2764 * seconds) * (seconds % 3 < 1) / 3
    rows = [encoded(each) for each in (hiss[:0], hiss[:9], hiss * 0, hiss / 10, ringing)]
    assert model(rows) == [""] * len(rows)
    assert model(rows[:1], segments=True) == [{"text": "", "language": None, "segments": []}]


def test_a_language_is_given_by_its_name_or_code_and_checked(model):
    (found,) = model([encoded(samples(SPANISH)[: 3 * RATE])], language="English", segments=True)
    assert found["language"] == "en"
    assert "pregunta" not in found["text"]
    model.model.check({"language": "de"})
    with pytest.raises(InputError, match=r"no language 'germna'.*german"):
        model.model.check({"language": "germna"})


def test_an_english_model_is_told_no_language_and_takes_no_other():
    english = mock.Mock(
        config=transformers.WhisperConfig(vocab_size=51864),
        generation_config=transformers.GenerationConfig(),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCE)
    whisper = Whisper(english, tokenizer)
    assert (
        tokenizer.decode(whisper._prompt(whisper.language("English"), False)) == "<|notimestamps|>"
    )
    with pytest.raises(InputError, match="only English"):
        whisper.language("fr")


@pytest.mark.parametrize("linear", [linears.Dense, linears.onednn])
@torch.inference_mode()
def test_the_lean_runtime_follows_the_stock_one_as_windows_leave(linear):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.WhisperConfig(**sizes, max_source_positions=10, init_std=0.3)
    tiny = transformers.WhisperForConditionalGeneration(config).eval()
    for weights in tiny.parameters():
        weights.add_(torch.randn_like(weights) / 10)  # Biases begin as zeros.
    features, found = torch.randn(3, 80, 20), []
    for steps in (Stock(tiny, features), Lean(tiny, linear)(features)):
        steps.feed(torch.tensor([1, 2, 3]))
        steps.keep(torch.tensor([0, 2]))
        steps.feed(torch.tensor([4, 5]))
        found.append(steps.logits())
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


def test_another_architecture_is_refused(tmp_path):
    transformers.Wav2Vec2Config().save_pretrained(tmp_path)
    with pytest.raises(ModelLoadError, match=r"wav2vec2.*cannot run"):
        Loaded("transcribe", tmp_path)
