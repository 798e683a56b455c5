"""Models that bring their own quantizers: torch.ao eager and FX, and torchao's PT2E and `QATConfig`.

Neither library is needed to tell. Their modules are known by the names of their base classes.
"""
