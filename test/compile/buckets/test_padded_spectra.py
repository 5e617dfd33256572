"""Complex numbers, spectrograms and factorizations whose sizes change, with poisoned padding."""

import pytest
import torch
from padded_calls import assert_all_padded, count, padding_at_once, with_changing_sizes


def compare(function, x, dims):
    def run(function, x):
        result = function(x.requires_grad_())
        return result.detach().cpu(), torch.autograd.grad(result.sin().sum(), x)[0].cpu()

    on_xla = with_changing_sizes(x.to("xla"), lambda _: dims)
    ours = run(torch.compile(function, fullgraph=True), on_xla)
    torch.testing.assert_close(ours, run(function, x), atol=1e-4, rtol=1e-4)


def test_the_frames_of_a_spectrogram_are_padded():
    def function(audio):
        window = torch.hann_window(8, device=audio.device)
        spectra = torch.stft(audio, 8, 3, window=window, return_complex=True)
        turned = spectra * torch.exp(1j * spectra.abs().mean(-1, keepdim=True))
        return torch.fft.irfft(turned, dim=1).sum((0, 2))

    with padding_at_once():
        compare(function, torch.randn(3, 37), (0, 1))
        assert_all_padded()


@pytest.mark.parametrize(
    "function",
    [lambda x: torch.fft.rfft(x, dim=0).abs(), lambda x: torch.linalg.inv(x + 3).sum(0)],
    ids=["a changing length", "matrices"],
)
def test_what_padding_would_change_runs_at_exact_sizes(function):
    with padding_at_once():
        compare(function, torch.randn(5, 2, 2), (0,))
        assert count("TritonExactCalls")
