"""One network for all seven shapes: embeddings and dense features, joined, then dense layers."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from benchmarks.recommenders.histories import Attention, Evolution
from benchmarks.recommenders.shapes import CANDIDATE, Shape


class Network(nn.Module):
    def __init__(self, shape: Shape, seed: int) -> None:
        super().__init__()
        self._shape = shape
        self.tables = nn.Parameter(torch.empty(sum(shape.tables), shape.width))
        self.bottom = _layers(shape.dense, *shape.bottom)
        self.top = _layers(shape.joined_width, *shape.top)
        widths = (shape.top[-1], *shape.tower)
        self.towers = nn.ModuleList(
            _layers(*widths).append(nn.Linear(widths[-1], 1)) for _ in range(shape.tasks)
        )
        if shape.history:
            self.history = {"attention": Attention, "gru": Evolution}[shape.history](shape.width)
        self.requires_grad_(False)
        self._fill(torch.Generator().manual_seed(seed))

    def _fill(self, random: torch.Generator) -> None:
        """At scales that keep the probabilities apart from each other, and from 0 and 1."""
        for name, weights in self.named_parameters():
            bound = (4 / weights.shape[1]) ** 0.5 if name.endswith("weight") else 0.1
            if weights is self.tables:
                is_sequence = self._shape.history == "gru"
                bound = 1.0 if is_sequence else max(self._shape.lookups) ** -0.5
            weights.uniform_(-bound, bound, generator=random)

    def forward(self, dense: Tensor, lengths: Tensor, places: Tensor) -> Tensor:
        """A probability for each row, or for each row and task if there are several."""
        if self._shape.history:
            sparse = self._with_history(lengths, places)
        else:
            sparse = self._sums(lengths.flatten(), places).view(len(lengths), -1)
        shared = self.top(torch.cat([self.bottom(dense), sparse], 1))
        return torch.cat([tower(shared) for tower in self.towers], 1).sigmoid_().squeeze(1)

    def _sums(self, sizes: Tensor, places: Tensor) -> Tensor:
        starts = (sizes.cumsum(0) - sizes).to(places.dtype)
        return embedding_bag(places, self.tables, starts, mode="sum")

    def _with_history(self, lengths: Tensor, places: Tensor) -> Tensor:
        # The history's table is the last, so its ids are told by their size.
        is_past = places >= len(self.tables) - self._shape.tables[-1]
        bags = self._sums(lengths[:, :-1].flatten(), places[~is_past])
        bags = bags.view(len(lengths), -1, self._shape.width)
        each = self._shape.ids_per_event
        events = embedding_bag(places[is_past].view(-1, each), self.tables, mode="sum")
        summary = self.history(events, lengths[:, -1] // each, bags[:, CANDIDATE])
        return torch.cat([bags.flatten(1), summary], 1)


def _layers(*widths: int) -> nn.Sequential:
    pairs = ((nn.Linear(*pair), nn.ReLU(inplace=True)) for pair in pairwise(widths))
    return nn.Sequential(*(module for pair in pairs for module in pair))
