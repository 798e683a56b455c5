"""Where the float model's own output is NaN, no cell blames a site for it."""

import torch
from torch import nn

import qwidget


class HalfBroken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.first(x)
        return {"broken": (-1 - self.second(hidden).abs()).sqrt(), "sound": hidden}


def test_rows_are_read_at_the_sound_output_and_say_nan_at_the_other(show, tmp_path):
    torch.manual_seed(0)
    analysis = qwidget.analyze(HalfBroken(), torch.randn(16, 8))
    screen = show(analysis, background=False)
    row = screen.table().loc["first", "weight"]
    assert (row.output, row.current_state) == ("sound", "MEASURED")
    assert 30 < row.current < 60
    assert "FAILED" not in set(screen.table().current_state)
    analysis.save(tmp_path / "saved.qwidget")
    for each in (analysis, qwidget.load(tmp_path / "saved.qwidget")):
        screen = show(each, background=False, output_names="broken")
        screen.dashboard.selected = ("first", "weight")
        assert set(screen.table().current_state) == {"UNDEFINED"}
        assert "fails" not in " ".join(map(screen.text, ("qw-facts", "qw-each-dtype", "qw-worst", "qw-cause")))
