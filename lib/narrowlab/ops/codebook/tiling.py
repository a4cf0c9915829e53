"""How the wgmma kernel divides a product into blocks, and when it should. Fitted on an H200."""

from narrowlab.numerics.sizes import ceil_div

OUTPUTS = 128  # of a block
TOKENS = (64, 104, 128, 256)  # few, since each is a kernel that stalls a call to be compiled
# What decoding costs, in tokens: inside a block, and as a pass of its own before a dense product.
DECODING_INSIDE, DECODING_BEFORE = 80, 250


def _waves(m: int, n: int, sms: int, tokens: int) -> int:
    return ceil_div(ceil_div(m, tokens) * ceil_div(n, OUTPUTS), sms)


def tokens_a_block(m: int, n: int, sms: int) -> int:
    return min(TOKENS, key=lambda tokens: _waves(m, n, sms, tokens) * (DECODING_INSIDE + tokens))


def pays(m: int, n: int, sms: int) -> bool:
    """With thousands of tokens, only if the last wave leaves few multiprocessors idle."""
    if m <= 1280:
        return m > 32
    tokens = tokens_a_block(m, n, sms)
    paid_for = _waves(m, n, sms, tokens) * sms * tokens / ceil_div(n, OUTPUTS)
    return m <= 5120 and paid_for <= m + DECODING_BEFORE
