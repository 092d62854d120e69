"""Decoding recordings, refusing damaged ones, cutting windows, and listing folders of them."""

import io
import socket
import tracemalloc
from itertools import pairwise

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import read
from sounds import RATE, encoded, recording, samples

from batchwell import InputError
from batchwell.kinds.audio import windows
from batchwell.kinds.audio.recording import Recording
from batchwell.storage import contents
from batchwell.storage.places import Place

STORY = samples(recording("story"))
SPEECH = STORY[: 5 * RATE]
FORMS = {
    "wav": ("wav", "pcm_s16le"),
    "wav at 96 kHz": ("wav", "pcm_s24le", 96000, "stereo"),
    "telephone wav": ("wav", "pcm_mulaw", 8000),
    "aiff": ("aiff", "pcm_s16be", 22050),
    "flac": ("flac", "flac", 44100, "5.1"),
    "mp3": ("mp3", "libmp3lame", 44100, "stereo"),
    "mp3 at 8 kHz": ("mp3", "libmp3lame", 8000),
    "m4a": ("ipod", "aac", 22050),
    "vorbis": ("ogg", "vorbis", 44100, "stereo"),
    "opus": ("ogg", "libopus", 48000),
    "mp4 with a longer video": ("mp4", "aac", 16000, "mono", 7),
    "webm with a longer video": ("webm", "libopus", 48000, "mono", 7),
}
FILES = {name: encoded(SPEECH, *form) for name, form in FORMS.items()}


def decoded(row):
    return np.concatenate([SPEECH[:0], *Recording(row).blocks(RATE)])


def slowed(sound, rate):
    """A long recording in a small file: a WAV whose header gives a lower rate."""
    return encoded(sound).replace(RATE.to_bytes(4, "little"), rate.to_bytes(4, "little"), 1)


def likeness(sound):
    return np.corrcoef(sound[: len(SPEECH) - 100], SPEECH[:-100])[0, 1]


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_same_sound(name):
    sound = decoded(FILES[name])
    assert len(sound) == pytest.approx(len(SPEECH), abs=RATE / 10)
    assert likeness(sound) > 0.8


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("share", [0.01, 0.5, 0.85])
def test_a_truncated_file_is_refused(name, share):
    with pytest.raises(InputError, match="truncated"):
        decoded(FILES[name][: int(len(FILES[name]) * share)])


@pytest.mark.parametrize("name", [name for name in FORMS if "pcm" not in FORMS[name][1]])
def test_a_file_with_a_hole_is_refused(name):
    data, fifth = FILES[name], len(FILES[name]) // 5
    with pytest.raises(InputError, match="damaged"):
        decoded(data[: 2 * fifth] + bytes(fifth) + data[3 * fifth :])


def test_a_truncated_m4a_is_refused_though_its_index_comes_first():
    whole = encoded(SPEECH, "mp4", "aac", movflags="frag_keyframe+empty_moov")
    assert len(decoded(whole)) >= len(SPEECH)
    with pytest.raises(InputError, match="truncated"):
        decoded(whole[: len(whole) // 2])


def test_files_that_are_odd_but_whole_are_read():
    wav, mp3 = FILES["wav"], FILES["mp3"]
    at = wav.index(b"data") + 4
    piped = [wav[:4] + n + wav[8:at] + n + wav[at + 4 :] for n in (b"\xff" * 4, b"\0\xf0\xff\x7f")]
    for row in [
        *piped,
        {"bytes": wav, "path": "a.wav"},
        mp3 + b"TAG" + bytes(125),
        mp3 + bytes(2000),
        encoded(SPEECH, "mp3", "libmp3lame", write_xing="0"),
        encoded(SPEECH, "webm", "libopus", 48000, live="1"),
    ]:
        assert len(decoded(row)) == pytest.approx(len(SPEECH), abs=RATE / 5)
    assert len(decoded(mp3 + FILES["mp3 at 8 kHz"])) == pytest.approx(2 * len(SPEECH), rel=0.05)
    assert not len(decoded(encoded(SPEECH[:0])))


def test_a_wav_with_more_sound_than_it_says_is_read_to_its_end():
    piped = bytearray(encoded(SPEECH, rf64="always"))
    piped[20:44] = bytes(24)  # Its sizes.
    start = encoded(SPEECH[:RATE])
    unfinished = start + FILES["wav"][len(start) :]
    tagged = FILES["wav"] + b"ID3\3\0\0\0\0\x40\0" + bytes(8192)
    assert [len(decoded(row)) for row in (bytes(piped), unfinished, tagged)] == [len(SPEECH)] * 3


def test_a_cover_between_joined_mp3s_is_not_damage():
    cover = np.random.default_rng(0).bytes(2**17)
    joined = FILES["mp3"] + b"ID3\3\0\0\0\x08\0\0" + cover + FILES["mp3"]
    assert len(decoded(joined)) == pytest.approx(2 * len(SPEECH), rel=0.1)


def test_a_pause_in_a_browsers_recording_is_not_damage():
    with (
        av.open(io.BytesIO(FILES["opus"])) as source,
        av.open(paused := io.BytesIO(), "w", "webm") as file,
    ):
        stream = file.add_stream_from_template(source.streams.audio[0])
        for at, packet in enumerate(each for each in source.demux() if each.size):
            packet.pts = packet.dts = packet.pts + 9 * 48000 * (at > 99)
            packet.stream = stream
            file.mux(packet)
    assert likeness(decoded(paused.getvalue())) > 0.8


def test_the_pauses_that_a_phone_leaves_out_of_an_amr_are_silence():
    speech, comfort_noise, nothing = b"\x3c" + bytes(31), b"\x44" + bytes(5), b"\x7c"
    sound = decoded(b"#!AMR\n" + speech * 50 + comfort_noise + nothing * 49 + speech * 50)
    assert len(sound) == 3 * RATE
    assert not sound[RATE + 100 : 2 * RATE - 100].any()


def test_a_caf_whose_index_comes_last_is_read():
    assert len(decoded(encoded(SPEECH, "caf", "alac"))) == pytest.approx(len(SPEECH), rel=0.05)


@pytest.mark.parametrize(
    ("layout", "gains"),
    [("stereo", [0, 1]), ("stereo", [1, -1]), ("hexadecagonal", np.eye(16)[15])],
)
def test_no_channel_is_lost_or_cancelled(layout, gains):
    assert likeness(decoded(encoded(np.outer(gains, SPEECH), layout=layout))) > 0.99


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("call.wav", "bytes, not str"),
        (b"", "empty"),
        (b"a few words\n" * 99, "not a recording"),
        (encoded(None, "mp4", video_s=1), "no sound"),
        (encoded(SPEECH * np.nan, "wav", "pcm_f32le"), "not finite"),
        (slowed(STORY[: 6 * RATE], 1), "longer than 24 hours"),
    ],
    ids=range(6),
)
def test_a_bad_row_is_told_why(row, cause):
    with pytest.raises(InputError, match=cause):
        decoded(row)


