"""Planning `csrc/weight_only_mma.cu`, for a few tokens. Tuned on an H100 and an H200."""

from typing import NamedTuple

from narrowlab.numerics.sizes import ceil_div, next_power_of_two
from narrowlab.ops.decoding.product import Decoder, Product, Routing, launch
from narrowlab.ops.dispatch import require
from narrowlab.runtime.builder import PlanBuilder

MOST_TOKENS = 2**16 - 1  # a grid has no more rows


class Share(NamedTuple):
    """Of a block."""

    strips: int  # of eight rows
    warps: int  # that split K
    depth: int  # the steps that each keeps in flight


def streamed(plan: PlanBuilder, product: Product) -> None:
    product.require_runs()
    m, decoder = product.y.shape[0], product.weight.decoder
    strips = [ceil_div(slots(part), 8) for part in product.parts]
    strips, sms = [2 * strips[0]] if product.is_gated else strips, plan.target.multiprocessors
    if routing := product.routing:
        tokens, groups = routing.tokens, routing.count(m)
        require(groups <= MOST_TOKENS, f"takes at most {MOST_TOKENS} groups of tokens")
        share = _routed(decoder, routing, strips[0] * groups, sms)
    else:
        require(m <= MOST_TOKENS, f"takes at most {MOST_TOKENS} tokens")
        tokens = min(max(next_power_of_two(m), 8 if decoder.table_bytes else 2), 32)
        choose = _with_table if decoder.table_bytes else _chained if product.chain else _plain
        share, groups = choose(decoder, tokens, sum(strips), sms), ceil_div(m, tokens)
    sums = share.warps * max(tokens, 8) * (16 * ceil_div(share.strips, 2) + 4)
    grid = sum(ceil_div(count, share.strips) for count in strips), groups
    room = max(4 * sums, decoder.table_bytes)
    launch(plan, "mma", product, grid, 32 * share.warps, room, tokens=tokens, **share._asdict())


def slots(product: Product) -> int:
    """The outputs that `row_in_slot` walks over. NVFP4's come in the scales' bands of 128."""
    n = product.y.shape[1]
    return n + (-n % 128 if product.weight.decoder.name == "nvfp4" else 0)


def _plain(decoder: Decoder, tokens: int, all_strips: int, sms: int) -> Share:
    """K is split until every multiprocessor has enough warps."""
    all_tiles, steps = ceil_div(all_strips, 2), ceil_div(decoder.k, 4 * decoder.run)

    def warps_for(per_sm: int, blocks: int, least: int, most: int) -> int:
        wanted = next_power_of_two(min(ceil_div(per_sm * sms, blocks), steps))
        return max(least, min(wanted, most))

    if tokens <= 4:
        # A small layer is all asked for at once: a step a warp, or two where x is larger.
        warps = max(next_power_of_two(steps if steps <= 8 else ceil_div(2 * steps, tokens)), 2)
        if decoder.name in ("nvfp4", "int4") and warps <= 16 and all_tiles * warps <= 32 * sms:
            return Share(2, warps, 2)
        per_sm = 16 if decoder.bits == 8 else 15 if decoder.name == "nvfp4" else 12
        warps = warps_for(per_sm, all_tiles, 2, 16)
        # Four steps in flight cost registers, which must not push blocks into a second wave.
        return Share(2, warps, 4 if all_tiles * warps <= 16 * sms or steps <= 4 * warps else 2)
    # x is now most of what a warp loads, so tiles share it where there are enough of them.
    if sms < all_tiles <= 2 * sms and tokens <= 16 and steps >= 16:  # a block a multiprocessor
        is_wide = tokens * decoder.run * decoder.operand_bytes > 512  # x, in registers
        return Share(4, 16, 1 if is_wide and steps > 32 else 2)
    tiles = 2 if all_tiles > 2 * sms else 1
    return Share(
        2 * tiles, warps_for(8, ceil_div(all_tiles, tiles), 4, 8), 2 if tokens <= 16 else 1
    )


def _chained(decoder: Decoder, tokens: int, all_strips: int, sms: int) -> Share:
    """K is split among as many warps as fit one wave. Tuned on an H200, in an 8B model's step."""
    all_tiles, steps = ceil_div(all_strips, 2), ceil_div(decoder.k, 4 * decoder.run)

    def warps_for(per_sm: int, blocks: int, least: int = 2) -> int:
        fitting = next_power_of_two(per_sm * sms // blocks + 1) // 2
        return max(least, min(fitting, next_power_of_two(steps), 16))

    if tokens <= 4 and decoder.bits == 4:
        return Share(2, warps_for(16, all_tiles), 4)
    if tokens <= 4:
        return Share(2, warps_for(32, all_tiles, 8 if decoder.name == "dense" else 2), 2)
    # x is now most of what a warp loads, so up to four tiles share it.
    tiles = min(ceil_div(all_tiles, sms), 4)
    warps = warps_for(16 if tiles < 4 else 8, ceil_div(all_tiles, tiles))
    return Share(2 * tiles, warps, 1 if warps == 16 and decoder.bits == 4 else 2)


def _routed(decoder: Decoder, routing: Routing, all_strips: int, sms: int) -> Share:
    """Tuned on an H100, on the experts of Qwen3-30B-A3B."""
    steps = ceil_div(decoder.k, 4 * decoder.run)
    if routing.kind == "each":
        return _chained(decoder, 2, all_strips, sms)
    if routing.kind == "mixed":
        return Share(2, routing.top_k * min(16 // routing.top_k, steps), 2)
    # Blocks are many, and their warps share K only so far that each has about four steps.
    warps = max(2, min(next_power_of_two(ceil_div(steps, 4)), 4))
    return Share(4, warps, 2 if routing.tokens <= 16 else 1)


def _with_table(decoder: Decoder, tokens: int, all_strips: int, sms: int) -> Share:
    """Each block fills its own: one a multiprocessor, unless that would take too many strips."""
    waves = ceil_div(all_strips, 4 * sms)
    strips = ceil_div(all_strips, sms * waves)
    if tokens <= 8 and waves == 1 and 2048 < decoder.k <= 3072:  # all of it is asked for at once
        return Share(strips, 12, 2)
    if tokens <= 8:
        return Share(strips, *((16, 2) if waves == 1 and decoder.k > 4096 else (8, 3)))
    # x now takes most of the registers.
    return Share(strips, *((12 if waves == 1 else 8, 2) if tokens == 16 else (8, 1)))
