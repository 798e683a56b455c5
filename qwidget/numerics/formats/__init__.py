"""Block formats, a file for each. `dtypes.DTYPES` lists them."""
