"""One of the gateway's pages, open in Chromium on a desktop and on a phone at once."""

from contextlib import contextmanager

from harness import PATIENCE_S
from playwright.sync_api import expect

_SCREENS = [(1200, "light"), (390, "dark")]
_CUT_OFF = """() => [...document.querySelectorAll("main :not(#viewer *, svg *)")]
    .filter((each) => each.checkVisibility())
    .filter((each) => each.getBoundingClientRect().right > innerWidth
        || each.matches(".card") && each.scrollWidth > each.clientWidth)
    .map((each) => each.outerHTML.slice(0, 80))"""


class Screens(list):
    def show(self, selector, *texts):
        for page in self:
            for text in texts:
                expect(page.locator(selector)).to_contain_text(text)

    def click(self, selector):
        for page in self:
            page.locator(selector).click()

    def require_fit(self):
        for page in self:
            assert page.evaluate(_CUT_OFF) == []
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@contextmanager
def opened(browser, url, key=None):
    """No script may fail, break the content security policy, or ask another host for anything."""
    screens, faults, origin = Screens(), [], "/".join(url.split("/")[:3])
    credentials = key and {"username": "", "password": key}
    for width, colours in _SCREENS:
        size = {"width": width, "height": 844}
        page = browser.new_page(viewport=size, color_scheme=colours, http_credentials=credentials)
        page.set_default_timeout(PATIENCE_S * 1000)
        page.on("request", lambda asked: asked.url.startswith(origin) or faults.append(asked))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said))
        page.on("dialog", lambda it: it.accept() if it.type == "confirm" else faults.append(it))
        page.goto(url)
        screens.append(page)
    try:
        yield screens
    finally:
        for page in screens:
            page.close()
    assert faults == []
