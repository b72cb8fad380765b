"""Block drafters, which draft several tokens in one pass: DFlash, and its extensions DSpark and DFlash2."""
