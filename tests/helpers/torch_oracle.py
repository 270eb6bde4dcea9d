"""PyTorch's answers, in float64, for channels-last tensors."""

import torch

from helpers.shapes import conv_shapes, gemm_operands

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def random_tensor(shape, dtype, device="cuda"):
    return torch.randn(shape, device=device).to(DTYPES[dtype])


def torch_conv(problem, x, w):
    f = problem.fields
    edges = [size for pair in zip(f["pad"][::-1], f["pad_end"][::-1], strict=True) for size in pair]
    convolve = getattr(torch.nn.functional, f"conv{len(f['input'])}d")
    padded = torch.nn.functional.pad(x.double().movedim(-1, 1), edges)
    y = convolve(padded, w.double().movedim(-1, 1), None, f["stride"], 0, f["dilation"], f["groups"])
    return y.movedim(1, -1)


def torch_dgrad(problem, dy, w):
    x = torch.zeros(conv_shapes(problem)[0], dtype=torch.float64, device=dy.device, requires_grad=True)
    return torch.autograd.grad(torch_conv(problem, x, w), x, dy.double())[0]


def torch_wgrad(problem, x, dy):
    w = torch.zeros(conv_shapes(problem)[1], dtype=torch.float64, device=dy.device, requires_grad=True)
    return torch.autograd.grad(torch_conv(problem, x, w), w, dy.double())[0]


def torch_gemm(problem, a, b):
    left, right = gemm_operands(problem, a.double(), b.double())
    return (left @ right).mT


TORCH = {"conv_fwd": torch_conv, "conv_dgrad": torch_dgrad, "conv_wgrad": torch_wgrad, "gemm": torch_gemm}


def relative_error(got, wanted):
    """The largest error, over the largest true value. NaN if any element is."""
    return ((got.double() - wanted).abs().max() / wanted.abs().max().clamp(min=1e-30)).item()
