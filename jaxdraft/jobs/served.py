"""What `eval` and `speedup` share to serve a drafter with `--server-command`."""

from dataclasses import dataclass

from jaxdraft import console, hub
from jaxdraft.backends.engine import Command
from jaxdraft.decode.speedup import Schedule
from jaxdraft.drafters.engines import Serving
from jaxdraft.drafters.families import serving_of
from jaxdraft.drafters.hf import is_speculators
from jaxdraft.errors import UserError
from jaxdraft.train.drafters import OpenedDrafter


@dataclass(frozen=True)
class ServedDrafter:
    source: str
    drafter: OpenedDrafter

    def __post_init__(self) -> None:
        if self.drafter.run:
            raise UserError(
                f"{self.source} is a training run, which no server loads. Give its export as --drafter: "
                "`jaxdraft export` writes one, and `jaxdraft run` leaves one in its folder `drafter`."
            )
        is_flat = not is_speculators(hub.read_config(self.source))
        for warning in self._serving(1).warnings("hf" if is_flat else "speculators"):
            console.warn(warning)

    def command(self, command: Command, draft_tokens: int, schedule: Schedule | None = None) -> Command:
        serving = self._serving(draft_tokens)
        if schedule:
            serving.follow(schedule)
        return command.drafting(serving)

    def _serving(self, draft_tokens: int) -> Serving:
        config, target = self.drafter.config, self.drafter.target
        return serving_of(config, target, hub.full_name(self.source), draft_tokens, ())