def test_a_playlist_opens_no_file_and_no_connection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp3").write_bytes(FILES["mp3"])
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\n{}\n#EXT-X-ENDLIST\n".format
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"
        for script in ["ffconcat version 1.0\nfile a.mp3\n", playlist("a.mp3"), playlist(url)]:
            with pytest.raises(InputError, match="not a recording"):
                decoded(script.encode())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_long_recording_is_never_decoded_whole():
    data = slowed(STORY, RATE // 10)
    tracemalloc.start()
    cut = windows.cut(Recording(data).blocks(RATE), 30 * RATE)
    seconds = sum(len(window) for _, window in cut) / RATE
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert seconds > 700
    assert peak < 12 * 2**20


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, len(STORY) - 1), st.integers(1, 99), st.integers(20, 30))
def test_windows_hold_every_sample_once_and_are_cut_in_pauses(skipped, blocks, longest_s):
    sound = STORY[skipped:]
    starts, cut = zip(*windows.cut(np.array_split(sound, blocks), longest_s * RATE), strict=True)
    assert np.array_equal(np.concatenate(cut), sound)
    assert [end - start for start, end in pairwise([*starts, len(sound)])] == list(map(len, cut))
    assert max(map(len, cut)) <= longest_s * RATE
    assert all(sound[at - 800 : at + 800].std() < STORY.std() / 50 for at in starts[1:])


def test_hiss_and_hum_are_silence_but_faint_or_noisy_speech_is_not():
    hiss = np.random.default_rng(0).standard_normal(len(SPEECH))
    hum = np.sin(np.arange(len(SPEECH)) / 20)
    assert all(map(windows.is_silent, [SPEECH[:0], SPEECH * 0, hiss / 1000, hiss / 5, hum + hiss]))
    assert not any(map(windows.is_silent, [SPEECH / 1000, SPEECH + hiss / 5, SPEECH + hum]))


@pytest.mark.parametrize(
    ("names", "for_speech", "for_others"),
    [
        ("a.wav a.txt b.MP3 b.txt", "a.wav b.MP3", "a.txt b.txt"),
        ("a.flac cover.jpg", "a.flac", "cover.jpg"),
        ("a.m4a b.mp4 metadata.csv", "a.m4a b.mp4", "x"),
        ("a.heic a.mov b.heic b.mov", "a.mov b.mov", "a.heic b.heic"),
        ("a.wav b.ogg", "a.wav b.ogg", "a.wav b.ogg"),
    ],
)
def test_the_model_decides_between_recordings_and_the_files_beside_them(
    tmp_path, names, for_speech, for_others
):
    for name in names.split():
        (tmp_path / name).write_text("path\nx\n")
    for transcribes, taken in ((True, for_speech), (False, for_others)):
        assert [row["path"] for row in read(tmp_path, transcribes=transcribes)] == taken.split()


def test_one_recording_or_a_pattern_is_an_input(tmp_path):
    (tmp_path / "a.wav").write_bytes(FILES["wav"])
    (tmp_path / "rows.csv").write_text("text\nhello\n")
    assert read(tmp_path / "a.wav") == read(tmp_path / "*.wav") == [{"path": "a.wav"}]
    assert read(tmp_path) == [{"text": "hello"}]


def test_a_recording_may_be_larger_than_another_file(tmp_path):
    for name in ("a.wav", "a.png"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(contents.MAX_BYTES + 1)
    assert len(contents.read(Place.at(str(tmp_path / "a.wav")), None)) > contents.MAX_BYTES
    with pytest.raises(InputError, match="a row may have"):
        contents.read(Place.at(str(tmp_path / "a.png")), None)
