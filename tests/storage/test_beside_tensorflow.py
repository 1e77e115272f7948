"""TensorFlow's own client sees what mlshim has just done, and its errors can still be caught."""

import pytest

import mlshim
from mlshim import fs

pytestmark = pytest.mark.tensorflow


def test_tensorflow_sees_each_change_at_once(safe_bucket):
    import tensorflow as tf

    def put(data, mode="wb"):
        with mlshim.open(path, mode) as file:
            file.write(data)

    def seen():
        return tf.io.gfile.GFile(path, "rb").read(), tf.io.read_file(path).numpy()

    path = f"{safe_bucket}/f"
    put(b"1")
    assert seen() == (b"1",) * 2
    put(b"12345")
    assert seen() == (b"12345",) * 2
    put(b"6", "ab")
    assert seen() == (b"123456",) * 2
    fs.rename(path, f"{path}2")
    assert not tf.io.gfile.exists(path) and tf.io.gfile.exists(f"{path}2")
    fs.remove(f"{path}2")
    assert not tf.io.gfile.exists(f"{path}2")


def test_a_missing_checkpoint_is_caught_as_either_error(bucket, run_python):
    source = f"""
        import pickle, mlshim
        mlshim.install()
        import tensorflow as tf
        model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])
        try:
            model.load_weights("{bucket}/none.weights.h5")
        except tf.errors.NotFoundError as exc:
            assert isinstance(exc, FileNotFoundError) and "none.weights.h5" in exc.message
            print(repr(pickle.loads(pickle.dumps(exc))))
    """
    done = run_python(source)
    assert done.stdout.startswith("FileNotFoundError(2,"), done.stderr
