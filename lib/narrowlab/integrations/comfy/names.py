"""What ComfyUI calls the parts of diffusers' models, and which of them it holds as one layer."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

# ComfyUI's name, to diffusers' names for its parts in the order of their rows.
Table = dict[str, str]


class Architecture(NamedTuple):
    """Whatever its tables leave out has the same name in both."""

    top: Table
    blocks: dict[str, tuple[str, Table]]  # by diffusers' list: ComfyUI's list, and a block's table
    swapped: tuple[str, ...] = ()  # ComfyUI has the halves of these layers the other way round
    measured: tuple[str, ...] = ()  # it sizes the model by their K, so they cannot be packed
    flags: tuple[tuple[str, str], ...] = ()  # an empty tensor, for an option in diffusers' config
    unused: tuple[str, ...] = ()  # tensors in its files that neither model has

    def rename(self, name: str) -> tuple[str, int, int]:
        """ComfyUI's name for a layer or tensor, its place among the parts, and their number."""
        stem, rest, table = "", name, self.top
        if (block := re.fullmatch(r"(\w+)\.(\d+)\.(.+)", name)) and block[1] in self.blocks:
            blocks, table = self.blocks[block[1]]
            stem, rest = f"{blocks}.{block[2]}.", block[3]
        for theirs, parts in table.items():
            for place, ours in enumerate(parts.split()):
                if f"{rest}.".startswith(f"{ours}."):
                    return stem + theirs + rest.removeprefix(ours), place, len(parts.split())
        return stem + rest, 0, 1

    def groups(self, names: Iterable[str]) -> dict[str, list[str]]:
        """`names`, by ComfyUI's name and in its order."""
        groups = defaultdict(list)
        for name in sorted(names, key=self.rename):
            groups[self.rename(name)[0]].append(name)
        return dict(groups)

    def is_swapped(self, theirs: str) -> bool:
        return theirs in self.swapped or theirs.rpartition(".")[0] in self.swapped


OWN_NAMES = Architecture({}, {})

_Z_BLOCK = {
    "attention.qkv": "attention.to_q attention.to_k attention.to_v",
    "attention.out": "attention.to_out.0",
    "attention.q_norm": "attention.norm_q",
    "attention.k_norm": "attention.norm_k",
}
Z_IMAGE = Architecture(
    {"x_embedder": "all_x_embedder.2-1", "final_layer": "all_final_layer.2-1"},
    {name: (name, _Z_BLOCK) for name in ("layers", "noise_refiner", "context_refiner")},
    measured=("cap_embedder.1",),
    unused=("norm_final.weight",),
)

_FLUX_EMBEDDERS = {"time_in": "timestep", "vector_in": "text", "guidance_in": "guidance"}
_FLUX_TOP = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
} | {
    f"{theirs}.{layer}": f"time_text_embed.{ours}_embedder.linear_{number}"
    for theirs, ours in _FLUX_EMBEDDERS.items()
    for number, layer in ((1, "in_layer"), (2, "out_layer"))
}
_FLUX_DOUBLE = {
    "img_mod.lin": "norm1.linear",
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "img_attn.norm.query_norm.scale": "attn.norm_q.weight",
    "img_attn.norm.key_norm.scale": "attn.norm_k.weight",
    "img_attn.proj": "attn.to_out.0",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mod.lin": "norm1_context.linear",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "txt_attn.norm.query_norm.scale": "attn.norm_added_q.weight",
    "txt_attn.norm.key_norm.scale": "attn.norm_added_k.weight",
    "txt_attn.proj": "attn.to_add_out",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_FLUX_SINGLE = {
    "modulation.lin": "norm.linear",
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
    "norm.query_norm.scale": "attn.norm_q.weight",
    "norm.key_norm.scale": "attn.norm_k.weight",
}
FLUX = Architecture(
    _FLUX_TOP,
    {
        "transformer_blocks": ("double_blocks", _FLUX_DOUBLE),
        "single_transformer_blocks": ("single_blocks", _FLUX_SINGLE),
    },
    swapped=("final_layer.adaLN_modulation.1",),
    measured=("img_in", "txt_in", "vector_in.in_layer"),
)

QWEN_IMAGE = Architecture(
    {}, {}, measured=("img_in",), flags=(("__index_timestep_zero__", "zero_cond_t"),)
)

_WAN_TOP = {
    "time_embedding.0": "condition_embedder.time_embedder.linear_1",
    "time_embedding.2": "condition_embedder.time_embedder.linear_2",
    "time_projection.1": "condition_embedder.time_proj",
    "text_embedding.0": "condition_embedder.text_embedder.linear_1",
    "text_embedding.2": "condition_embedder.text_embedder.linear_2",
    "img_emb.proj.0": "condition_embedder.image_embedder.norm1",
    "img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
    "img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
    "img_emb.proj.4": "condition_embedder.image_embedder.norm2",
    "img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed",
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
}
_WAN_ATTENTION = {
    "q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k",
    "k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k",
}  # fmt: skip
_WAN_BLOCK = {
    "modulation": "scale_shift_table",
    "norm3": "norm2",
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
} | {
    f"{attention}.{theirs}": f"attn{number}.{ours}"
    for number, attention in ((1, "self_attn"), (2, "cross_attn"))
    for theirs, ours in _WAN_ATTENTION.items()
}
WAN = Architecture(_WAN_TOP, {"blocks": ("blocks", _WAN_BLOCK)})

BY_CLASS = {
    "ZImageTransformer2DModel": Z_IMAGE,
    "FluxTransformer2DModel": FLUX,
    "QwenImageTransformer2DModel": QWEN_IMAGE,
    "WanTransformer3DModel": WAN,
}


def architecture_of(model: nn.Module) -> Architecture | None:
    names = (kind.__name__ for kind in type(model).__mro__)
    return next((BY_CLASS[name] for name in names if name in BY_CLASS), None)
