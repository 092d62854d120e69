"""The containers of sound that are read, by FFmpeg's names, with their usual suffixes."""

# FFmpeg also reads playlists and scripts, which would have it open other files and URLs.
FORMATS = {
    "wav": ".wav .wave .rf64",
    "w64": ".w64",
    "flac": ".flac",
    "mp3": ".mp3 .mp2 .mpga",
    "aac": ".aac",
    "mov": ".m4a .m4b .mp4 .m4v .mov .3gp .3g2",
    "ogg": ".ogg .oga .opus .spx .ogv",
    "matroska": ".webm .weba .mkv .mka",
    "aiff": ".aiff .aif .aifc",
    "au": ".au",
    "caf": ".caf",
    "amr": ".amr .awb",
    "asf": ".wma .wmv .asf",
    "nistsphere": ".sph",
    "avi": ".avi",
    "flv": ".flv",
    "mpeg": ".mpg .mpeg",
    "mpegts": ".m2ts",  # Files named .ts and .mts are more often TypeScript.
}
SUFFIXES = {suffix for listed in FORMATS.values() for suffix in listed.split()}
