"""The CPU rung, and putting results where the plain call would have left them."""

import re
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from autoassign_jax.guard.call import Call, Outcome
from autoassign_jax.guard.classify import summarize
from autoassign_jax.guard.ladder import Unsuitable
from autoassign_jax.guard.trees import abstract, is_key, same, wait, with_type

_PINNED = re.compile(r"incompatible devices|compiled for|does not match the (sharding|device)", re.IGNORECASE)
_NO_CPU_KERNEL = re.compile(r"platform '?(cpu|host)|CPU backend", re.IGNORECASE)


def on_host(call: Call, host: Any, *, restore: bool) -> Any:
    """Run `call` at full precision on `host`, or on the CPU if that is None."""
    host = host or _cpu()
    mesh = jax.sharding.get_mesh()
    if mesh.size > 1 and call.trace and "shard_map" in str(call.trace.traced.jaxpr):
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
    for index, sharding in enumerate(compiled_shardings(call, outcome)):
        if index in outcome.replaces:  # an NNX variable stays where it is, and is not copied if unchanged
            old = call.values[outcome.replaces[index]]
            is_same = same(old, leaves[index])
            leaves[index] = old if is_same else bring_back(leaves[index], committed_sharding(old))
        elif restore or index >= outcome.count:
            leaves[index] = bring_back(leaves[index], sharding)
    call.snapshot.conform_updates(lambda new, old: bring_back(new, committed_sharding(old)))
    return call.finish(outcome, leaves)


def is_sharded(call: Call) -> bool:
    return not jax.sharding.get_mesh().empty or any(
        isinstance(value, jax.Array) and len(value.sharding.device_set) > 1 for value in call.values
    )


def _cpu() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise Unsuitable("JAX has no CPU backend; add it to JAX_PLATFORMS, as in cuda,cpu") from None


def committed_sharding(value: Any) -> Sharding | None:
    return abstract(value).sharding if isinstance(value, jax.Array) else None


def compiled_shardings(call: Call, outcome: Outcome) -> list[Sharding | None]:
    """Those that the plain call gives the leaves; None where it is not sharded, or they are unknown."""
    trace = call.trace
    named = (
        [x for each in trace.traced.jaxpr.eqns for x in each.params.get("out_shardings", ())] if trace else []
    )
    is_placed = is_sharded(call) or any(isinstance(each, Sharding) for each in named)
    compiled = trace.compiled if trace and is_placed else None
    return call.expected(outcome, compiled.output_shardings) if compiled else [None] * len(outcome.leaves)


def resharded(leaves: list[Any], shardings: list[Sharding | None]) -> list[Any]:
    return [
        jax.device_put(leaf, sharding) if sharding and isinstance(leaf, jax.Array) else leaf
        for leaf, sharding in zip(leaves, shardings, strict=True)
    ]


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


def put(array: jax.Array, sharding: Sharding | None) -> jax.Array:
    """`device_put`. Without a sharding, to the default device and uncommitted, so free to move on."""
    if sharding is not None:
        return jax.device_put(array, sharding)
    if is_key(array):
        return jax.random.wrap_key_data(
            put(jax.random.key_data(array), None), impl=jax.random.key_impl(array)
        )
    return with_type(jax.device_put(np.asarray(array)), abstract(array))
