"""PyTorch modules, against their own passes and against the same networks in JAX."""

import collections
import copy
import os
import subprocess
import sys
import threading
from pathlib import Path

import flax.linen as linen
import jax
import numpy as np
import pandas as pd
import pytest
from networks import close, normal
from support import ROOT

import jaxuq
from jaxuq import InputError, InputWarning
from jaxuq._core.types import fingerprint_of
from jaxuq._data.origin.weights import differ

torch = pytest.importorskip("torch", reason="`./launch.sh pytorch` installs it.")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.slow  # Importing PyTorch's tracing takes seconds.

X = torch.tensor(normal(5, 4))
IDS = torch.tensor([[4, 7, 0, 0, 0], [2, 5, 9, 7, 1], [3, 3, 8, 0, 0]])
REAL = (IDS != 0).long()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def same(found, expected):
    close(np.asarray(found), expected.detach().numpy())


def mean(x, real):
    return (x * real[..., None]).sum(1) / real.sum(1, keepdim=True)


def perceptron():
    first = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout()
    return nn.Sequential(*first, nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))


class Custom(nn.Module):
    """Its `forward` is `function(self, ...)`, and its `parts` are its submodules."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Encoder(nn.Module):
    def __init__(self, read=lambda x: x[:, 0]):
        super().__init__()
        block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.embed, self.head, self.read = nn.Embedding(10, 8), nn.Linear(8, 3), read
        self.body = nn.TransformerEncoder(block, 3)

    def forward(self, ids, attention_mask):
        x = self.body(self.embed(ids), src_key_padding_mask=attention_mask == 0)
        return {"logits": self.head(self.read(x)), "hidden": x}

    def first_block(self, ids, real):
        block = self.eval().body.layers[0]
        return block(self.embed(ids), src_key_padding_mask=real == 0)


def test_layers_are_those_of_the_same_network_in_jax():
    sizes = range(2, 9)
    ours = nn.Sequential(
        *(nn.Sequential(nn.Conv2d(n, n + 1, 2), nn.Tanh()) for n in sizes)
    )
    head = nn.Linear(9, 3)
    model = Custom(lambda m, x: m.head(m.body(x).mean((2, 3))), body=ours, head=head)

    class Stage(linen.Module):
        conv: nn.Conv2d

        def __call__(self, x):
            kernel, bias = (w.detach().numpy() for w in self.conv.parameters())
            x = jax.lax.conv(x.transpose(0, 3, 1, 2), kernel, (1, 1), "VALID")
            return linen.tanh(x.transpose(0, 2, 3, 1) + bias)

    class Twin(linen.Module):
        @linen.compact
        def __call__(self, x):
            for i, stage in enumerate(ours):
                x = Stage(stage[0], name=f"body/{i}")(x)
            return (
                x.mean((1, 2)) @ head.weight.detach().numpy().T + head.bias.tolist()[0]
            )

    x = normal(3, 2, 10, 12)
    expected = jaxuq.capture(Twin(), {})(x.transpose(0, 2, 3, 1)).layers
    found = jaxuq.capture(model)(torch.tensor(x)).layers
    expected = {k.replace("body/6", "body"): x for k, x in expected.items()}
    assert set(found) == set(expected)
    assert len(found) == 5
    for name, layer in expected.items():
        close(found[name], layer)


def test_it_runs_in_evaluation_mode_and_leaves_the_module_as_it_was():
    model = perceptron()
    model[4].eval()
    state, modes = (
        copy.deepcopy(model.state_dict()),
        [x.training for x in model.modules()],
    )
    rows = jaxuq.capture(model, layers=["1", "6:input", "input"])(
        X.clone().requires_grad_()
    )
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        jaxuq.capture(model)(X[:, :3])
    assert modes == [x.training for x in model.modules()]
    assert not any(x._forward_hooks or x._forward_pre_hooks for x in model.modules())
    assert torch.is_grad_enabled()
    assert torch.backends.mha.get_fastpath_enabled()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    same(rows.logits, model.eval()(X))
    same(rows.layers["1"], model[:2](X))  # Before the ReLU wrote over it
    same(rows.layers["6:input"], model[:6](X))
    same(rows.layers["input"], X)


def test_names_shapes_and_taps():
    def forward(m, x):
        x = jaxuq.tap("between", m.shared(x).tanh())
        return m.head(m.rnn(m.shared(x))[0][:, -1])

    parts = {"shared": nn.Linear(4, 4), "rnn": nn.GRU(4, 6, batch_first=True)}
    model, x = Custom(forward, **parts, head=nn.Linear(6, 3)), torch.randn(2, 7, 4)
    assert jaxuq.list_layers(model, inputs=x) == {
        **dict.fromkeys(["shared#0", "between", "shared#1"], (2, 7, 4)),
        **{"rnn.0": (2, 7, 6), "rnn.1": (1, 2, 6), "head": (2, 3)},
    }
    captured = jaxuq.capture(
        model, layers=["between", "shared#1", "rnn.1"], pool="last"
    )
    for x in (torch.randn(2, 7, 4), torch.randn(1, 3, 4)):
        layers, between = captured(x).layers, model.shared(x).tanh()
        same(layers["between"], between[:, -1])
        same(layers["shared#1"], model.shared(between)[:, -1])
        same(layers["rnn.1"], model.rnn(model.shared(between))[1][0])
    with pytest.raises(InputError, match=r"No layer matches 'rnn/cell'.*shared#0"):
        jaxuq.capture(model, layers="rnn/cell")(x)


def test_maps_of_any_rank_and_order_are_pooled_by_their_channels():
    def forward(m, x):  # As many steps as channels, so that no shape tells them apart
        x = m.norm(m.conv(x).transpose(1, 2))
        return m.head(m.lstm(x.transpose(0, 1))[0][-1])

    parts = {"conv": nn.Conv1d(2, 6, 1), "norm": nn.LayerNorm(6), "lstm": nn.LSTM(6, 6)}
    model, x = Custom(forward, **parts, head=nn.Linear(6, 3)), torch.randn(6, 2, 6)
    layers = jaxuq.capture(model, layers=["conv", "norm", "lstm.0"], pool="max")(
        x
    ).layers
    normed = model.norm(model.conv(x).mT)
    same(layers["conv"], model.conv(x).amax(2))
    same(layers["norm"], normed.amax(1))
    same(layers["lstm.0"], model.lstm(normed.transpose(0, 1))[0].amax(0))


def test_frames_that_are_folded_into_the_batch():
    def forward(m, x):
        return m.head(m.conv(x.flatten(0, 1)).mean(2).unflatten(0, x.shape[:2]).mean(1))

    model = Custom(forward, conv=nn.Conv1d(2, 6, 2), head=nn.Linear(6, 3))
    captured = jaxuq.capture(model, layers="conv")
    for x in (torch.randn(3, 4, 2, 5), torch.randn(2, 7, 2, 9)):
        expected = torch.stack([model.conv(video).mean((0, 2)) for video in x])
        same(captured(x).layers["conv"], expected)


@pytest.mark.parametrize("form", ["position", "keyword", "mapping"])
def test_sequences_are_pooled_by_their_attention_mask(form):
    model = Encoder()
    call = (lambda m, batch: m(**batch)) if form == "mapping" else None
    forward = jaxuq.capture(model, call=call, batch_size=2)

    def layers(ids, real):
        named = collections.UserDict(ids=ids, attention_mask=real)
        args = {"position": (ids, real), "keyword": (), "mapping": (named,)}[form]
        return forward(*args, **({} if args else named)).layers

    found, longer = layers(IDS, REAL), layers(F.pad(IDS, (0, 3)), F.pad(REAL, (0, 3)))
    assert set(found) == {"body/layers/0", "body/layers/1", "body", "logits:input"}
    same(found["body/layers/0"], mean(model.first_block(IDS, REAL), REAL))
    same(found["logits:input"], model(IDS, REAL)["hidden"][:, 0])
    jax.tree.map(close, found, longer)


def test_your_own_mask_and_pooling():
    model, kept = Encoder(), REAL * (IDS != 7)
    forward = jaxuq.capture(
        model,
        layers="body/layers/0",
        pool=lambda x, real: x.sum(1),
        mask=lambda ids, real: [real * (ids != 7), ids[:, 0] > 2],
    )
    rows, expected = forward(IDS, REAL), model.first_block(IDS, REAL) * kept[..., None]
    same(rows.layers["body/layers/0"], expected.sum(1))
    np.testing.assert_array_equal(rows.mask, [True, False, True])


def test_padding_that_no_mask_covers_gets_a_message():
    model = Encoder()
    hidden = Custom(
        lambda m, ids, real: m.head(mean(m.body(m.embed(ids)), real)), **model._modules
    )
    with pytest.warns(InputWarning, match="seems to leave out padding"):
        jaxuq.capture(hidden)(IDS, REAL)
    strided = Custom(
        lambda m, ids, attention_mask: m.head(m.conv(m.embed(ids).mT).mean(2)),
        conv=nn.Conv1d(8, 8, 2),
        **model._modules,
    )
    with pytest.warns(InputWarning, match="'conv' has another length"):
        jaxuq.capture(strided)(IDS, attention_mask=REAL)


def test_a_verdict_at_each_position():
    model = Encoder(read=lambda x: x)
    forward = jaxuq.capture(model, pool=None)
    for length in (5, 3):
        ids, real = IDS[:, :length], REAL[:, :length]
        rows, expected = forward(ids, real), model.eval()(ids, real)
        np.testing.assert_array_equal(rows.mask, real)
        same(rows.logits[rows.mask], expected["logits"][real == 1])
        same(rows.layers["logits:input"][rows.mask], expected["hidden"][real == 1])
    segmenter = nn.Sequential(nn.Conv2d(2, 6, 1), nn.ReLU(), nn.Conv2d(6, 3, 1))
    x = torch.randn(2, 2, 4, 5)
    same(
        jaxuq.capture(segmenter, pool=None)(x).logits, segmenter(x).permute(0, 2, 3, 1)
    )


def test_products_with_no_module_and_an_embedding_model():
    def forward(m, x):
        for w in m.weights[:-1]:
            x = F.linear(x, w).tanh()
        return F.linear(F.normalize(x), m.weights[-1]).squeeze()

    model = Custom(forward, weights=nn.ParameterList([*torch.randn(4, 4, 4)]))
    captured = jaxuq.capture(model)
    for x in (X[:1], X):
        rows = captured(x)
        same(rows.layers["weights/0"], F.linear(x, model.weights[0]).tanh())
        same(
            torch.tensor(rows.layers["logits:input"]) @ model.weights[3].detach().T,
            model(x).view(-1, 4),
        )
    encoder = perceptron().eval()
    rows = jaxuq.capture(encoder, call=lambda m, x: [m(x), None][1])(X)
    assert rows.logits is None
    same(rows.layers["6"], encoder(X))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "wrap", [torch.compile, nn.DataParallel, torch.jit.script, nn.Module.double]
)
def test_wrapped_modules_and_other_arrays(wrap):
    model = perceptron().eval()
    expected, forward = model[:6](X), jaxuq.capture(wrap(model))
    for x in (X.numpy(), jax.device_put(X.numpy()), pd.DataFrame(X.numpy())):
        same(forward(x).layers["logits:input"], expected)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (Custom(lambda m, x: F.dropout(x)), r"random numbers.*self\.training"),
        (Custom(lambda m, x: x - x.mean(0)), "other rows of its batch"),
        (
            nn.BatchNorm1d(4, track_running_stats=False),
            "other rows.*running statistics",
        ),
    ],
)
def test_what_evaluation_mode_does_not_turn_off_is_refused(part, message):
    with pytest.raises(InputError, match=message):
        jaxuq.capture(nn.Sequential(nn.Linear(4, 4), part, nn.Linear(4, 3)))(X)


def test_bad_calls_name_the_fix():
    model = perceptron()
    for run, message in [
        (lambda: jaxuq.capture(model, model.state_dict()), "Pass the module alone"),
        (lambda: jaxuq.capture(model.forward), "Pass the model itself"),
        (lambda: jaxuq.capture(model, call=lambda m, x: (m(x), x))(X), "Pick them out"),
        (lambda: jax.jit(jaxuq.capture(model))(X.numpy()), "outside jax.jit"),
        (lambda: jaxuq.capture(model)(X[:0]), "must have rows"),
    ]:
        with pytest.raises(InputError, match=message):
            run()


def test_the_fingerprint_follows_the_weights():
    model = perceptron()
    forward = jaxuq.capture(model)
    before = forward(X)
    halved = jaxuq.capture(copy.deepcopy(model).bfloat16(), layers="0")(X.bfloat16())
    assert not differ(fingerprint_of(before), fingerprint_of(halved))
    for change in (
        lambda: model[0].weight.data.mul_(1.05),
        lambda: model(X),  # In training mode, it updates the running statistics.
        lambda: model.load_state_dict(perceptron().state_dict()),
    ):
        assert len(jaxuq.Activations.concatenate([before, forward(X)])) == 10
        change()
        with pytest.raises(InputError, match="other weights"):
            jaxuq.Activations.concatenate([before, before := forward(X)])


def test_another_threads_pass_is_not_captured():
    def interrupted(m, x):
        if threading.current_thread() is threading.main_thread():
            other = threading.Thread(target=m.body, args=[-x])
            other.start()
            other.join()
        return m.body(x)

    model = Custom(interrupted, body=perceptron().eval())
    same(jaxuq.capture(model, layers="body/0")(X).layers["body/0"], model.body[0](X))


@pytest.mark.parametrize("batch_size", [None, 64])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_verdict_indexes_tensors(by_hand, batch_size):
    model, x, sizes = perceptron().eval(), torch.randn(900, 4), []
    model[0].register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))

    def handwritten(x):
        return jaxuq.Activations({"hidden": model[:6](x)}, model(x))

    forward, y = handwritten if by_hand else jaxuq.capture(model), model(x).argmax(1)
    detector = jaxuq.fit(forward(x[:400]), method=jaxuq.NearestNeighbors())
    detector = jaxuq.calibrate(detector, forward(x[400:750]), keep=0.8)
    x, y = x[750:], y[750:]
    expected = np.asarray(jaxuq.accept(detector, forward(x)))
    sizes.clear()
    verdict = jaxuq.guard(forward, detector, batch_size=batch_size)(x)
    assert max(sizes) == (batch_size or 150)
    assert 90 < expected.sum() < 140
    same(x[verdict.accepted], x[expected.tolist()])
    assert (verdict.prediction == y).tolist() == [True] * 150


def test_distilbert():
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    texts = [
        "Dull.",
        "Great!",
        "I've been waiting for a course like this my whole life.",
    ]

    def tokens(texts):
        return tokenizer(texts, padding=True, return_tensors="pt")

    out, real = (
        model(**tokens(texts), output_hidden_states=True),
        tokens(texts).attention_mask,
    )
    by_text = jaxuq.capture(model, call=lambda m, x: m(**tokens(x)), batch_size=2)
    for rows in (jaxuq.capture(model)(**tokens(texts)), by_text(pd.Series(texts))):
        head = model.pre_classifier(out.hidden_states[-1][:, 0])
        expected = {"pre_classifier": head, "logits:input": head.relu()} | {
            f"distilbert/transformer/layer/{i}": mean(out.hidden_states[i + 1], real)
            for i in (2, 4)
        }
        assert set(rows.layers) == set(expected)
        for key, layer in expected.items():
            same(rows.layers[key], layer)
        same(rows.logits, out.logits)


def test_a_timm_resnet():
    """Its folder is apart, since transformers fails beside a torchvision that does."""
    if not (folder := Path(sys.prefix) / "timm").is_dir():
        pytest.skip("`./launch.sh pytorch` installs timm.")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, folder]))}
    program = ROOT / "tests" / "programs" / "timm_resnet.py"
    subprocess.run([sys.executable, program], env=environment, check=True)
