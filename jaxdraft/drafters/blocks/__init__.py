"""Block drafters, which draft several tokens in one pass: DFlash, and DSpark with its two heads."""
