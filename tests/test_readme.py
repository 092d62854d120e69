"""The README's snippets and the examples, run as a new user would run them."""

import re
import shutil
import sys
from importlib import resources

from harness import BIN, ROOT
from rows import json_lines

BLOCKS = re.findall(r"```(python|toml)\n(.*?)```", (ROOT / "README.md").read_text(), re.S)


def test_the_snippets_print_what_their_comments_say(site):
    (site.folder / "batchwell.toml").unlink()
    worker, scripts = site.worker(app="tasks"), 0
    for _, code in BLOCKS:
        if named := re.match(r"# (\S+)\n", code):
            site.write(named[1], code)
            worker.terminate()
            worker.wait(60)
            continue
        if worker.poll() is not None:
            worker = site.worker(app="tasks")
        assert site.python(code).splitlines() == re.findall(r"print\(.*\)  # (.*)", code)
        scripts += 1
    assert scripts


def test_the_examples_run(site, brief_timing):
    worker = site.start_worker(BATCHWELL_CONFIG=str(ROOT / "examples/models/batchwell.toml"))
    site.await_ready(worker, timeout=400)  # A first start downloads and times several models.

    def run(name, *arguments):
        done = site.run(sys.executable, ROOT / f"examples/{name}.py", *arguments, timeout=200)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert run("custom") == "[8.0, 10.0]\n"
    assert run("stream", "The house is wonderful.") == "Das Haus ist wunderbar.\n"
    assert "POSITIVE\ngerman: Das Haus" in run("pipeline", "The house is wonderful.")
    site.write("in.csv", "id,text\n007,The house is wonderful.\n")
    run("translate", "in.csv", "out.csv")
    assert '"007","The house is wonderful.","Das Haus ist' in (site.folder / "out.csv").read_text()
    (folder := site.folder / "photos").mkdir()
    shutil.copy(resources.files("sklearn") / "datasets/images/flower.jpg", folder)
    (folder / "torn.jpg").write_bytes((folder / "flower.jpg").read_bytes()[:9000])
    assert "2 images, of which 1 failed" in run("classify_images", folder, "out.jsonl")
    flower, torn = json_lines(site.folder / "out.jsonl")
    assert flower["output_label"] and torn["output_label"] is None


def test_the_demo_finds_a_function_by_its_meaning(site):
    demo = ["make", "-C", ROOT, "--old-file=setup", "demo", f"BIN={BIN}", f"DEMO={site.folder}"]
    done = site.run(*demo, timeout=400)
    assert done.returncode == 0, done.stderr
    assert "0 failed" in done.stdout and "shutil.copytree" in done.stdout


def test_every_link_in_the_docs_leads_to_a_file():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_every_path_in_the_architecture_exists():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w./-]*)`", page)
    assert len(paths) > 50 and [path for path in paths if not (ROOT / path).exists()] == []
