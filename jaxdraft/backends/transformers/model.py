"""The target in transformers, as the worker runs it. jaxdraft's own process never imports this file."""

import importlib.util
import itertools
import pickle
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

Array = tuple[str, tuple[int, ...], pickle.PickleBuffer]
Rows = list[list[int]]  # of token ids
Sampling = dict[str, Any]
Choose = Callable[[Tensor, Tensor], Tensor]  # from the tokens so far and the next logits

_PAD = 0
_TINY, _HUGE = 2.0**-10, 2.0**40  # logits that no soft cap changes, and that any does


class _Call(NamedTuple):
    module: torch.nn.Module
    number: int  # from 1, since a module may run several times in a pass
    input: Tensor
    output: Tensor


class _LastStateReached(Exception):
    """Ends a pass before the head, whose logits would take more memory than all the states."""


class Target:
    """`trace` comes first: it finds the parts that `states` taps."""

    def __init__(self, name: str, dtype: str, trust_remote_code: bool) -> None:
        torch.set_grad_enabled(False)
        on_gpu = torch.cuda.is_available()
        dtype = dtype.replace("auto", "bfloat16" if on_gpu else "float32")
        # Only accelerate can spread a model over GPUs. What is left over it would put on the host.
        device_map = "auto" if on_gpu and importlib.util.find_spec("accelerate") else None
        model, loaded = _load(name, trust_remote_code, dtype=getattr(torch, dtype), device_map=device_map)
        if {"cpu", "disk"} & {*getattr(model, "hf_device_map", {}).values()}:
            raise MemoryError("the weights do not fit in the GPUs' free memory")
        self.model = model.cuda() if on_gpu and not device_map else model
        self.devices = sorted({str(weight.device) for weight in model.parameters()})
        self._unloaded = loaded["missing_keys"]
        model.generation_config = transformers.GenerationConfig()  # The requests say all about sampling.

    def trace(self, token_ids: list[int], num_layers: int, hidden_size: int) -> dict[str, Array]:
        """Finds the layers, the final norm and the head from one pass, and shows what the last two do."""
        tokens, state_shape = self._tensor([token_ids]), (1, len(token_ids), hidden_size)
        logits, ran, calls = self._recorded(tokens)
        calls = [call for call in calls if call.input.shape == state_shape]
        lists = (modules for modules in self.model.modules() if isinstance(modules, torch.nn.ModuleList))
        stacks = ([module for module in modules if module in ran] for modules in lists)
        layers = _first(f"list of {num_layers} layers", (s for s in stacks if len(s) == num_layers))
        backwards = reversed(calls)
        head = _first("linear head", (call for call in backwards if call.output.shape == logits.shape))
        before = (call for call in backwards if call.output.shape == state_shape)
        norm = _first("final norm", (c for c in before if not c.output.equal(c.input)))  # and no dropout
        self._require_loaded(ran.keys() | {part for layer in layers for part in layer.modules()})
        self._taps = [(layer, layers[: n + 1].count(layer)) for n, layer in enumerate(layers)]
        self._taps.append((norm.module, norm.number))
        self._hidden_size = hidden_size

        made_up = torch.zeros_like(norm.input[:, :3])
        made_up[0, 1:], made_up[0, 2, ::2] = 1024, -1024
        fed = head.output.new_zeros(logits.shape, dtype=torch.float32)
        fed[..., :3] = torch.tensor([_TINY, _HUGE, 2 * _HUGE])
        with head.module.register_forward_hook(lambda *_: fed.clone()):
            tiny, huge, twice = self.model(input_ids=tokens, use_cache=False).logits[0, 0, :3].float()
        shown = {
            "embeddings": self.model.get_input_embeddings().weight[token_ids],
            "last_state": norm.input[0],
            "normed": norm.output[0],
            "head_input": head.input[0],
            "products": head.output[0],
            "logits": logits[0],
            "norm_of_zero_level_and_zigzag": norm.module(made_up)[0],
            "scale_and_cap": torch.stack([tiny / _TINY, huge * (huge == twice)]),
        }
        tapped = self.states([token_ids, token_ids + token_ids[:8]], [num_layers])
        return {name: _array(tensor) for name, tensor in shown.items()} | {"tapped": tapped}

    def states(self, rows: Rows, boundaries: list[int]) -> Array:
        """[rows, tokens, boundaries, hidden]. No token sees padding on its right, so there is no mask."""
        width, ran = max(map(len, rows)), Counter[torch.nn.Module]()
        tokens = self._tensor([row + [_PAD] * (width - len(row)) for row in rows])
        states = tokens.new_zeros((*tokens.shape, len(boundaries), self._hidden_size), dtype=self.model.dtype)

        def keep(module: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            state = _first_tensor(kwargs.get("hidden_states"), *args)
            # Of several residual streams, engines hand a drafter the mean.
            state = state.mean(2) if state.ndim == 4 and state.shape[:2] == tokens.shape else state
            if state.shape != states[:, :, 0].shape:
                raise ValueError(f"{type(module).__name__} reads states of the shape {list(state.shape)}")
            ran[module] += 1
            for column, boundary in enumerate(boundaries):
                if self._taps[boundary] == (module, ran[module]):
                    states[:, :, column] = state
            if self._taps[-1] == (module, ran[module]):
                raise _LastStateReached

        with ExitStack() as hooks, suppress(_LastStateReached):
            for module in {self._taps[boundary][0] for boundary in boundaries}:
                hooks.enter_context(module.register_forward_pre_hook(keep, with_kwargs=True))
            self.model(input_ids=tokens, use_cache=False)
        return _array(states)

    def replies(
        self, rows: Rows, written: list[int], draws: list[list[float]], ends: list[int], sampling: Sampling
    ) -> Rows:
        """A token for each draw, or padding once a row has ended. A row's reply has `written` tokens."""
        width, uniforms = max(map(len, rows)), self._tensor(draws)
        starts = self._tensor([[width - len(row)] for row in rows])
        reply_starts = self._tensor([[width - count] for count in written])

        def choose(tokens: Tensor, logits: Tensor) -> Tensor:
            if not sampling["temperature"]:
                return logits.argmax(-1)
            positions = torch.arange(tokens.shape[1], device=tokens.device)
            logits = penalized(logits, tokens, positions >= starts, positions >= reply_starts, sampling)
            sums = truncated(logits, sampling).cumsum(-1)
            return (sums < uniforms[:, len(positions) - width, None] * sums[:, -1:]).sum(-1)

        return self._generate(rows, uniforms.shape[1], ends, choose)[:, width:].tolist()

    def alone_and_padded(self, token_ids: list[int]) -> list[Array]:
        """A few steps' logits after a short prompt. Some models get them wrong beside a longer prompt."""

        def logits_beside(*others: list[int]) -> Array:
            def choose(tokens: Tensor, logits: Tensor) -> Tensor:
                seen.append(logits[0])
                return tokens[:, -1]

            seen: list[Tensor] = []
            self._generate([token_ids[len(token_ids) // 2 + 1 :], *others], 5, [], choose)
            return _array(torch.stack(seen))

        return [logits_beside(), logits_beside(token_ids)]

    def _generate(self, rows: Rows, steps: int, ends: list[int], choose: Choose) -> Tensor:
        def only_the_choice(tokens: Tensor, logits: Tensor) -> Tensor:
            return torch.zeros_like(logits).scatter_(1, choose(tokens, logits)[:, None], 1)

        width = max(map(len, rows))
        return self.model.generate(
            input_ids=self._tensor([[_PAD] * (width - len(row)) + row for row in rows]),
            attention_mask=self._tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows]),
            logits_processor=transformers.LogitsProcessorList([only_the_choice]),
            max_new_tokens=steps,
            eos_token_id=ends or None,
            pad_token_id=_PAD,
            use_cache=True,
        )

    def _recorded(self, tokens: Tensor) -> tuple[Tensor, Counter[torch.nn.Module], list[_Call]]:
        """The logits, the modules that ran, and the calls from a tensor to a tensor, as they ended."""
        ran, calls = Counter[torch.nn.Module](), []

        def record(module: torch.nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
            ran[module] += 1
            if torch.is_tensor(given := _first_tensor(*args, *kwargs.values())) and torch.is_tensor(output):
                calls.append(_Call(module, ran[module], given.clone(), output.clone()))

        with ExitStack() as hooks:
            for module in self.model.modules():
                hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
            return self.model(input_ids=tokens, use_cache=False).logits, ran, calls

    def _require_loaded(self, used: set[torch.nn.Module]) -> None:
        """transformers makes up the weights that a checkpoint lacks. Only a vision tower's do no harm."""
        names = {name for name, module in self.model.named_modules() if module in used}
        if absent := sorted(key for key in self._unloaded if key.rpartition(".")[0] in names):
            raise LookupError(f"the checkpoint lacks {len(absent)} of the weights, such as {absent[0]}")

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self.model.device)


def penalized(logits: Tensor, tokens: Tensor, real: Tensor, replied: Tensor, sampling: Sampling) -> Tensor:
    """This and `truncated` follow decode/sampling.py. transformers' penalty would count the padding."""
    seen, counts = (torch.zeros_like(logits).scatter_add_(1, tokens, m.float()) for m in (real, replied))
    scale = torch.where(seen > 0, sampling["repetition_penalty"], 1.0)
    logits = torch.where(logits > 0, logits / scale, logits * scale)
    return logits - sampling["frequency_penalty"] * counts - sampling["presence_penalty"] * (counts > 0)


def truncated(logits: Tensor, sampling: Sampling) -> Tensor:
    """The weights to draw by."""
    weights = ((logits - logits.amax(-1, keepdim=True)) / sampling["temperature"]).exp()
    weights *= weights >= sampling["min_p"]
    if not sampling["top_k"] and sampling["top_p"] == 1:
        return weights
    kept, order = weights.sort(descending=True, stable=True)
    if sampling["top_k"]:
        kept[:, sampling["top_k"] :] = 0
    kept *= kept.cumsum(-1) - kept < sampling["top_p"] * kept.sum(-1, keepdim=True)
    return weights.scatter(1, order, kept)


def _load(name: str, trust_remote_code: bool, **options: Any) -> tuple[Any, dict[str, Any]]:
    """transformers' own code goes first, since a model's is often written for an older release."""
    kinds, refusals = (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText), []
    for trust, kind in itertools.product(sorted({False, trust_remote_code}), kinds):
        try:
            return kind.from_pretrained(name, trust_remote_code=trust, output_loading_info=True, **options)
        except ValueError as error:
            if not re.search("trust_remote_code|Unrecognized configuration", str(error)):
                raise
            refusals.append(error)
    raise refusals[-len(kinds)]  # The first kind's, of the last try.


def _first(part: str, found: Any) -> Any:
    if (first := next(found, None)) is None:
        raise LookupError(f"a pass through the model shows no {part}")
    return first


def _first_tensor(*values: Any) -> Any:
    return next(filter(torch.is_tensor, values), None)


def _array(tensor: Tensor) -> Array:
    content = tensor.contiguous().cpu().view(torch.uint8).numpy()  # NumPy has no bfloat16.
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), pickle.PickleBuffer(content)
