"""The model as a differentiable `torch.nn.Module`. Generation never imports this package."""
