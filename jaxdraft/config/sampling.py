"""How the target chooses its tokens."""

from dataclasses import dataclass

from jaxdraft.config.declare import Settings, flag, setting
from jaxdraft.errors import UserError


@dataclass(frozen=True)
class Sampling:
    """In the order that vLLM applies them. Each default changes nothing, and a temperature of 0 is greedy."""

    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    @property
    def greedy(self) -> bool:
        return not self.temperature

    @property
    def truncations(self) -> dict[str, float]:
        """Those that are in use."""
        return {name: value for name in TRUNCATIONS if (value := vars(self)[name]) != vars(GREEDY)[name]}

    def text(self) -> str:
        used = {"temperature": self.temperature} | self.truncations
        return ", ".join(f"{name.replace('_', '-')} {value:g}" for name, value in used.items())


GREEDY = Sampling()
TRUNCATIONS = ("min_p", "top_k", "top_p")
# vLLM takes these from generation_config.json too. jaxdraft always samples at these values, which do nothing.
PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


@dataclass(frozen=True, kw_only=True)
class GenerationSettings(Settings):
    max_new_tokens: int = setting(512, help="The longest reply that the target writes.", minimum=1)
    temperature: float | None = setting(
        None, help="The sampling temperature. Default: 0, which is greedy.", minimum=0
    )
    min_p: float | None = setting(
        None, help="Cut tokens less likely than this share of the likeliest.", minimum=0, maximum=1
    )
    top_k: int | None = setting(None, help="Keep only so many tokens; 0 or -1 keeps all.", minimum=-1)
    top_p: float | None = setting(
        None, help="Keep the fewest tokens whose probabilities add up to this.", minimum=0, maximum=1
    )
    generation_config: str | None = setting(
        None,
        help="Take the temperature, min-p, top-k and top-p that no flag gives from a generation_config.json: "
        "auto for the target's own, or a file or its folder.",
    )
    generation_slots: int = setting(64, help="Replies that the built-in target writes at once.", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_p == 0:
            raise UserError("--top-p must be above 0. For the likeliest token alone, give --temperature 0.")
        cuts = " and ".join(map(flag, self._truncating(1.0).truncations))
        if cuts and self.temperature is None and self.generation_config is None:
            raise UserError(f"{cuts} would do nothing to greedy decoding. Give --temperature too.")

    @property
    def sampling(self) -> Sampling:
        assert self.generation_config is None, "`with_generation_config` reads it first"
        return self._truncating(self.temperature) if self.temperature else GREEDY

    def _truncating(self, temperature: float) -> Sampling:
        return Sampling(temperature, self.min_p or 0.0, max(self.top_k or 0, 0), self.top_p or 1.0)
