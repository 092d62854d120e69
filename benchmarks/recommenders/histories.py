"""A user's events, summed up in the light of a candidate item. Nothing is padded.

Both modules take every row's events end to end, the number in each row, and each row's candidate.
"""

import torch
from torch import Tensor, nn

from benchmarks.recommenders.shapes import ATTENTION_UNITS, STATE_WIDTH


class Attention(nn.Module):
    """As in the Deep Interest Network: a weighted sum, whose weights need not add up to 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weigh = nn.Sequential(
            nn.Linear(3 * width, ATTENTION_UNITS), nn.ReLU(True), nn.Linear(ATTENTION_UNITS, 1)
        )

    def forward(self, events: Tensor, counts: Tensor, candidates: Tensor) -> Tensor:
        owners = torch.repeat_interleave(counts, output_size=len(events))
        beside = candidates.index_select(0, owners)
        weights = self.weigh(torch.cat([events, beside, events * beside], 1))
        return torch.segment_reduce(events * weights, "sum", lengths=counts)


class Evolution(nn.Module):
    """As in the Deep Interest Evolution Network: a GRU, then one whose updates attention scales."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.extract, self.evolve = Gru(width), Gru(STATE_WIDTH)
        self.query = nn.Linear(width, STATE_WIDTH, bias=False)

    def forward(self, events: Tensor, counts: Tensor, candidates: Tensor) -> Tensor:
        # With the longest histories first, the rows still running at any step are the first few.
        longest_first = counts.argsort(descending=True)
        steps = torch.arange(int(counts.max()), device=counts.device)
        is_running = steps[:, None] < counts[longest_first]
        step, rank = is_running.nonzero(as_tuple=True)
        owners, running = longest_first[rank], is_running.sum(1).tolist()
        interests, _ = self.extract(events[(counts.cumsum(0) - counts)[owners] + step], running)
        scores = events.new_full(is_running.shape, -torch.inf)
        scores[step, rank] = (interests * self.query(candidates)[owners]).sum(1)
        _, last = self.evolve(interests, running, scores.softmax(0)[step, rank, None])
        summary = events.new_zeros(len(counts), STATE_WIDTH)
        summary[longest_first[: len(last)]] = last
        return summary


class Gru(nn.Module):
    """torch's own cannot scale its update gate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(width, 3 * STATE_WIDTH)
        self.from_state = nn.Linear(STATE_WIDTH, 3 * STATE_WIDTH)

    def forward(
        self, inputs: Tensor, running: list[int], attention: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each input's state, and each row's last. Step t has the next `running[t]` inputs."""
        given, states = self.from_input(inputs), inputs.new_empty(len(inputs), STATE_WIDTH)
        last = inputs.new_zeros(max(running, default=0), STATE_WIDTH)
        start, gates = 0, 2 * STATE_WIDTH
        for rows in running:
            now, state = slice(start, start + rows), last[:rows]
            carried = self.from_state(state)
            reset, update = (given[now, :gates] + carried[:, :gates]).sigmoid_().chunk(2, 1)
            proposed = torch.addcmul(given[now, gates:], reset, carried[:, gates:]).tanh_()
            states[now] = state.lerp_(
                proposed, update if attention is None else update * attention[now]
            )
            start += rows
        return states, last
