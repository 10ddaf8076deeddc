"""For `make test-gpu` where the package's dependencies are not installed: TensorBoard's slower checksum."""

from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c

value = crc32c
