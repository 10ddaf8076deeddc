"""Reads the `labels` option against the classes of the data."""

from functools import lru_cache

from lightning_evalkit.messages import listed


@lru_cache(16)
def label_indices(labels: tuple[int | str, ...], class_names: tuple[str, ...], ignored: int | None) -> tuple[int, ...]:
    """The index of each of `labels`, in their order. `ignored` is the class of `ignore_index`."""
    index_of = {name: index for index, name in enumerate(class_names)}
    indices = [index_of.get(label, -1) if isinstance(label, str) else label for label in labels]
    unknown = [label for label, index in zip(labels, indices, strict=True) if not 0 <= index < len(class_names)]
    if unknown:
        raise ValueError(
            f"labels has {listed(unknown)}, but the classes are {listed(class_names)}. Give indices from 0 to "
            f"{len(class_names) - 1}, or names from class_names."
        )
    if len(set(indices)) < len(indices):
        raise ValueError(f"labels has {listed(labels)}, so a class is there by index and by name. List each once.")
    if ignored in indices:
        raise ValueError(
            f"labels lists the class {class_names[ignored]!r}, but ignore_index={ignored} drops its rows. "
            "Remove it from labels, or remove ignore_index."
        )
    return tuple(indices)
