"""How much the readers take on. docs/samples.md lists the same figures."""

MIB = 2**20

FOLDER_ENTRIES = 200_000
JSON_BYTES = 256 * MIB
ITERATIONS = 10_000
"""In one file of Polygraphy's."""
TEXT_BYTES = 64 * MIB
UNPACKED_BYTES = 4096 * MIB
"""Of an .npz, by its directory. Reaching a sample means unpacking all that lies before it."""
TENSOR_BYTES = 256 * MIB
"""Of one tensor of one sample, both as stored and in the model's type."""
PIXELS = 80_000_000
HELD_BYTES = 128 * MIB
ALWAYS_HELD = 8
"""Past `HELD_BYTES` no further sample is read, once there are enough to fill a pool."""
