"""Adapters, channels in any place, experts and FP8, as the frameworks build them."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from networks import KEY, build, build_nnx, close, init, normal

import jaxuq
from jaxuq._core.types import InputError

X = normal(5, 4)


def widths(forward, *inputs):
    return {k: x.shape[-1] for k, x in jax.eval_shape(forward, *inputs).layers.items()}


def detector_of(**layers):
    rows = jaxuq.Activations(
        {k: normal(9, n) for k, n in layers.items()}, normal(9, 10)
    )
    return jaxuq.fit(rows, method=jaxuq.MaxSoftmax())


HEADS = {
    "LoRALinear": lambda rank, rngs: nnx.LoRALinear(48, 10, lora_rank=rank, rngs=rngs),
    "LoRA": lambda rank, rngs: nnx.LoRA(48, rank, 10, rngs=rngs),
    "LoRA on a base": lambda rank, rngs: nnx.LoRA(
        48, rank, 10, base_module=nnx.Linear(48, 10, rngs=rngs), rngs=rngs
    ),
}


def adapted(head, rank):
    def make(rngs):
        hidden = nnx.Linear(4, 48, rngs=rngs)
        return nnx.Sequential(hidden, nnx.relu, HEADS[head](rank, rngs))

    return build_nnx(make)


@pytest.mark.parametrize("rank", [2, 16])
@pytest.mark.parametrize("head", HEADS)
def test_a_lora_head_is_read_whole(head, rank):
    model = adapted(head, rank)
    found = jaxuq.capture(model)(X).layers["logits:input"]
    close(found, nnx.relu(model.layers[0](X)))


W = {
    "in": normal(4, 48),
    "out": normal(48, 10),
    "a": normal(48, 16),
    "b": normal(16, 10),
}


@pytest.mark.parametrize(
    ("head", "width"),
    [
        (lambda w, h: h @ w["out"] + 0.5 * (h @ w["a"]) @ w["b"], 48),
        (lambda w, h: nn.gelu(h @ w["a"]) @ w["b"] + h @ w["out"], 48),
        (lambda w, h: h @ w["a"][:, :2] @ w["b"][:2], 48),
        (lambda w, h: nn.gelu(h @ w["a"]) @ w["b"], 16),
        (lambda w, h: h @ w["a"] @ w["b"], 16),
    ],
)
def test_an_adapter_is_told_from_a_last_hidden_layer(head, width):
    forward = jaxuq.capture(lambda w, x: head(w, nn.relu(x @ w["in"])), W)
    assert widths(forward, X)["logits:input"] == width


def test_a_guard_fitted_on_the_bottleneck_still_reads_it():
    forward = jaxuq.capture(adapted("LoRALinear", 2))
    guard = jaxuq.guard(forward, detector_of(**{"logits:input": 2}))
    assert jax.eval_shape(guard, X).score.shape == (5,)


class Pointwise(eqx.Module):
    linear: eqx.nn.Linear
    over_positions: object = eqx.field(static=True)

    def __call__(self, x, key=None):
        return jax.nn.relu(self.over_positions(self.linear, x))


OVER_POSITIONS = {
    "in_axes": lambda f, x: jax.vmap(f, in_axes=1, out_axes=1)(x),
    "transposed": lambda f, x: jax.vmap(f)(x.T).T,
    "einsum": lambda f, x: jnp.einsum("oc,cl->ol", f.weight, x) + f.bias[:, None],
}


def signal_model(way):
    def make():
        blocks = [
            Pointwise(eqx.nn.Linear(*sizes, key=KEY), OVER_POSITIONS[way])
            for sizes in [(8, 24), (24, 32)]
        ]
        head = [eqx.nn.Lambda(lambda x: x.mean(1)), eqx.nn.Linear(32, 10, key=KEY)]
        return eqx.nn.Sequential([eqx.nn.Conv1d(2, 8, 1, key=KEY), *blocks, *head])

    return build(make)


@pytest.mark.parametrize("length", [50, 24])
@pytest.mark.parametrize("way", OVER_POSITIONS)
def test_a_linear_layer_over_positions_keeps_the_channels_first(way, length):
    model, x = signal_model(way), normal(5, 2, length)
    layers = jaxuq.capture(model, layers="layers/*")(x).layers
    for i in (1, 2):
        close(layers[f"layers/{i}"], jax.vmap(model[: i + 1])(x).mean(2))


def test_a_guard_fitted_on_the_positions_still_reads_them():
    forward = jaxuq.capture(signal_model("in_axes"))
    guard = jaxuq.guard(forward, detector_of(**{"layers/1": 50}))
    assert jax.eval_shape(guard, normal(5, 2, 50)).score.shape == (5,)


class MixerBlock(eqx.Module):
    """Tolstikhin et al. (2021), on `[channels, patches]`."""

    tokens: eqx.nn.MLP
    channels: eqx.nn.MLP

    def __call__(self, x, key=None):
        x = (x + jax.vmap(self.tokens)(x)).T
        return (x + jax.vmap(self.channels)(x)).T


def test_an_mlp_mixer_is_pooled_over_its_patches():
    def make():
        block = MixerBlock(*(eqx.nn.MLP(n, n, 7, 1, key=KEY) for n in (9, 6)))
        patches = eqx.nn.Lambda(lambda x: x.reshape(6, 9))
        head = [eqx.nn.Lambda(lambda x: x.mean(1)), eqx.nn.Linear(6, 3, key=KEY)]
        stem = eqx.nn.Conv2d(1, 6, 2, stride=2, key=KEY)
        return eqx.nn.Sequential([stem, patches, block, block, *head])

    forward = jaxuq.capture(build(make), layers="layers/*")
    assert list(widths(forward, normal(5, 1, 6, 6)).values()) == [6] * 5 + [3]


def test_token_mixing_on_the_inputs_leaves_their_channels_last():
    def apply(w, x):
        mixed = x + (x.swapaxes(1, 2) @ w["a"] @ w["a"].T).swapaxes(1, 2)
        return jaxuq.tap("mixed", mixed).mean(1) @ w["b"]

    forward = jaxuq.capture(apply, W, layers="mixed")
    assert widths(forward, normal(5, 48, 16)) == {"mixed": 16}


def test_a_convolution_over_the_frames_of_a_video():
    def call(conv, video):
        return jaxuq.tap("frames", jax.vmap(conv)(video)).mean((0, 2, 3))

    conv = build(lambda: eqx.nn.Conv2d(1, 6, 2, key=KEY))
    forward = jaxuq.capture(conv, layers="frames", call=call)
    rows = forward(normal(5, 7, 1, 4, 4))
    close(rows.layers["frames"], rows.logits)


EXPERTS = {"router": normal(4, 3), "experts": normal(3, 4, 4), "head": normal(4, 3)}


def experts(route):
    def apply(w, x):
        tokens = x.reshape(-1, 4)
        mixed = route(tokens, tokens @ w["router"], w["experts"])
        return mixed.reshape(x.shape).mean(1) @ w["head"]

    return jaxuq.capture(apply, EXPERTS, layers="logits:input")


def by_cumsum(tokens, gates, weights):
    chosen = jax.nn.one_hot(gates.argmax(1), 3, dtype=jnp.int32)
    kept = chosen * (chosen.cumsum(0) <= len(tokens) // 3)
    return jnp.einsum("te,td,edf->tf", kept.astype(tokens.dtype), tokens, weights)


def by_sorting(tokens, gates, weights):
    chosen = gates.argmax(1)
    order, counts = jnp.argsort(chosen), jnp.bincount(chosen, length=3)
    rank = jnp.argsort(order) - (counts.cumsum() - counts)[chosen]
    return jnp.where(rank[:, None] < 4, tokens @ weights[0], 0)


def by_experts_choice(tokens, gates, weights):
    _, chosen = jax.lax.top_k(gates.T, 2)
    return jnp.zeros_like(tokens).at[chosen].add(tokens[chosen] @ weights)


def dropless(tokens, gates, weights):
    chosen = gates.argmax(1)
    order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=3)
    mixed = jax.lax.ragged_dot(jnp.take(tokens, order, 0), weights, sizes)
    return mixed[jnp.argsort(order)]


def over_all_tokens(tokens, gates, weights):
    return tokens @ weights[0] / (gates > 0).sum()


@pytest.mark.parametrize("route", [by_cumsum, by_sorting, over_all_tokens])
def test_counts_over_the_batch_are_pointed_out(route):
    with pytest.warns(jaxuq.InputWarning, match="depend on the other rows.*capacity"):
        widths(experts(route), normal(5, 6, 4))


def test_experts_that_choose_their_tokens_are_refused():
    with pytest.raises(InputError, match=r"other rows.*'top_k'"):
        experts(by_experts_choice)(normal(5, 6, 4))


def test_experts_that_drop_no_token_are_accepted():
    forward, x = experts(dropless), normal(5, 6, 4)
    close(forward(x[::-1]).logits[::-1], forward(x).logits)


def test_the_advice_to_run_each_row_alone_works():
    def apply(w, x):
        tokens = x.reshape(-1, 4)
        mixed = by_cumsum(tokens, tokens @ w["router"], w["experts"])
        return mixed.reshape(x.shape).mean(1) @ w["head"]

    def call(model, x):
        return jax.vmap(lambda r: model(r[None])[0])(x)

    forward, x = jaxuq.capture(apply, EXPERTS, call=call), normal(5, 6, 4)
    close(forward(x[::-1]).logits[::-1], forward(x).logits)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("op", [nn.Fp8DirectDotGeneralOp, nn.Fp8DotGeneralOp])
def test_fp8_only_records_the_largest_value(op):
    layers = [nn.Dense(8, dot_general_cls=op), nn.relu, nn.Dense(3, dot_general_cls=op)]
    model = nn.Sequential(layers)
    variables = init(model, X)
    variables |= {
        k: jax.tree.map(lambda x: np.full_like(x, 8), v)
        for k, v in variables.items()
        if k != "params"
    }
    rows = jaxuq.capture(model, variables)(X)
    close(rows.logits, jax.jit(model.apply)(variables, X))
    hidden = np.maximum(rows.layers["layers_0"], 0)
    np.testing.assert_allclose(rows.layers["logits:input"], hidden, rtol=0.1, atol=1e-3)


def test_statistics_that_a_loop_only_reports_are_allowed():
    def apply(w, x):
        def step(h, row):
            return jnp.tanh(h + row @ w["experts"][0]), h.mean()

        return jax.lax.scan(step, x[:, 0], x.swapaxes(0, 1))[0] @ w["head"]

    assert widths(jaxuq.capture(apply, EXPERTS), normal(5, 6, 4))["logits:input"] == 4


def test_advice_names_the_models_own_flag():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, deterministic=False):
            return nn.Dropout(0.5)(x, deterministic)

    with pytest.raises(InputError, match=r"model\(x, deterministic=True\)"):
        jaxuq.capture(Model(), {})(X)
