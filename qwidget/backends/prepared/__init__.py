"""Models that bring their own quantizers: torch.ao eager and FX, and torchao PT2E.

Neither library is imported. Their modules are known by the names of their base classes.
"""
