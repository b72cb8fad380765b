"""What each instruction of optimized HLO multiplies, moves and sends, and how long that takes on a GPU."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jaxdraft.devices.gpus import Rates

_HEADER = re.compile(r"(?:ENTRY )?%(?P<name>\S+) \(")
_LINE = re.compile(r" +(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<code>[a-z][\w-]*)\((?P<rest>.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\]")
# These only name other instructions' results, or wait for them.
_NO_WORK = re.compile(r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|.*-done")
_READ_A_PART = ("slice", "dynamic-slice", "gather")
# The operand that holds the new values.
_WRITE_A_PART = {"dynamic-update-slice": 1, "scatter": 2}
# How often each collective sends all but a GPU's own share of its whole array.
_COLLECTIVES = {"all-gather": 1, "reduce-scatter": 1, "all-to-all": 1, "all-reduce": 2}

# From the scope of a loop whose length is data to its trips.
Trips = Callable[[str], float]


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) / 8


@dataclass(frozen=True, eq=False)
class Instruction:
    code: str
    results: list[Tensor]
    operands: list["Instruction"]
    called: list[list["Instruction"]]  # a fusion's insides, a loop's body, or a conditional's branches
    attributes: str

    @property
    def scope(self) -> str:
        return self.attribute(r'op_name="([^"]*)"')

    @property
    def is_work(self) -> bool:
        return not _NO_WORK.fullmatch(self.code)

    @property
    def nbytes(self) -> float:
        """cuBLAS and CUB return a workspace too, as bytes."""
        scratch = self.code == "custom-call" and self.results[-1].dtype in ("s8", "u8")
        return sum(tensor.nbytes for tensor in self.results[: -1 if scratch else None])

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def products(self) -> list[tuple[str, float]]:
        """The operands' type and the FLOPs of each; for a loop, in one trip."""
        if self.called:
            return [product for body in self.called for inner in body for product in inner.products()]
        if self.code != "dot" and 'custom_call_target="__cublas' not in self.attributes:
            return []
        left, axes = self.operands[0].results[0], self.attribute(r"lhs_contracting_dim\w+\W+([\d,\"]+)")
        depth = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", axes))
        return [(left.dtype, 2.0 * math.prod(self.results[0].shape) * depth)]

    def traffic(self) -> float:
        """Bytes read and written, with no help from caches. An update in place leaves the rest alone."""
        inside, inputs = [self], self.operands
        if self.code == "fusion":
            inside = self.called[0]
            inputs = [each for each in inside if each.code == "parameter"]
        untouched = sum(each.nbytes - each._update_bytes for each in inside if each.code in _WRITE_A_PART)
        return sum(_bytes_read(each, inside) for each in inputs) + max(self.nbytes - untouched, 0)

    @property
    def _update_bytes(self) -> float:
        return self.operands[_WRITE_A_PART[self.code]].nbytes


def read_program(text: str) -> list[Instruction]:
    """The entry's instructions. XLA prints a computation before its callers, and a value before its users."""
    computations: dict[str, list[Instruction]] = {}
    values: dict[str, Instruction] = {}
    entry: list[Instruction] = []
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header["name"]] = []
            entry = current if line.startswith("ENTRY") else entry
        elif found := _LINE.match(line):
            arguments, _, attributes = found["rest"].partition(")")
            results = [
                Tensor(dtype, tuple(map(int, re.findall(r"\d+", sizes))))
                for dtype, sizes in _ARRAY.findall(found["type"])
            ]
            callees = re.search(r"\b(?:calls|body|branch_computations)=(\{.*?\}|\S+)", attributes)
            called = [computations[name] for name in _names(callees[1] if callees else "")]
            operands = [values[name] for name in _names(arguments)]
            values[found["name"]] = Instruction(found["code"], results, operands, called, attributes)
            current.append(values[found["name"]])
    return entry


def fp8_share(text: str) -> float:
    """Of a program's FLOPs, with one trip of each loop. XLA widens FP8 silently where a GPU lacks it."""
    products = [product for instruction in read_program(text) for product in instruction.products()]
    return sum(flops for dtype, flops in products if dtype.startswith("f8")) / sum(f for _, f in products)


def seconds_by_kind(program: list[Instruction], rates: Rates, devices: int, trips: Trips) -> dict[str, float]:
    """For products, memory and collectives, if each kernel takes the longer of its products and its traffic.
    Pallas kernels are left out, as their work is data too."""
    total: dict[str, float] = defaultdict(float)
    for instruction in program:
        for kind, seconds in _costs(instruction, rates, devices, trips):
            total[kind] += seconds
    return total


def _costs(op: Instruction, rates: Rates, devices: int, trips: Trips) -> Iterator[tuple[str, float]]:
    if not op.is_work or "gpu.triton" in op.attributes:
        return
    if op.called and op.code != "fusion":
        known = op.attribute(r'"known_trip_count":\{"n":"(\d+)')
        times = 1 if op.code != "while" else int(known) if known else trips(op.scope)
        # GPUs wait for the one that takes the slowest branch.
        branches = (seconds_by_kind(body, rates, devices, trips) for body in op.called)
        slowest = max(branches, key=lambda seconds: sum(seconds.values()))
        yield from ((kind, times * seconds) for kind, seconds in slowest.items())
    elif passes := _COLLECTIVES.get(op.code.removesuffix("-start")):
        whole = sum(operand.nbytes for operand in op.operands) * (devices if "gather" in op.code else 1)
        yield "collectives", passes * whole * (devices - 1) / devices / rates.link
    else:
        multiplying = sum(flops / rates.products(dtype) for dtype, flops in op.products())
        yield "products" if multiplying else "memory", max(multiplying, op.traffic() / rates.memory)


def _bytes_read(source: Instruction, among: list[Instruction]) -> float:
    def by(user: Instruction) -> float:
        if user.code == "bitcast":
            return _bytes_read(user, among)
        if user.operands[0] is not source:
            return source.nbytes
        if user.code in _WRITE_A_PART:
            return user._update_bytes if user.code == "scatter" else 0
        return user.nbytes if user.code in _READ_A_PART else source.nbytes

    return min(sum(by(user) for user in among if source in user.operands), source.nbytes)


def _names(text: str) -> list[str]:
    return re.findall(r"%([\w.\-]+)", text)
