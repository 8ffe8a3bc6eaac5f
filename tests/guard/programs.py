"""Seeded random programs of the primitives that can be cut: small inputs, large intermediates."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _indices(random, extent, shape):
    return random.integers(0, extent, shape)


def _along(axis, index):
    return (slice(None),) * axis + (index,)


def _window(x, axis, size):
    return tuple(size if each == axis else 1 for each in range(x.ndim))


def _convolve(x, _, random):
    kernel = jnp.asarray(random.normal(size=(x.shape[1], x.shape[1], 3)) / x.shape[1], x.dtype)
    return lax.conv_general_dilated(x, kernel, (1,), "SAME")


def _contract(x, axis, random):
    matrix = jnp.asarray(random.normal(size=(x.shape[axis],) * 2) / x.shape[axis] ** 0.5, x.dtype)
    return jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 0)), -1, axis)


def _look_up(x, _, random):
    rows, columns = (_indices(random, extent, 9) for extent in x.shape[:2])
    return x + x[rows, columns].mean(0) + x.at[rows + 3, columns].get(mode="fill", fill_value=0.5).mean(0)


def _solve(x, _, random):
    matrices = x[..., :3, None] * x[..., None, :3] + jnp.eye(3)
    factor = jnp.linalg.cholesky(matrices)
    return x + lax.linalg.triangular_solve(factor, matrices, left_side=True, lower=True).mean(-1)[..., :1]


# Each takes an array of three axes, one of them and a generator, and gives an array of three axes.
STEPS = {
    "pointwise": lambda x, a, r: jnp.where(x > 0, jnp.tanh(x), jnp.expm1(jnp.minimum(x, 0))) * 1.5,
    "custom derivatives": lambda x, a, r: jax.nn.relu(x) + jax.checkpoint(jnp.sin)(x),
    "softmax": lambda x, a, r: jax.nn.softmax(x, a) * x.shape[a],
    "centring": lambda x, a, r: x - x.mean(a, keepdims=True),
    "extremes": lambda x, a, r: x - x.max((a, (a + 1) % 3), keepdims=True) - x.min(a, keepdims=True) / 2,
    "product": lambda x, a, r: x * (1 + jnp.tanh(x) / 50).prod(a, keepdims=True),
    "any": lambda x, a, r: x + (x > -9).all(a, keepdims=True) + (x > 99).any(),
    "transpose": lambda x, a, r: x.transpose(r.permutation(3)),
    "mirror": lambda x, a, r: x + jnp.flip(x, a) / 2,
    "reshape": lambda x, a, r: jnp.cos(x.reshape(-1, x.shape[2])).reshape(x.shape),
    "interleave": lambda x, a, r: x.reshape(x.shape[1], x.shape[0], -1),
    "slice and pad": lambda x, a, r: jnp.pad(x[_along(a, slice(1, None))], [(0, i == a) for i in range(3)]),
    "roll": lambda x, a, r: jnp.roll(x, 2, a),
    "split": lambda x, a, r: jnp.concatenate(jnp.split(x, [2], a)[::-1], a),
    "stack": lambda x, a, r: jnp.subtract(*jnp.unstack(jnp.stack([x, jnp.sin(x) / 2], a), axis=a)),
    "tile": lambda x, a, r: jnp.tile(x, _window(x, a, 2))[_along(a, slice(None, None, 2))],
    "dynamic slice": lambda x, a, r: lax.dynamic_update_slice_in_dim(
        x, lax.dynamic_slice_in_dim(x, jnp.asarray(1), 2, a), jnp.asarray(99), a
    ),
    "cumulative": lambda x, a, r: jnp.cumsum(x, a) / x.shape[a] + lax.cummax(x, a),
    "sort": lambda x, a, r: jnp.sort(x, a),
    "top k": lambda x, a, r: x + lax.top_k(x, 2)[0][..., 1:],
    "position": lambda x, a, r: jnp.triu(x) + lax.broadcasted_iota(x.dtype, x.shape, a) / x.shape[a],
    "product of matrices": _contract,
    "attention": lambda x, a, r: jax.nn.softmax(x @ x.mT / x.shape[2]) @ x,
    "convolution": _convolve,
    "pooling": lambda x, a, r: (
        lax.reduce_window(x, -np.inf, lax.max, _window(x, a, 3), (1, 1, 1), "SAME")
        + lax.reduce_window(x, 0.0, lax.add, _window(x, a, 2), (1, 1, 1), "SAME") / 4
    ),
    "take": lambda x, a, r: jnp.take(x, _indices(r, x.shape[a], x.shape[a]), a),
    "take along": lambda x, a, r: jnp.take_along_axis(x, _indices(r, x.shape[a], x.shape), a),
    "look up": _look_up,
    "set": lambda x, a, r: x.at[np.arange(4), np.array([3, 1, 99, 0])].set(0.25),
    "add at": lambda x, a, r: x.at[_along(a, _indices(r, x.shape[a], x.shape[a]))].add(jnp.sin(x)),
    "fft": lambda x, a, r: jnp.fft.fft(x, axis=a, norm="ortho").real,
    "linear algebra": _solve,
    "dropout": lambda x, a, r: x * jax.random.bernoulli(jax.random.key(r.integers(99)), 0.8, x.shape),
    "a key for each row": lambda x, a, r: (
        x
        + jax.vmap(lambda key: jax.random.uniform(key, x.shape[1:]))(
            jax.random.split(jax.random.key(0), len(x))
        )
    ),
}


def random_program(seed, *, count=3):
    """A function, its arguments, and the names of its steps. Successive seeds go through all of `STEPS`."""
    random = np.random.default_rng(seed)
    names = [list(STEPS)[seed % len(STEPS)], *random.choice(list(STEPS), count - 1)]
    random.shuffle(names)
    shapes = [(random.choice([67, 96, 128]), 3), (random.choice([12, 17]), 3), (random.choice([5, 8]),)]
    args = [jnp.asarray(random.normal(size=shape), "float32") for shape in shapes]
    weighs_rows, is_gradient = random.random(2) < 0.5

    def forward(rows, columns, depth):
        choices = np.random.default_rng(seed)
        x = jnp.sin((rows @ columns.T)[:, :, None] + depth)
        for name in names:
            x = STEPS[name](x, int(choices.integers(3)), choices)
        return jnp.cos(x).mean((1, 2) if weighs_rows else None)

    gradient = jax.value_and_grad(lambda *args: (forward(*args) ** 2).mean(), (0, 1, 2))
    return gradient if is_gradient else forward, args, names
