"""Keras 3 models on the JAX back end."""

import importlib
import os
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from networks import (
    close,
    names,
    normal,
)

import jaxuq
from jaxuq._core.types import InputError

os.environ["KERAS_BACKEND"] = "jax"
keras = importlib.import_module("keras")  # It reads its back end when imported.
X = normal(5, 4)

# That a layer drops its mask, as it does uncaptured too.
KERAS_WARNS_OF_MASKS = pytest.mark.filterwarnings("ignore::UserWarning:keras")


def seeded(model):
    model.set_weights([np.abs(normal(*w.shape)) / 2 for w in model.weights])
    return model


def dense(width, name, activation=None):
    return keras.layers.Dense(width, activation, kernel_initializer="zeros", name=name)


@pytest.fixture
def model():
    norm = keras.layers.BatchNormalization(name="norm")
    trunk = keras.Sequential([dense(6, "hidden", "relu"), norm], name="trunk")
    inputs = keras.Input((4,))
    dropped = keras.layers.Dropout(0.5, name="drop")(trunk(inputs))
    return seeded(keras.Model(inputs, dense(3, "head")(dropped)))


def test_layers_have_their_own_names(model):
    listed = jaxuq.list_layers(model, inputs=X)
    assert list(listed) == ["trunk/hidden", "trunk/norm", "trunk", "drop", "head"]
    assert names(jaxuq.capture(model), X) == {"trunk", "logits:input", "input"}
    rows = jaxuq.capture(model, layers=["trunk/hidden", "logits:input"])(X)
    kernel, bias, scale, shift, mean, variance = model.get_layer("trunk").get_weights()
    hidden = np.maximum(X @ kernel + bias, 0)
    close(rows.layers["trunk/hidden"], hidden)
    close(
        rows.layers["logits:input"],
        (hidden - mean) / np.sqrt(variance + 1e-3) * scale + shift,
    )
    close(rows.logits, model(X))


def test_the_model_is_neither_changed_nor_followed(model):
    call, logits = keras.Layer.__call__, np.asarray(model(X))
    forward = jaxuq.capture(model)
    model.set_weights([w + 1 for w in model.get_weights()])
    close(forward(X).logits, logits)
    assert keras.Layer.__call__ is call
    assert not np.allclose(model(X), logits)


def test_training_mode_is_refused(model):
    with pytest.raises(InputError, match=r"training mode.*training=False"):
        jaxuq.capture(model)(X, training=True)


def test_channels_first():
    convolution = keras.layers.Conv2D(4, 1, data_format="channels_first", name="conv")
    layers = [
        keras.Input((4, 4, 4)),
        convolution,
        keras.layers.Flatten(),
        dense(3, "head"),
    ]
    model, x = seeded(keras.Sequential(layers)), normal(4, 4, 4, 4)
    kernel, bias = convolution.get_weights()
    found = jaxuq.capture(model, layers="conv")(x).layers["conv"]
    close(found, x.mean((2, 3)) @ kernel[0, 0] + bias)


@KERAS_WARNS_OF_MASKS
def test_a_recurrent_model_with_keras_masks():
    words = keras.layers.Embedding(9, 4, mask_zero=True, name="words")
    layers = [
        keras.Input((3,), dtype="int32"),
        words,
        keras.layers.SimpleRNN(5, name="rnn"),
        dense(3, "head"),
    ]
    model, tokens = (
        seeded(keras.Sequential(layers)),
        np.array([[1, 2, 0], [3, 0, 0], [4, 5, 6]]),
    )
    rows = jaxuq.capture(model)(tokens)
    assert set(rows.layers) == {"rnn", "logits:input"}
    close(rows.logits, model(tokens))


def test_bad_input_names_the_fix(model):
    for arguments in [(model, model.weights), (keras.Sequential([dense(3, "head")]),)]:
        with pytest.raises(InputError, match="model alone, once it is built"):
            jaxuq.capture(*arguments)


def padded(length):
    return np.pad([[1, 2, 0], [3, 0, 0], [4, 5, 6]], ((0, 0), (0, length - 3)))


def sentences(*after):
    words = keras.layers.Embedding(9, 4, mask_zero=True, name="words")
    hidden = [dense(4, f"dense{i}", "relu") for i in range(3)]
    inputs = keras.Input((None,), dtype="int32")
    return seeded(keras.Sequential([inputs, words, *hidden, *after, dense(3, "head")]))


@pytest.mark.parametrize("how", ["mean", "last"])
def test_the_models_own_mask_is_used(how):
    model = sentences(keras.layers.GlobalAveragePooling1D())
    forward = jaxuq.capture(model, layers=["*", "dense1:input"], pool=how)
    short, long = forward(padded(4)), forward(padded(12))
    jax.tree.map(close, short, long)
    table = model.get_layer("words").get_weights()[0]
    close(long.layers["words"][0], table[1:3].mean(0) if how == "mean" else table[2])


