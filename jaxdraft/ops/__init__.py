"""Pure array functions: attention, rotary positions, losses."""
