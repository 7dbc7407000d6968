"""The precision flags are global, and a prediction on CUDA sets them. They can be set without a GPU."""

import torch
from torch import nn

from warpedit.export.tracing import trace
from warpedit.runtime import exact_float32

CUDA = torch.device("cuda")


def flags():
    return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32


def test_an_export_works_while_cuda_answers():
    before = flags()
    with exact_float32(CUDA):
        trace(nn.Conv2d(3, 2, 1), {"pixels": torch.ones(1, 3, 2, 2)}, ["out"])
        assert flags() == (False, False)
    assert flags() == before


def test_a_prediction_that_ends_during_an_export_does_not_leave_its_flags_set():
    before = flags()
    prediction = exact_float32(CUDA)
    unfinished = [prediction]

    class EndsThePrediction(nn.Module):
        def forward(self, pixels):
            if unfinished:
                unfinished.pop().__exit__(None, None, None)
            return pixels + 1

    prediction.__enter__()
    trace(EndsThePrediction(), {"pixels": torch.ones(2)}, ["out"])
    assert not unfinished
    assert flags() == before == (True, False)
