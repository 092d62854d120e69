"""LitServe around sentence-transformers."""

import sys
from typing import Any

from fastapi import Response
from litserve import LitAPI, LitServer

from benchmarks.peers.programs import encoder
from benchmarks.peers.recipe import Recipe

# At 0 an idle process spins on its queue.
_WAIT_S = 0.002


class _Api(LitAPI):
    def setup(self, device: str) -> None:
        self.recipe = Recipe.inherited()
        encoder.load(self.recipe)

    def decode_request(self, request: dict[str, Any]) -> list[str]:
        return request["texts"]


class Tutorial(_Api):
    def predict(self, texts: list[str]) -> Any:
        return {"vectors": encoder.encode(self.recipe, texts).tolist()}


class Best(_Api):
    def predict(self, requests: list[list[str]]) -> list[bytes]:
        return encoder.encode_requests(self.recipe, requests)

    def encode_response(self, vectors: bytes) -> Any:
        return Response(vectors)


def main(host: str, port: str) -> None:
    recipe = Recipe.inherited()
    place = {"accelerator": recipe.device.partition(":")[0], "devices": 1}
    if not recipe.is_best:
        LitServer(Tutorial(api_path="/embed"), **place).run(host, port)
        return
    api = Best(api_path="/embed", max_batch_size=recipe.group, batch_timeout=_WAIT_S)
    server = LitServer(
        api, workers_per_device=recipe.processes, fast_queue=True, timeout=False, **place
    )
    server.run(host, port, num_api_servers=1, log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
