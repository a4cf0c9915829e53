"""Rounding sizes up. Triton's own helpers cost microseconds a call on the host."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
