"""What relative attention needs to know of a batch, worked out once for all layers.

R = rows, Q = queries in a row, K = keys in a row, P = distinct distances, H = width.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from training.layers.positions import sinusoids
from training.layers.visibility import Grid, Visibility, additive


@dataclass(frozen=True)
class Queries:
    """One stream's queries, and how each stands to each key. Tensors broadcast to [R, 1, Q, K]."""

    grid: Grid
    distance: Tensor  # a row of `Distances.table`
    other_segment: Tensor | None
    mask: Tensor  # additive
    sees_any: Tensor | None = None  # [R, Q, 1, 1]


class Distances:
    def __init__(self, visibility: Visibility, width: int, farthest: int, segments: bool) -> None:
        """Distances beyond `farthest`, which training never saw, count as that."""
        self._visibility, batch = visibility, visibility.batch
        longest = visibility.grid.shape[1]
        highest = min(farthest, visibility.past + longest - 1)
        lowest = 0 if visibility.causal else -min(farthest, longest - 1) if batch.directions is None else -highest
        self.table = sinusoids(torch.arange(lowest, highest + 1, device=batch.input_ids.device), width)  # [P, H]
        behind = -visibility.ahead[None]
        if batch.directions is not None:
            behind = behind * batch.directions[:, None, None]
        self._distance = behind.clamp(lowest, highest) - lowest
        # The memory counts as segment 0.
        self._segments = F.pad(visibility.grid.pad(batch.segment_ids), (visibility.past, 0)) if segments else None
        self._content: dict[int | None, Queries] = {}
        self._targets: Queries | None = None

    def of_content(self, reach: int | None) -> Queries:
        if reach not in self._content:
            visibility = self._visibility
            self._content[reach] = Queries(
                visibility.grid,
                self._distance[:, None],
                self._differs_from(visibility.grid.pad(visibility.batch.segment_ids)),
                additive(visibility.visible(reach), torch.float32),
            )
        return self._content[reach]

    def of_targets(self) -> Queries:
        """The query stream: each target sees what lies strictly below its level, and so not itself."""
        if self._targets is None:
            visibility, batch = self._visibility, self._visibility.batch
            assert batch.levels is not None
            grid, targets = Grid.of_targets(batch), batch.target_indices
            is_token = visibility.grid.pad(torch.ones_like(batch.levels, dtype=torch.bool))
            below = visibility.grid.pad(batch.levels)[:, None, :] < grid.pad(batch.levels[targets])[:, :, None]
            visible = F.pad(below & is_token[:, None, :], (visibility.past, 0), value=True)
            sees_any = visible.any(-1, keepdim=True)
            places = grid.pad(batch.positions[targets])[:, :, None]
            self._targets = Queries(
                grid,
                self._distance.expand(grid.shape[0], -1, -1).take_along_dim(places, 1)[:, None],
                self._differs_from(grid.pad(batch.segment_ids[targets])),
                # A softmax over nothing is undefined. Such a query sees all, and its result is then zeroed.
                additive(visible | ~sees_any, torch.float32),
                sees_any[..., None],
            )
        return self._targets

    def _differs_from(self, query_segments: Tensor) -> Tensor | None:
        if self._segments is None:
            return None
        return (query_segments[:, None, :, None] != self._segments[:, None, None, :]).float()
