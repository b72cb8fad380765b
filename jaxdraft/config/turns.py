"""Settings of a job whose features do not fit on the disk at once, or whose server shares its cards."""

from dataclasses import dataclass

from jaxdraft.config.declare import Settings, setting
from jaxdraft.errors import UserError


@dataclass(frozen=True, kw_only=True)
class TurnSettings(Settings):
    max_store_gib: float | None = setting(
        None,
        help="The most disk for features. If they need more, the run rotates: it extracts what fits, "
        "trains on it, frees it and goes on.",
        minimum=1e-9,
    )
    server_command: str | None = setting(
        None,
        help="Starts the target's vLLM server, such as 'vllm serve TARGET'. The run adds the flags for "
        "extraction, starts it when it needs it, and stops it before training.",
    )
    server_timeout: float = setting(3600.0, help="Seconds to wait for that server to come up.", minimum=0.001)
    one_pass: bool = setting(
        False,
        help="Take the hidden states while the server writes the replies, and not in a second pass. "
        "`jaxdraft plan` says which is faster.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if vars(self).get("online") and (self.max_store_gib or self.server_command or self.one_pass):
            raise UserError(
                "--online stores no features, and needs its server all through training. Leave it out to use "
                "--max-store-gib, --server-command or --one-pass."
            )
