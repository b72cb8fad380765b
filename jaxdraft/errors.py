"""The errors that a user can mend."""


class UserError(Exception):
    """A mistake in the input or the settings. The message names the place and the mend."""


class BadSample(UserError):
    """One sample is unusable; the others may be fine. The message gives the reason, not the place."""


class Interrupted(KeyboardInterrupt):
    """A signal asked the run to stop, and it has saved its work."""
