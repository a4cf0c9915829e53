"""Planning `csrc/weight_only_tiled.cu`, for tens to thousands of tokens."""

from functools import cache
from typing import Any

from narrowlab.ops.decoding.product import Decoder, Product, launch
from narrowlab.ops.decoding.tiling import Tiling, choose, memory
from narrowlab.ops.dispatch import require
from narrowlab.runtime.builder import PlanBuilder
from narrowlab.runtime.device import HOPPER
from narrowlab.runtime.kernel import box_rows
from narrowlab.runtime.target import Target


def tiled(plan: PlanBuilder, product: Product, tiling: Tiling | None = None) -> None:
    product.require_runs()
    (m, n), decoder, target = product.y.shape, product.weight.decoder, plan.target
    rows = n * (2 if product.is_gated else 1)
    tiling = tiling or choose(target, decoder, m, rows)
    if product.routing:
        m = product.routing.count(m) * tiling.tokens
    blocks, sms = tiling.tiles(m, rows) * tiling.split, target.multiprocessors
    if target.capability == HOPPER and tiling.teams * tiling.split == 1:
        blocks = min(blocks, sms - sms % tiling.share)
    threads, shared_bytes, tuning = _shape(target, decoder, tiling)
    box = box_rows(tiling.tokens, m, tiling.share) if target.capability == HOPPER else 0
    launch(plan, "tiled", product, (blocks, 1), threads, shared_bytes, box, **tuning)


@cache
def _shape(target: Target, decoder: Decoder, tiling: Tiling) -> tuple[int, int, dict[str, Any]]:
    room, is_hopper = memory(target, decoder, tiling), target.capability == HOPPER
    require(room, "has too little shared memory")
    assert room is not None
    tuning = tiling._asdict() | {"stage_columns": room.stage_columns, "stages": room.stages}
    tuning |= {"hopper": is_hopper, "room": room.shared_bytes}
    tuning["sums"] = ",".join(f"SUM({5 + i})" for i in range(tiling.tokens // 2))
    threads = 32 * tiling.teams * tiling.team_warps + 128 * is_hopper
    return threads, room.shared_bytes, tuning
