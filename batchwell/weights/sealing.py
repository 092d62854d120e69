"""Encrypted models: one file, which is opened into memory and never onto a disk.

    "BWSEALED" | version: u16 | salt: 16 bytes | key check: 16 bytes | segments

scrypt makes the AES-256-GCM key and the key check from the secret and the salt. Each segment seals
1 MiB of a tar stream, with the header as associated data. Its nonce is its number and whether it is
the last, so that segments cannot be moved or dropped.
"""

import hashlib
import hmac
import io
import os
import resource
import shutil
import struct
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from batchwell.config import environment
from batchwell.data import formats
from batchwell.errors import ConfigError, ModelLoadError
from batchwell.system.folders import own_folder

MAGIC = b"BWSEALED"
VERSION = 1

_HEADER = struct.Struct("<8sH16s16s")
_SEGMENT_BYTES, _TAG_BYTES = 2**20, 16
_SHORTEST_KEY = 16


def key() -> bytes:
    secret, path = environment.variable("MODEL_KEY"), environment.variable("MODEL_KEY_FILE")
    if bool(secret) == bool(path):
        raise ConfigError(
            "Set one of BATCHWELL_MODEL_KEY and BATCHWELL_MODEL_KEY_FILE. "
            "`openssl rand -base64 32` makes a new key."
        )
    try:
        found = (Path(path).read_bytes() if path else os.fsencode(secret or "")).strip()
    except OSError as error:
        # Not its name, in case the key itself was put in this variable.
        raise ConfigError(f"Cannot read BATCHWELL_MODEL_KEY_FILE: {error.strerror}.") from None
    if len(found) < _SHORTEST_KEY:
        raise ConfigError(f"A model's key must have at least {_SHORTEST_KEY} characters.")
    return found


def is_sealed(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".sealed" or file.read(len(MAGIC)) == MAGIC


def seal(root: Path, files: Iterable[Path], output: BinaryIO, secret: bytes) -> None:
    """`root` is the model's folder, or its only file."""
    salt = os.urandom(16)
    cipher, check = _derive(secret, salt)
    output.write(header := _HEADER.pack(MAGIC, VERSION, salt, check))
    sealer: Any = _Sealer(output, cipher, header)
    with tarfile.open(fileobj=sealer, mode="w|", dereference=True) as archive:
        for file in files:
            archive.add(
                file, str(Path(root.name if root.is_file() else "model", file.relative_to(root)))
            )
    sealer.finish()


def unseal(path: Path, secret: bytes) -> Path:
    """The model's folder or file. On disk are only links to anonymous memory of this process."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would hold the weights.
    links = Path(tempfile.mkdtemp(dir=own_folder(links_folder(os.getpid()), create=True)))
    with path.open("rb") as file:
        opener: Any = _Opener(_segments(file, secret, path))
        with tarfile.open(fileobj=opener, mode="r|") as archive:
            for member in archive:
                link, content = links / member.name, archive.extractfile(member)
                if content is None or not link.resolve().is_relative_to(links.resolve()):
                    raise ModelLoadError(f"{path} holds something other than a model's files.")
                memory = os.memfd_create("model")
                with open(memory, "wb", closefd=False) as copy:
                    shutil.copyfileobj(content, copy, _SEGMENT_BYTES)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(f"/proc/{os.getpid()}/fd/{memory}")
        opener.read()  # The archive's end is checked too.
    return next(links.iterdir())


def links_folder(pid: int) -> Path:
    """Where a process keeps the links to its unsealed files. Its parent removes the folder."""
    return Path(tempfile.gettempdir(), f"batchwell-{os.getuid()}-links-{pid}")


def _derive(secret: bytes, salt: bytes) -> tuple[Any, bytes]:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    derived = hashlib.scrypt(secret, salt=salt, n=2**15, r=8, p=1, maxmem=2**26, dklen=48)
    return AESGCM(derived[:32]), derived[32:]


def _nonce(number: int, is_last: bool) -> bytes:
    return number.to_bytes(11) + bytes([is_last])


def _segments(file: BinaryIO, secret: bytes, path: Path) -> Iterator[bytes]:
    from cryptography.exceptions import InvalidTag

    altered = ModelLoadError(f"{path} has been altered or cut short since it was sealed.")
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(MAGIC):
        raise altered
    _, version, salt, check = _HEADER.unpack(header)
    formats.require_version(version, VERSION, "sealed model")
    cipher, expected = _derive(secret, salt)
    if not hmac.compare_digest(check, expected):
        raise ModelLoadError(f"The key is wrong for {path}, or its header has been altered.")
    for number in count():
        segment = file.read(_SEGMENT_BYTES + _TAG_BYTES)
        is_last = len(segment) < _SEGMENT_BYTES + _TAG_BYTES
        try:
            yield cipher.decrypt(_nonce(number, is_last), segment, header)
        except InvalidTag:
            raise altered from None
        if is_last:
            return


class _Sealer:
    def __init__(self, output: BinaryIO, cipher: Any, header: bytes) -> None:
        self._output, self._cipher, self._header = output, cipher, header
        self._held, self._numbers = bytearray(), count()

    def write(self, data: bytes) -> None:
        self._held += data
        while len(self._held) >= _SEGMENT_BYTES:
            self._seal(is_last=False)

    def finish(self) -> None:
        """The last segment is short, if need be empty."""
        self._seal(is_last=True)

    def _seal(self, is_last: bool) -> None:
        nonce, segment = _nonce(next(self._numbers), is_last), bytes(self._held[:_SEGMENT_BYTES])
        self._output.write(self._cipher.encrypt(nonce, segment, self._header))
        del self._held[:_SEGMENT_BYTES]


class _Opener(io.RawIOBase):
    def __init__(self, segments: Iterator[bytes]) -> None:
        self._segments, self._segment = segments, io.BytesIO()

    def readinto(self, buffer: Any) -> int:
        while not (size := self._segment.readinto(buffer)):
            if (segment := next(self._segments, None)) is None:
                break
            self._segment = io.BytesIO(segment)
        return size
