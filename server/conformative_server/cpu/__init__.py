def platform() -> None:
    return None
