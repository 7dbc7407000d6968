"""The stated limits. Input past one is refused before any work; docs/input.md gives the reasons."""

MAX_PIXELS = 160_000_000
MAX_ASPECT_RATIO = 100
MAX_CLASSES = 50_000
MAX_NAME_LENGTH = 255
MAX_IMAGE_SIZE = 1024
MAX_BASIS_BYTES = 4 * 2**30
MAX_JSON_BYTES = 256 * 2**20
MAX_SENTENCE_LENGTH = 1_000_000
