"""Every block of the manual works, and every link leads somewhere. See `manual` for how."""

import os
import re
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest
from harness import ROOT, new_site
from manual import pages
from manual.departures import NOT_RUN, STAND_INS
from manual.pages import PAGES
from manual.reader import PLAIN_UP, Reader
from manual.scenes import CHURN, OTHER_MODELS, SCENES
from manual.servers import PATIENCE_S, start_server

from batchwell.launch import children


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """A plain `batchwell up`, and a second worker with the other models that pages call."""
    with new_site(tmp_path_factory.mktemp("service")) as site:
        (site.folder / "batchwell.toml").unlink()
        site.write("others.toml", OTHER_MODELS)
        site.write("churn.py", CHURN)
        worker = site.start_worker("gpu1", BATCHWELL_CONFIG="others.toml")
        up, site.address = start_server(site, PLAIN_UP)
        site.await_ready(worker, PATIENCE_S)
        yield site
        children.stop([up])


@pytest.mark.parametrize("page", [page for page in PAGES if pages.blocks(page)])
def test_the_page_works_as_it_is_printed(page, site, brief_timing, request):
    with closing(Reader(page, site, request.getfixturevalue)) as reader:
        with contextmanager(SCENES[page])(reader) if page in SCENES else nullcontext():
            reader.follow()
        reader.require_samples()


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("sh", "true\n"),
        ("text", "It has no name.\n"),
        ("", "Nothing printed this.\n"),
        ("console", "$ false\n"),
        ("console", "$ echo 12\n1\n"),
        ("console", "$ batchwell tune --p95-ms 1 --no-such-flag\n"),
        ("console", "$ python -m benchmarks.start --no-such-flag\n"),
        ("console", "$ pip install '.[no-such-extra]'\n"),
        ("python", "print(12)  # 1\n"),
        ("python", "1 / 0\n"),
        ("toml", "lease = 2\n"),
        ("json", "{1}\n"),
    ],
)
def test_a_wrong_or_uncovered_block_fails(language, text, site):
    with (
        mock.patch.object(pages, "blocks", lambda page: [pages.Block(language, text, 1)]),
        closing(Reader("a page", site, None)) as reader,
        pytest.raises((Exception, SystemExit)) as raised,
    ):
        reader.leave_the_service()
        reader.follow()
        reader.require_samples()
    assert not isinstance(raised.value, TypeError | AttributeError | NameError)


def test_every_departure_and_scene_is_used():
    found = [block for page in PAGES for block in pages.blocks(page)]
    lines = [line.removeprefix("$ ") for block in found for line in block.text.splitlines()]
    assert [each for each in STAND_INS if not any(each in line for line in lines)] == []
    assert [each for each in NOT_RUN if not any(re.search(each, line) for line in lines)] == []
    assert [page for page in SCENES if not pages.blocks(page)] == []


def local_links(page):
    """The file and the anchor of each."""
    for link in map(urlsplit, pages.links(page)):
        if not link.scheme:
            path = os.path.normpath(Path(page).parent / unquote(link.path)) if link.path else page
            yield path, unquote(link.fragment)


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page}: {path}#{anchor}"
        for page in PAGES
        for path, anchor in local_links(page)
        if not (ROOT / path).exists() or (anchor and anchor not in pages.anchors(path))
    ]
    assert broken == []


def test_the_start_page_links_to_every_page():
    linked = {path for path, _ in local_links("docs/README.md")}
    assert set(PAGES) - linked <= {"README.md", "docs/README.md"}


def test_every_path_in_the_architecture_exists():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w./-]*)`", page)
    assert len(paths) > 50 and [path for path in paths if not (ROOT / path).exists()] == []
