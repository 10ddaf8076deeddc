"""Every use of a private name of Lightning, torch, TensorBoard or fsspec. Look here first after an upgrade."""
