"""Every command's settings, each declared once."""
