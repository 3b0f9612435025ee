"""`rg.jax.function`, against the same computations in plain JAX."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import retrograde as rg

X, W = np.linspace(-2, 3, 12, dtype=np.float32).reshape(3, 4), np.float32([2, -3])


@pytest.fixture(autouse=True)
def place(device):
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")
    with jax.default_device(jax.devices(device)[0]):
        yield


@pytest.fixture(scope="module")
def wave(module):
    return rg.jax.function(module.wave, outputs={"y": lambda a: a.x.shape}, launch=lambda a: ((a.n + 31) // 32, 32))


def plain_wave(x, w, scale, n):
    return scale * jnp.sin(x) * w[jnp.arange(n) % 2].reshape(x.shape)


def assert_close(ours, plain):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5), ours, plain)


@pytest.mark.parametrize(
    "transform",
    [
        lambda loss: loss,
        lambda loss: jax.grad(loss, 1),
        lambda loss: jax.jit(jax.value_and_grad(loss, (0, 1, 2))),
        lambda loss: jax.vmap(jax.grad(loss, (0, 1)), (0, None, None)),
        lambda loss: jax.grad(lambda *args: jax.vmap(jax.checkpoint(loss), (0, None, None))(*args).sum(), (0, 1, 2)),
        lambda loss: lambda *args: jax.jvp(loss, args, args),
        lambda loss: lambda *args: jax.linearize(loss, *args)[1](*args),
        lambda loss: jax.jit(jax.jacfwd(loss, (0, 1, 2))),
        lambda loss: jax.jit(jax.hessian(loss)),
        lambda loss: jax.jit(jax.jacrev(jax.jacrev(loss))),
        lambda loss: jax.jit(jax.jacrev(jax.jacfwd(loss))),
        lambda loss: jax.jit(jax.jacfwd(jax.jacfwd(loss))),
        lambda loss: jax.jit(jax.jacfwd(jax.vmap(loss, (0, None, None)))),
    ],
)
def test_transformations(wave, transform):
    ours, plain = (
        transform(lambda x, w, scale, f=f: jnp.cos(f(x, w, scale, x.size)).sum())(jnp.asarray(X), jnp.asarray(W), 0.5)
        for f in (wave, plain_wave)
    )
    assert_close(ours, plain)


def test_several_outputs_and_inout(module):
    outputs = {"total": "inout", "sign": lambda a: a.x.shape, "squares": lambda a: None}
    several = rg.jax.function(module.several, outputs=outputs, launch=lambda a: (1, 4, 16))
    x, start = jnp.asarray(X[1]), jnp.ones(())
    total, sign, squares = several(x, start)
    assert (sign.tolist(), squares, start) == ((X[1] > 0).tolist(), None, 1)
    assert_close(total, 1 + x @ jnp.roll(x, 1))
    assert_close(jax.grad(lambda *a: 2 * several(*a)[0], (0, 1))(x, start), (2 * (jnp.roll(x, 1) + jnp.roll(x, -1)), 2))


def test_the_backward_pass_sees_the_constants_of_the_forward(source):
    module = rg.load(source)
    amplify = rg.jax.function(module.amplify, outputs={"y": lambda a: 4}, launch=lambda a: (1, 4))
    module["gain"] = 2
    _, pullback = jax.vjp(amplify, jnp.asarray(X[0]))
    module["gain"] = 100
    assert_close((pullback(jnp.ones(4))[0], amplify(X[0])), (4 * X[0], 100 * X[0] ** 2))


def test_what_is_refused(wave):
    with pytest.raises(rg.ArgumentError, match="make the integers that it uses static"):
        jax.jit(wave)(X, W, 1.0, 12)
    with pytest.raises(rg.ArgumentError, match="'n' needs an integer that fits"):
        wave(X, W, 1.0, 2**32)


SHARDED = """
import sys, jax, jax.numpy as jnp, numpy as np, retrograde as rg
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec as P
wave = rg.jax.function(rg.load(sys.argv[1]).wave, outputs={"y": lambda a: a.x.shape}, launch=lambda a: (1, a.n))
devices, x, w = np.array(jax.devices(sys.argv[2])[:2]), jnp.arange(8.0).reshape(4, 2), jnp.array([2.0, -3.0])
call, gradient = lambda x, w: wave(x, w, 2.0, x.size), lambda f: jax.grad(lambda *a: (f(*a) ** 2).sum(), (0, 1))
plain = gradient(lambda x, w: 2 * jnp.sin(x) * w)(x, w)
by_hand = jax.shard_map(call, mesh=Mesh(devices, ["i"]), in_specs=(P("i"), P()), out_specs=P("i"))
np.testing.assert_allclose(*(np.vstack(pair) for pair in (jax.jit(gradient(by_hand))(x, w), plain)), rtol=1e-5)
for kind in AxisType.Auto, AxisType.Explicit:
    with jax.set_mesh(mesh := Mesh(devices, ["i"], axis_types=(kind,))):
        shards, shared = jax.device_put((x, w), (NamedSharding(mesh, P("i")), NamedSharding(mesh, P())))
        mapped = jax.jit(gradient(jax.vmap(call, (0, None))))
        assert "all-gather" not in mapped.lower(shards, shared).compile().as_text()
        ours = mapped(shards, shared)
        assert ours[0].sharding.is_equivalent_to(shards.sharding, 2)
        assert jax.vmap(call, (0, None))(shards, shared).sharding.is_equivalent_to(shards.sharding, 2)
    np.testing.assert_allclose(np.vstack(ours), np.vstack(plain), rtol=1e-5)
