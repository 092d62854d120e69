"""/v1/audio/transcriptions with the real whisper-tiny, and a gateway that has no `--files`."""

import re
import zlib
from functools import partial

import openai
import pytest
from harness import PROBE, gateway_site
from openai.types.audio import TranscriptionVerbose
from sounds import RATE, recording, samples

from client.gateway import audio

CALL = recording("call")
TEXT = "Hello, I would like to change the address on my order."
MODELS = f"""
[models.whisper]
kind = "transcribe"
source = "openai/whisper-tiny"
precision = "fp32"
{PROBE}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with gateway_site(tmp_path_factory.mktemp("audio"), MODELS, "--max-body-bytes=99999") as site:
        yield site


@pytest.fixture(scope="module")
def client(site):
    return openai.OpenAI(base_url=f"{site.http.url}/v1", api_key="none")


@pytest.fixture
def transcribe(client):
    return partial(client.audio.transcriptions.create, file=("call.opus", CALL), model="whisper")


def test_the_api_pages_example_works(site):
    assert ("whisper", "/v1/infer") in site.http.send_examples("whisper")


def test_each_format_has_the_words(transcribe):
    assert transcribe(temperature=0, stream=False).to_dict() == {"text": TEXT}
    assert transcribe(response_format="text", language="en") == f"{TEXT}\n"
    found = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
    (segment,) = TranscriptionVerbose.model_validate(found.to_dict()).segments
    assert (found.text, found.language, segment.text, segment.start) == (TEXT, "english", TEXT, 0)
    assert segment.end == pytest.approx(3.3, abs=0.5)
    assert found.duration == pytest.approx(len(samples(CALL)) / RATE, abs=0.01)
    assert (segment.seek, segment.temperature, len(segment.tokens)) == (0, 0, 13)
    assert segment.compression_ratio == len(TEXT) / len(zlib.compress(TEXT.encode()))
    assert -1 < segment.avg_logprob < 0 < segment.no_speech_prob < 0.5
    srt = transcribe(response_format="srt")
    assert re.fullmatch(rf"1\n00:00:00,000 --> 00:00:03,\d\d\d\n{TEXT}\n\n", srt)


def test_a_cue_has_hours_and_keeps_its_text_as_text():
    segments = [{"start": 59.9996, "end": 3723.04, "text": "a <b>\n\n--> c"}]
    found = audio._reply({"segments": segments}, "vtt").body.decode()
    assert found == "WEBVTT\n\n00:01:00.000 --> 01:02:03.040\na &lt;b&gt; --&gt; c\n\n"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("language", "klingon"),
        ("file", b"not sound"),
        ("model", "probe"),
        ("prompt", "Names: Ada"),
        ("temperature", 0.5),
        ("stream", True),
        ("response_format", "diarized_json"),
        ("timestamp_granularities", ["word"]),
        ("include", ["logprobs"]),
        ("chunking_strategy", {"type": "server_vad"}),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(transcribe, name, value):
    with pytest.raises(openai.BadRequestError) as caught:
        transcribe(**{name: value})
    assert caught.value.param.partition("[")[0] == name


def test_a_recording_is_within_the_limit_on_bodies(transcribe):
    with pytest.raises(openai.APIStatusError, match=r"413.*--max-body-bytes"):
        transcribe(file=bytes(100_000))


def test_without_a_store_its_routes_say_how_to_turn_them_on(client):
    upload = partial(client.files.create, file=bytes(5 * 2**20), purpose="batch")
    for call in (upload, client.files.list, partial(client.batches.cancel, "batch_1")):
        with pytest.raises(openai.NotFoundError, match="serve --files"):
            call()
