"""Prints the docstrings of Python's standard library as CSV: a data set that everyone has."""

import ast
import csv
import sys
import sysconfig
from pathlib import Path


def main() -> None:
    rows = csv.writer(sys.stdout)
    rows.writerow(["name", "text"])
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node.name.startswith("_"):
                continue
            if text := ast.get_docstring(node):
                rows.writerow([f"{path.stem}.{node.name}", " ".join(text.split("\n\n")[0].split())])


if __name__ == "__main__":
    main()
