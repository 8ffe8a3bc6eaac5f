"""The CPU fallback: the call at full precision on the host, with its results moved back."""

import re
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from autoassign_jax.guard.arrays import committed_sharding, put, same, wait
from autoassign_jax.guard.attempts import Unsuitable, summarize
from autoassign_jax.guard.call import Call

_PINNED = re.compile(r"incompatible devices|compiled for|does not match the (sharding|device)", re.IGNORECASE)
_NO_CPU_KERNEL = re.compile(r"platform '?(cpu|host)|CPU backend", re.IGNORECASE)


def run_on_cpu(call: Call) -> Any:
    """Run `call` at full precision on the CPU, or on the device of the option `host`."""
    host = call.options.host or _cpu()
    mesh = jax.sharding.get_mesh()
    if mesh.size > 1 and call.trace and "shard_map" in str(call.trace.program):
        raise Unsuitable("it uses shard_map, whose result depends on the number of devices")

    def shrink(mesh: Any) -> Mesh:
        """A mesh of the host alone. The axis names stay, since the function may use them."""
        return Mesh(np.full((1,) * len(mesh.axis_names), host), mesh.axis_names, mesh.axis_types)

    def move(array: jax.Array) -> jax.Array:
        sharding = array.sharding
        if isinstance(sharding, NamedSharding):
            return jax.device_put(array, NamedSharding(shrink(sharding.mesh), sharding.spec))
        return jax.device_put(array, host)

    def bring_back(array: Any, sharding: Sharding | None) -> Any:
        if not (isinstance(array, jax.Array) and array.sharding.device_set == {host}):
            return array  # the function itself chose where this goes
        return put(array, sharding or _likely_sharding(call, array))

    try:
        with jax.default_device(host), jax.set_mesh(None if mesh.empty else shrink(mesh)):
            values = wait([move(value) if isinstance(value, jax.Array) else value for value in call.values])
            outcome = call.run(values)
    except (ValueError, RuntimeError) as error:
        if _PINNED.search(str(error)):
            raise Unsuitable(
                "it is tied to its device by an array it closes over, by in_shardings or out_shardings, "
                "or by a mesh it names; pass arrays as arguments, and use jax.set_mesh with PartitionSpecs"
            ) from None
        if _NO_CPU_KERNEL.search(str(error)):
            raise Unsuitable(summarize(error)) from None
        raise
    leaves = list(outcome.leaves)
    for index, sharding in enumerate(call.shardings(outcome)):
        if index in outcome.replaces:  # an NNX variable stays where it is, and is not copied if unchanged
            old = call.values[outcome.replaces[index]]
            is_same = same(old, leaves[index])
            leaves[index] = old if is_same else bring_back(leaves[index], committed_sharding(old))
        elif call.options.restore_device or index >= outcome.count:
            leaves[index] = bring_back(leaves[index], sharding)
    call.snapshot.conform_updates(lambda new, old: bring_back(new, committed_sharding(old)))
    return call.finish(outcome, leaves)


def _cpu() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise Unsuitable("JAX has no CPU backend; add it to JAX_PLATFORMS, as in cuda,cpu") from None


def _likely_sharding(call: Call, array: jax.Array) -> Sharding | None:
    """That of an input of the same shape, or else a full copy wherever the inputs are."""
    inputs = [value for value in call.values if committed_sharding(value)]
    twins = [value for value in inputs if value.shape == array.shape]
    if twins:
        return twins[0].sharding
    mesh = jax.sharding.get_mesh()
    if not mesh.empty:
        return NamedSharding(mesh, PartitionSpec())
    if inputs and isinstance(inputs[0].sharding, NamedSharding):
        return NamedSharding(inputs[0].sharding.mesh, PartitionSpec())
    return inputs[0].sharding if inputs else None
