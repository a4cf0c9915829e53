"""How the wgmma kernel divides a product into blocks, and when it should. Fitted on an H200."""

from functools import lru_cache

from narrowlab.numerics.sizes import ceil_div

OUTPUTS = 128  # of a block
TOKENS = (16, 32, 48, 64, 80, 104, 112, 128, 160, 208, 256)  # each is a kernel to compile
# What decoding costs, in tokens: inside a block, and as a pass of its own before a dense product.
DECODING_INSIDE, DECODING_BEFORE = 80, 250


def _waves(m: int, n: int, sms: int, tokens: int) -> int:
    return ceil_div(ceil_div(m, tokens) * ceil_div(n, OUTPUTS), sms)


@lru_cache(maxsize=4096)
def tokens_a_block(m: int, n: int, sms: int) -> int:
    return min(TOKENS, key=lambda tokens: _waves(m, n, sms, tokens) * (DECODING_INSIDE + tokens))


def pays(m: int, n: int, sms: int) -> bool:
    """With thousands of tokens, only if the last wave leaves few multiprocessors idle."""
    if m <= 1280:
        return m > 32
    tokens = tokens_a_block(m, n, sms)
    paid_for = _waves(m, n, sms, tokens) * sms * tokens / ceil_div(n, OUTPUTS)
    return m <= 5120 and paid_for <= m + DECODING_BEFORE
