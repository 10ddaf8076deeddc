"""Recognises another library's classes without importing them."""


def is_a(value: object, class_name: str) -> bool:
    """`isinstance` for a class that can come from several packages, or that is private."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


def all_subclasses(cls: type) -> set[type]:
    """Those that are defined by now, at any depth."""
    found: set[type] = set()
    waiting = [cls]
    while waiting:
        new: set[type] = set(type.__subclasses__(waiting.pop())) - found
        found |= new
        waiting += new
    return found
