"""Writes the files beside it. Run it with a Python that has PyTorch."""

from pathlib import Path

import torch

here = Path(__file__).parent
grid = torch.arange(24.0).reshape(4, 6)
views = {
    "whole": grid,
    "again": grid,
    "transposed": grid.T,
    "sliced": grid[1:4:2, 2:5],
    "expanded": grid[1].expand(3, 6),
    "scalar": grid[2, 3],
    "empty": grid[:0],
    "parameter": torch.nn.Parameter(grid[3]),
    "plain": [1, -(2**40), 2.5, "é", None, True, (1, 2, 3, 4), {7: 8}, grid.shape],
}
torch.save(views, here / "views.pt")
torch.save(views, here / "views-protocol-4.pt", pickle_protocol=4)
names = "bool uint8 int8 int16 uint16 int32 int64 float8_e4m3fn float16 bfloat16 float32 float64"
torch.save({name: torch.arange(4).to(getattr(torch, name)) for name in names.split()}, here / "dtypes.pt")
layer = torch.nn.Sequential(torch.nn.Linear(6, 4, bias=False))
layer[0].weight.data = grid
torch.save(layer.state_dict(), here / "state-dict.bin")
torch.save(layer, here / "module.pt")
torch.save(grid, here / "legacy.pt", _use_new_zipfile_serialization=False)
torch.save({9: 5, 5: 2, 3: 2, 7: 1}, here / "token_freq.pt")
t2d = torch.isin(torch.arange(12), torch.tensor([0, 5, 9]))
torch.save({"d2t": torch.tensor([0, 4, 7]), "t2d": t2d}, here / "vocab_mapping.pt")
# A sample in the older form of speculators 0.3, cut out of a padded batch.
states = torch.arange(2 * 5 * 8.0).reshape(2, 5, 8).bfloat16()[1, :4]
sample = {"input_ids": torch.tensor([3, 1, 4, 1]), "loss_mask": torch.tensor([0.0, 0, 1, 1])}
torch.save({**sample, "hidden_state": states[:, :6], "target": states[:, 6:]}, here / "older-form.pt")
