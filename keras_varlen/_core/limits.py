"""The largest sizes that arguments may ask for. Beyond them, a slip would exhaust the memory."""

STEPS = 2**28  # An hour and a half of sound at 48 kHz
DECODED_STEPS = 2**20
MASKED_STEPS = 2**14  # For a stream whose model builds a mask of all pairs of steps

BY_ARGUMENT = {
    "batch_size": 2**24,
    "beam_width": 2**14,
    "boundaries": STEPS,
    "buffer_size": 2**28,
    "lengths": STEPS,
    "max_length": STEPS,
    "max_shapes": 2**10,
    "max_tokens": 2**32,
    "multiple_of": STEPS,
    "num_shards": 2**16,
    "total_length": STEPS,
    "width": STEPS,
}
