"""Weights and inputs that dtlua and PyTorch compute alike. dtlua_noise.lua is its twin."""

import math

import torch


def noise(shape, phase):
    """float64 values from -1 to 1."""
    return (torch.arange(math.prod(shape), dtype=torch.float64) ** 2 + phase).sin().reshape(shape)
