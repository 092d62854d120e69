"""The API's page: each model's example works, as a command and through the viewer."""

import json

import pytest
from harness import gateway_site
from playwright.sync_api import expect
from screens import opened

KEY = "it's-a-key"
PREDICTORS = """
import numpy as np
from batchwell import Predictor

class Lengths(Predictor):
    example = "it's five"
    def predict(self, batch):
        return [len(row) for row in batch]

class Bytes(Lengths):
    example = bytes(200_000)  # More than a command's argument may hold.

class Arrays(Predictor):
    example = np.array([[1, 2], [3, 4]], np.float32)
    def predict(self, batch):
        return batch.sum(axis=(1, 2))

class Named(Predictor):
    example = {"a": 2, "b": 3}
    def predict(self, batch):
        return [int(row["a"] * row["b"]) for row in batch]
"""
OUTPUTS = {"arrays": 10, "bytes": 200_000, "lengths": 9, "named": 6}
MODELS = "".join(f'[models.{name}]\npredictor = "own:{name.title()}"\n' for name in OUTPUTS)
MODELS += """
[models.echo]
predictor = "predictors:Echo"
[models.steps]
kind = "pipeline"
steps = ["named", "echo"]
"""
OUTPUTS |= {"echo": "a sentence", "steps": 6}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("docs")).joinpath("own.py").write_text(PREDICTORS)
    with gateway_site(folder, MODELS, "--files=store", BATCHWELL_API_KEY=f"other,{KEY}") as site:
        site.http.headers["authorization"] = f"Bearer {KEY}"
        yield site


@pytest.fixture(scope="module")
def screens(site, browser):
    with opened(browser, f"{site.http.url}/docs", KEY) as screens:
        yield screens


def outputs_of(site, command):
    site.write("command.sh", command)
    return json.loads(site.run("sh", "command.sh").stdout)["outputs"]


def test_each_model_is_listed_with_a_command_that_works(site, screens):
    screens.show("#models", *OUTPUTS)
    screens.show("#viewer", "/v1/infer")
    screens.require_fit()
    expect(screens[0].locator("#models .covered").first).to_have_css("color", "rgba(0, 0, 0, 0)")
    listed = screens[0].locator("#models details").all()
    commands = {each.locator("strong").inner_text(): each.locator("pre") for each in listed}
    found = {name: outputs_of(site, pre.text_content()) for name, pre in commands.items()}
    assert found == {name: [output] for name, output in OUTPUTS.items()}


def test_the_viewer_sends_a_request_with_the_key(site, screens):
    for page in screens:
        route = page.locator(".opblock", has=page.locator('[data-path="/v1/infer"]'))
        route.locator(".opblock-summary-control").click()
        route.locator(".examples-select select").select_option("lengths")
        expect(route.locator("textarea")).to_contain_text("five")
        with page.expect_response("**/v1/infer") as answer:
            route.get_by_role("button", name="Execute").click()
        assert answer.value.json() == {"outputs": [9]}
        assert outputs_of(site, route.locator("pre.curl").inner_text()) == [9]
    screens.require_fit()


def test_the_viewer_uploads_a_file(screens):
    route = screens[0].locator(".opblock-post", has=screens[0].locator('[data-path="/v1/files"]'))
    route.locator(".opblock-summary-control").click()
    file = {"name": "in.jsonl", "mimeType": "text/plain", "buffer": b"four"}
    route.locator("input[type=file]").set_input_files(file)
    with screens[0].expect_response("**/v1/files") as answer:
        route.get_by_role("button", name="Execute").click()
    assert (answer.value.json()["bytes"], answer.value.json()["purpose"]) == (4, "batch")


def test_every_routes_example_works(site):
    sent = site.http.send_examples()
    as_tensors = {name for name, path in sent if path.startswith("/v2")}
    assert as_tensors == OUTPUTS.keys() - {"bytes", "steps"}


def test_only_a_typed_password_is_given_back_and_only_to_our_page(site):
    def key(**options):
        return site.http.get("/pages/docs.json", **options).json()["key"]

    ours = {"x-batchwell-page": "1"}
    assert key(auth=("", "other"), headers=ours) == "other"
    assert key(auth=("", "other")) is key(headers=ours) is None
