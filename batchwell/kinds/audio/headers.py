"""What a file says of its own size, where FFmpeg goes by the bytes that it finds."""

import re

# A program that writes a WAV to a pipe cannot know its size, and states about this or more.
_UNKNOWN_BYTES = 0x7F000000
# Writers differ on which headers a WAV's size counts, and a tag may follow an Ogg's last page.
_SLACK_BYTES = 128
_WAV_SIZES = {b"RIFF": slice(4, 8), b"RF64": slice(20, 28), b"riff": slice(16, 24)}
_OGG_HEADER_BYTES = 27
# A first frame with no sound, its flags, and the number of frames after it.
_XING = re.compile(rb"\xff.{3,5}\0{7,32}(?:Xing|Info)\0\0\0[\1\3\5\7\x09\x0b\x0d\x0f](.{4})", re.S)
_LONGEST_MP3_FRAME = 1441
_ID3 = re.compile(rb"ID3[\2-\4]\0.([\0-\x7f]{4})", re.S)


def breaks_off(data: bytes) -> bool:
    """Whether a WAV is shorter than it says, or an Ogg does not end with a whole page."""
    if size := _WAV_SIZES.get(data[:4]):
        return len(data) + _SLACK_BYTES < int.from_bytes(data[size], "little") < _UNKNOWN_BYTES
    if not data.startswith(b"OggS"):
        return False
    # The flag for a last page is of no use, as many recorders leave it out.
    table = data.rfind(b"OggS") + _OGG_HEADER_BYTES
    body = table + sum(data[table - 1 : table])
    return not 0 <= len(data) - body - sum(data[table:body]) <= _SLACK_BYTES


def runs_on(data: bytes) -> bool:
    """Whether a WAV has more sound than it says, as its writer never came back to the header."""
    if not (size := _WAV_SIZES.get(data[:4])):
        return False
    end = int.from_bytes(data[size], "little") + 8
    return end + _SLACK_BYTES < len(data) and not _ID3.search(data, end, end + _SLACK_BYTES)


def is_in_tag(data: bytes, start: int, end: int) -> bool:
    """Whether these bytes of an MP3 overlap an ID3 tag, whose picture may look like frames."""
    if not (tag := _ID3.match(data, max(data.rfind(b"ID3", 0, end), 0))):
        return False
    size = sum(byte << 7 * at for at, byte in enumerate(tag[1][::-1]))
    return start < tag.end() + size + _LONGEST_MP3_FRAME  # A false frame may reach past its end.


def mp3_seconds(data: bytes, first_frame: int, rate: int) -> float:
    """From the header that most encoders write before the first frame of sound, or else 0."""
    found = _XING.search(data, max(first_frame - _LONGEST_MP3_FRAME, 0), first_frame)
    return int.from_bytes(found[1]) * (1152 if rate >= 32000 else 576) / rate if found else 0
