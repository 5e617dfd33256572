"""Fourier transforms and spectrograms, against the CPU's results."""

import copy

import pytest
import torch
import torch_xla
from against_cpu import check, random, trips
from torch import fft, nn
from torch_xla.debug import metrics

pytestmark = pytest.mark.usefixtures("clean_graph", "full_precision")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_transforms(dtype):
    def function(x, z):
        return (
            fft.rfft(x, 9, 1, "ortho"),
            fft.fft(x),
            fft.ihfft2(x),
            fft.rfftn(x),
            fft.ifftn(z, norm="forward"),
            fft.fft2(z, (3, 1), (2, 0)),
            # These spectra are those of no real signal.
            *(fft.irfft(z, length) for length in (1, 2, 7, 8)),
            fft.hfftn(z, dim=(3, 0, 1)),
        )

    x, z = random(2, 3, 4, 6, dtype=dtype), random(2, 3, 4, 5, dtype=dtype.to_complex())
    check(function, x.requires_grad_(), z.requires_grad_())


def test_overlapping_frames():
    def function(x):
        return [x.unfold(1, *cut) for cut in ((4, 1), (9, 2), (2, 5), (3, 3), (11, 40), (0, 2))]

    check(function, random(2, 11, 3).requires_grad_())


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_spectrogram_and_back(is_compiled, fresh_compiler):
    def function(x, window):
        spectrum = torch.stft(x, 16, 4, 12, window, normalized=True, return_complex=True)
        changed = torch.polar(spectrum.abs() ** 0.7, spectrum.angle().cos())
        return spectrum, torch.istft(changed, 16, 4, 12, window, length=50)

    compiled = torch.compile(function, fullgraph=True) if is_compiled else None
    check(function, random(2, 50).requires_grad_(), torch.hann_window(12), on_xla=compiled)


@pytest.mark.filterwarnings("ignore:A window was not", "ignore:The length of signal")
def test_inverse_spectrograms_of_odd_sizes_and_other_lengths():
    def function(z):
        return (
            torch.istft(z, 9, 2, length=30),
            torch.istft(z[0], 5, 5, center=False, onesided=False),
            torch.istft(z, 5, 2, 4, normalized=True, return_complex=True),
        )

    check(function, random(2, 5, 6, dtype=torch.complex64).requires_grad_())


def test_windows_that_leave_gaps_raise():
    z, window = random(5, 6, dtype=torch.complex64).to("xla"), torch.hann_window(8).to("xla")
    with pytest.raises(RuntimeError, match="istft: the windows overlap and add to 0"):
        torch.istft(z, 8, 8, window=window).cpu()


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(32))
        self.register_buffer("filters", torch.rand(8, 17))
        self.emphasis = nn.Conv1d(1, 1, 3)
        self.layers = nn.Sequential(nn.Conv1d(8, 8, 3), nn.GELU(), nn.Conv1d(8, 4, 3, stride=2))

    def forward(self, audio):
        audio = self.emphasis(audio[:, None])[:, 0]
        spectrum = torch.stft(audio, 32, 8, window=self.window, return_complex=True)
        mels = (self.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return self.layers(mels).mean(-1)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_speech_model_trains_on_the_device(is_compiled, fresh_compiler):
    def train(model, device):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(3):
            loss = nn.functional.cross_entropy(model(audio.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return [*losses, *model.parameters()]

    def reads():
        return trips(), (metrics.metric_data("TransferFromDeviceTime") or [0])[0]

    model, audio, labels = Speech(), random(4, 200), torch.arange(4)
    on_xla, before = copy.deepcopy(model).to("xla"), reads()
    ours = train(torch.compile(on_xla, fullgraph=True) if is_compiled else on_xla, "xla")
    torch_xla.sync()
    assert reads() == before
    torch.testing.assert_close(ours, train(model, "cpu"), check_device=False, atol=1e-4, rtol=1e-4)