print(len(devices))
"""


def test_a_sharded_batch_stays_sharded_and_a_shared_input_gets_the_sum(source, device):
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    output = subprocess.check_output([sys.executable, "-c", SHARDED, source, device], env=environment, text=True)
    assert int(output) == (2 if device == "cpu" else min(2, jax.device_count()))


def test_complex_numbers_follow_the_convention_of_jax():
    module = rg.compile("""#include <cuda/std/complex>
        __global__ void square(cuda::std::complex<float>* y, const cuda::std::complex<float>* z) { *y = *z * *z; }""")
    square, z = (
        rg.jax.function(module.square, outputs={"y": lambda a: ()}, launch=lambda a: (1, 1)),
        jnp.asarray(1 + 2j),
    )
    assert_close(*(jax.grad(lambda z, f=f: (f(z) * (3 - 1j)).real)(z) for f in (square, jnp.square)))


def test_a_backward_of_the_users_own(module):
    def backward(a, seeds):
        return {"x": seeds["y"] * a.y * a.scale}

    options = {"outputs": {"y": lambda a: a.x.shape}, "launch": lambda a: (1, 4), "backward": backward}
    wave = rg.jax.function(module.wave, **options)
    assert_close(jax.vmap(jax.grad(lambda x: 3 * wave(x, None, 2.0, 4).sum()))(X), 12 * np.sin(X))
    with pytest.raises(rg.Error, match="its own backward, so it has no forward mode"):
        jax.jvp(lambda x: wave(x, None, 2.0, 4), (X[0],), (X[0],))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap])
def test_setting_a_variable_waits_for_calls_that_have_yet_to_run(transform):
    module = rg.compile("__constant__ float c; __global__ void k(float* y, const float* x) { *y = c * *x * *x; }")
    k = transform(rg.jax.function(module.k, outputs={"y": lambda a: a.x.shape}, launch=lambda a: (1, 1)))
    late_one = jax.jit(lambda ones: (ones @ ones).max() / len(ones))

    def loss(x):
        module["c"] = 2.0
        first = k(x * late_one(jnp.ones((1024, 1024))))
        module["c"] = 5.0
        second = k(x)
        module["c"] = 100.0
        return (first + second).sum()

    assert [jax.grad(loss)(jnp.ones((1, 1))).item() for _ in range(3)] == [14] * 3
