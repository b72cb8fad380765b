"""One real step on made-up rows, which tries the devices, their collectives, the kernel and the memory."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxdraft import console
from jaxdraft.config.train import TrainSettings
from jaxdraft.data.example import FeatureInfo
from jaxdraft.data.rows import Row, row_layout
from jaxdraft.data.skips import Skips
from jaxdraft.devices.hosts import start_devices
from jaxdraft.devices.pools import free_device_bytes
from jaxdraft.drafters.families import family_of
from jaxdraft.drafters.objective import freeze
from jaxdraft.errors import UserError
from jaxdraft.jobs.resolve import RunPlan, drafter_kernel, resolve
from jaxdraft.models.target import read_target_config
from jaxdraft.models.teacher import read_target_ends
from jaxdraft.sharding import AXIS
from jaxdraft.train import memory

# A step's memory does not depend on how many tokens of its rows are used, and its time does.
_USED_TOKENS = 256


def try_step(settings: TrainSettings) -> None:
    """With the run's drafter, optimizer and longest rows. It reads no data, and writes nothing."""
    mesh, target = start_devices(settings), read_target_config(settings.target)
    plan = resolve(settings, target, None, settings.save_path, mesh.size, Skips(0))
    try:
        gradient_norm = _step(plan, mesh)
    except jax.errors.JaxRuntimeError as error:
        raise UserError(console.Lines(*str(error).splitlines())) from error
    if not math.isfinite(gradient_norm):
        raise UserError("Its gradient is not finite. `jaxdraft gpu-check` tests the GPUs and the kernels.")


def _step(plan: RunPlan[TrainSettings], mesh: Mesh) -> float:
    settings, config, info = plan.settings, plan.config, plan.info
    length, ends = settings.all_stages[-1].total_seq_len, read_target_ends(settings.target)
    step = plan.step(mesh, drafter_kernel(settings, config, length))
    compiled = memory.compile_or_refuse(step, length, info, free_device_bytes(), settings.chunk_size is None)
    step, (begin, accumulate, apply) = compiled.step, compiled.programs
    if plan.pretrained:
        weights = dict(plan.pretrained.weights)
    else:
        draft_ids = np.arange(config.draft_vocab_size)
        weights = family_of(config).new_weights(config, ends, draft_ids, settings.seed, settings.init)
    frozen = freeze(weights, set(step.roles), ends, info.last_state_normed, step.dtype, mesh)
    state, rows = step.start(weights), _made_up_rows(length, info, config.vocab_size, mesh)
    copy, sums = begin(state.weights)
    numbers, by_step = np.arange(mesh.size, dtype=np.int32), np.ones(step.objective.steps, np.float32)
    sums, _ = accumulate(sums, copy, frozen, rows, numbers, by_step)
    del copy
    return float(apply(state, sums, np.float32(0))[1].gradient_norm)


def _made_up_rows(length: int, info: FeatureInfo, vocab_size: int, mesh: Mesh) -> Row[Array]:
    """For each device, one supervised sample and then padding."""
    layout = row_layout(length * mesh.size, info)

    def rows() -> Row[Array]:
        positions = jnp.arange(length * mesh.size) % length
        used, key = positions < _USED_TOKENS, jax.random.key(0)
        states = (jax.random.normal(key, *part) for part in (layout.aux_states, layout.last_state))
        return Row(positions % vocab_size, used, positions * used, used.astype(jnp.int32), *states)

    return jax.jit(rows, out_shardings=NamedSharding(mesh, PartitionSpec(AXIS)))()
