"""A condition for waits that have no other way to end."""


def never() -> bool:
    return False
