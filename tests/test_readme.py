"""The README's snippets and the examples, run as a new user would run them."""

import re

from harness import BIN, ROOT

BLOCKS = re.findall(r"```(python|toml)\n(.*?)```", (ROOT / "README.md").read_text(), re.S)


def test_the_snippets_print_what_their_comments_say(site):
    (site.folder / "batchwell.toml").unlink()
    worker, scripts = site.worker(), 0
    for _, code in BLOCKS:
        if named := re.match(r"# (\S+)\n", code):
            site.write(named[1], code)
            worker.terminate()
            worker.wait(60)
            continue
        if worker.poll() is not None:
            worker = site.worker()
        assert site.python(code).splitlines() == re.findall(r"print\(.*\)  # (.*)", code)
        scripts += 1
    assert scripts >= 2


def test_the_example_config_serves_its_models(site):
    site.worker(BATCHWELL_CONFIG=str(ROOT / "examples/models/batchwell.toml"))
    assert site.client.infer(["four"], "lengths", timeout=60) == [8.0]


def test_the_demo_finds_a_function_by_its_meaning(site):
    demo = ["make", "-C", ROOT, "--old-file=setup", "demo", f"BIN={BIN}", f"DEMO={site.folder}"]
    done = site.run(*demo, timeout=400)
    assert done.returncode == 0, done.stderr
    assert "0 failed" in done.stdout and "shutil.copytree" in done.stdout


def test_every_link_in_the_docs_leads_to_a_file():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
