"""Recognises another library's classes by name, without importing them."""


def is_a(value: object, class_name: str) -> bool:
    """`isinstance` for a class that can come from several packages, or that is private."""
    return any(base.__name__ == class_name for base in type(value).__mro__)
