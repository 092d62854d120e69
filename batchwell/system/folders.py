"""Folders under a name that anyone could have taken first, as in the temporary folder."""

import os
from pathlib import Path


def own_folder(folder: Path, create: bool) -> Path:
    """Raises unless it is this user's. One that is made here is closed to other users."""
    if create:
        folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user.")
    return folder
