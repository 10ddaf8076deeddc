"""Seeded damage to JSON files, for the tests of their readers."""

import json
import os
import random

# Set FUZZ_CASES=50000 for a long run.
CASES = int(os.environ.get("FUZZ_CASES", 300))

ODD_VALUES = [
    *(None, True, 0, -1, 1, 3, 10**6, 2**63, -(2**63), 10**400, 0.5, 1e-300, 1e308, float("nan"), float("inf")),
    *("", "nan", "inf", "x", "\ud800", "binary", "multilabel", "O", "U999999999", "<u1", "f4", "i8", "x" * 10_000),
    *([], [[]], [None], [-1], [0, 10**12], [10**30], [1, [2]], ["a", 1], [[1, 2], [3, 4]], {}, {"a": {}}),
]


def places(value):
    """Every `(container, key)` in a document. Only the first items of a list count, or numbers would crowd out all."""
    keys = value if isinstance(value, dict) else range(min(len(value), 3)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def damaged_copies(content, seed=0):
    """`CASES` copies of a JSON text, each with damage to its values or to its bytes."""
    generator = random.Random(seed)
    for _ in range(CASES):
        damage = damage_bytes if generator.random() < 0.2 else damage_values
        yield damage(content, generator)


def damage_values(content, generator):
    document = json.loads(content)
    for _ in range(generator.choice([1, 1, 1, 2, 3])):
        everywhere = list(places(document))
        if not everywhere:
            break
        container, key = generator.choice(everywhere)
        action = generator.random()
        if action < 0.2:
            del container[key]
            continue
        other_container, other_key = generator.choice(everywhere)
        replacement = other_container[other_key] if action < 0.4 else generator.choice(ODD_VALUES)
        container[key] = json.loads(json.dumps(replacement))
    return json.dumps(document).encode()


def damage_bytes(content, generator):
    start = generator.randrange(len(content))
    end = generator.choice([start, start + 1, start + 100, len(content)])
    inserted = generator.choice([b"", generator.randbytes(1), b"9" * 30, b"[" * 5000, b'"', b"\\", b"-", b"e999"])
    return content[:start] + inserted + content[end:]
