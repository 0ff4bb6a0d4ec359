"""A bounded batch and a bounded time axis."""

import pytest
from keras_checks import assert_close, keras, layers, normal, numbers, sequential, shaken

import mlgraph


def recurrent():
    return [layers.Masking(0.0), layers.Bidirectional(layers.GRU(2, return_sequences=True))]


def convolutional():
    return [layers.Conv1D(3, 3, 2, "same"), layers.BatchNormalization(), layers.GlobalAveragePooling1D()]


def attentive():
    x = keras.Input((None, 4))
    return [keras.Model(x, layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True))]


def step_by_step():
    return [layers.TimeDistributed(layers.BatchNormalization(momentum=0.5))]


@pytest.mark.share(1 / 4)
@pytest.mark.parametrize("parts", [recurrent, convolutional, attentive, step_by_step])
def test_one_compile_serves_every_batch_and_length(parts):
    model = shaken(sequential((None, 4), *parts()))
    model.save("net.keras")
    main = mlgraph.load("net.keras", "reference", bounds={"batch": 4, "x_size_1": 6}).main
    short, long = normal(3, 2, 4), normal(2, 5, 4)
    long[0, 3:] = 0
    for x, training in ((short, True), (long, False)):
        assert_close(main(x, training=training), numbers(model(x, training=training))[0])
    assert main.emit("tensor", short) == main.emit("tensor", long)
    with pytest.raises(mlgraph.InputError, match="past its bound of 6"):
        main(normal(1, 7, 4))