def test_a_given_mask_replaces_the_models_own():
    model, tokens = sentences(keras.layers.GlobalAveragePooling1D()), padded(4)
    rows = jaxuq.capture(model, layers="words", mask=lambda x: x >= 0)(tokens)
    close(rows.layers["words"], model.layers[0].get_weights()[0][tokens].mean(1))


def test_a_tagger_of_masked_measurements_marks_its_padding():
    recurrent = keras.layers.GRU(4, return_sequences=True, name="gru")
    layers = [keras.Input((4, 2)), keras.layers.Masking(), recurrent, dense(3, "head")]
    x = normal(3, 4, 2) * (padded(4) != 0)[..., None]
    rows = jaxuq.capture(seeded(keras.Sequential(layers)), pool=None)(x)
    np.testing.assert_array_equal(rows.mask, padded(4) != 0)


def test_each_of_two_texts_has_its_own_mask():
    texts = [keras.Input((4,), dtype="int32") for _ in range(2)]
    words = keras.layers.Embedding(9, 4, mask_zero=True, name="words")
    pooled = [keras.layers.GlobalAveragePooling1D()(words(x)) for x in texts]
    model = seeded(keras.Model(texts, dense(3, "head")(keras.ops.hstack(pooled))))
    layers = jaxuq.capture(model, layers=["words*", "logits:input"])(
        [padded(4), padded(4)[::-1]]
    ).layers
    both = np.stack([layers["words#0"], layers["words#1"]], 1)  # In Keras's order.
    close(np.sort(both, 1), np.sort(layers["logits:input"].reshape(3, 2, 4), 1))


@pytest.mark.parametrize("name", ["RandomFlip", "RandomTranslation"])
def test_augmentation_is_off_as_in_predict(name):
    augment = getattr(keras.layers, name)(*(() if name == "RandomFlip" else (0.5, 0.5)))
    layers = [augment, keras.layers.Flatten(), dense(4, "hidden"), dense(3, "head")]
    model = seeded(keras.Sequential([keras.Input((4, 4, 1)), *layers]))
    x = normal(5, 4, 4, 1)
    close(jaxuq.capture(model)(x).logits, model.predict(x, verbose=0))


@KERAS_WARNS_OF_MASKS
@pytest.mark.parametrize("way", ["backwards", "unrolled", "both ways"])
def test_padding_changes_no_layer_that_runs_backwards(way):
    def layers(length):
        options = {"go_backwards": way != "both ways", "unroll": way == "unrolled"}
        rnn = keras.layers.LSTM(2, return_sequences=True, name="rnn", **options)
        rnn = keras.layers.Bidirectional(rnn, name="rnn") if way == "both ways" else rnn
        words = keras.layers.Embedding(9, 4, mask_zero=True, name="words")
        ends = [dense(4, "after"), keras.layers.GlobalMaxPooling1D(), dense(3, "head")]
        inputs = keras.Input((length,), dtype="int32")
        model = seeded(keras.Sequential([inputs, words, rnn, *ends]))
        forward = jaxuq.capture(model, layers=["rnn", "after"])
        return forward(padded(length)).layers

    jax.tree.map(close, layers(3), layers(5))


def test_a_table_is_read_as_predict_reads_it(model):
    table = pd.DataFrame(X, columns=list("abcd"), index=[9, 7, 5, 3, 1])
    mixed = table.assign(a=table["a"] > 0, b=pd.array([1, 2, 3, 4, 5], "Int64"))
    forward = jaxuq.capture(model)
    close(forward(table).logits, model.predict(table, verbose=0))
    close(forward(mixed).logits, forward(mixed.to_numpy(np.float32)).logits)
    close(jaxuq.capture(model, batch_size=2)(table).logits, forward(X).logits)
    with pytest.raises(InputError, match=r"DataFrame must hold numbers.*Encode"):
        forward(table.assign(a="text"))


@pytest.mark.slow
def test_layers_that_are_nnx_modules():
    code = """if True:
        import keras, numpy as np, jaxuq
        from flax import nnx

        layers = keras.layers
        hidden = layers.Dense(6, "relu", name="hidden")
        norm = layers.BatchNormalization(name="norm")
        stack = [keras.Input((4,)), hidden, norm, layers.Dropout(0.5), layers.Dense(3)]
        model, x = keras.Sequential(stack), np.eye(5, 4, dtype="float32")
        assert isinstance(model, nnx.Module)
        rows, expected = jaxuq.capture(model)(x), model(x)
        np.testing.assert_allclose(rows.logits, expected, atol=1e-5)
        np.testing.assert_allclose(rows.layers["norm"], norm(hidden(x)), atol=1e-5)
    """
    environment = os.environ | {"KERAS_NNX_ENABLED": "true"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
