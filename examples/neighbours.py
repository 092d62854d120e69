"""Reads the embedded docstrings, and prints the functions nearest in meaning to a few others."""

import sys
import textwrap

import numpy as np
import pyarrow.parquet as pq

ASKED = ["shutil.rmtree", "filecmp.cmp", "random.choice"]


def main() -> None:
    table = pq.read_table(sys.argv[1])
    names, texts = table["name"].to_pylist(), table["text"].to_pylist()
    vectors = np.stack(table["output"].to_numpy())
    for name in ASKED:
        scores = vectors @ vectors[names.index(name)]
        print()
        for row in np.argsort(-scores)[:4]:
            print(textwrap.shorten(f"{scores[row]:.2f} {names[row]}: {texts[row]}", 100))


if __name__ == "__main__":
    main()
