"""The target, the EAGLE-3 drafter and the layers that they share."""
